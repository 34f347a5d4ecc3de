"""A narrowed schema as rules for parameters between tags, and what the parser needs to tell their types.

A string has no quotes there, so `12` may be a number or a string. It is the number if the schema allows that one.
"""

import json
from collections.abc import Collection
from functools import partial
from typing import NoReturn

from shardstep.cluster.admission.calls.lark import Lark, sequence
from shardstep.cluster.admission.calls.strings import bare_string
from shardstep.cluster.admission.calls.values import Narrowed, ValueRules, words_for
from shardstep.cluster.admission.schemas.budget import Budget
from shardstep.cluster.admission.schemas.document import Document, type_of
from shardstep.cluster.admission.schemas.narrowing import NOTHING
from shardstep.cluster.replies.arguments import BARE_KEY, Parameter, Parameters
from shardstep.cluster.replies.formats import TaggedArguments
from shardstep.cluster.replies.syntax import escape

_BRACKETS = {"array": "[", "object": "{"}
_LOOKS_LIKE_JSON = r"/\s*([\x5b\x7b\-0-9](?s:.*)|true|false|null|True|False|None)/"
_MAX_CHECK_STEPS = 100_000


class TagRules:
    """Adds rules to `lark`. Its methods raise `ValueError` at what this notation cannot enforce."""

    def __init__(self, lark: Lark, schema: Narrowed, tags: TaggedArguments, words: Collection[int]) -> None:
        self._lark, self._schema, self._tags, self._padding = lark, schema, tags, escape(tags.padding)
        self._values, self._words = ValueRules(lark, schema, '"', words), words
        self._objects = self._values.alternatives(schema)
        if any("enum" in each for each in self._objects):
            raise ValueError("an enum or a const of whole arguments cannot be enforced here.")
        keys = dict.fromkeys(key for each in self._objects for key in each["properties"])
        self.parameters = Parameters({key: self._parameter(key) for key in keys}, self._parameter(None))

    def arguments(self) -> str:
        return self._lark.rule(*(self._values.members(each, self._member, self._free, "") for each in self._objects))

    def _schemas_of(self, key: str | None) -> list[Narrowed]:
        """What the alternatives for the arguments ask of this key, or of one that they do not declare."""
        schemas = []
        for each in self._objects:
            free = [*each["patternProperties"].values(), each["additionalProperties"]]
            schemas += [each["properties"][key]] if key in each["properties"] else free
        return [schema for schema in schemas if schema != NOTHING]

    def _parameter(self, key: str | None) -> Parameter:
        schemas = self._schemas_of(key)
        alternatives = [each for schema in schemas for each in self._values.alternatives(schema)]
        kinds = set(map(_kind_of, alternatives))
        if kinds <= {"string"}:
            return Parameter()
        takes_any_text = len(schemas) == 1 and {"type": "string"} in alternatives
        brackets = "" if takes_any_text else "".join(sign for kind, sign in _BRACKETS.items() if kind in kinds)
        return Parameter(brackets, partial(_fits, self._schema, schemas) if "string" in kinds else bool)

    def _member(self, key: str, schema: Narrowed) -> str:
        if not key or self._tags.open.partition("{key}")[2][0] in key:
            raise ValueError(f"the key {key[:60]!r} cannot stand in a tag.")
        return f"{self._lark.pattern(self._tags.open, key=escape(key))} {self._value(key, schema)}"

    def _free(self, conditions: list[str], schema: Narrowed) -> str:
        # The key is one lexeme with the text around it, as a declared key is, or else the lexer would lose one of them.
        key, slot = " & ".join([f"/{BARE_KEY}/", *conditions]), "(KEY)"
        tag = [
            f"<[{piece}]>"
            if isinstance(piece, int)
            else self._lark.lexeme(f"/(){piece}()/".replace(slot, f"/ ({key}) /"))
            for piece in self._lark.pieces(self._tags.open, key=slot)
        ]
        return f"{' '.join(tag)} {self._value(None, schema)}"

    def _value(self, key: str | None, schema: Narrowed) -> str:
        """A value and its closing tag."""
        lark, close, padding = self._lark, self._tags.close, self._padding
        parameter = self.parameters.other if key is None else self.parameters.declared[key]
        alternatives = self._values.alternatives(schema)
        # Without these, the parser could take a string for a value that only another alternative allows.
        exclusions = [f"~/[{escape(parameter.brackets)}](?s:.*)/"] if parameter.brackets else []
        exclusions += [f"~{_LOOKS_LIKE_JSON}"] if parameter.fits and len(self._schemas_of(key)) > 1 else []
        if {"type": "string"} in alternatives and not exclusions:
            return bare_string(lark, {}, close, self._words)
        first, *rest = lark.pieces(close)
        ending = f"({padding})?{first if isinstance(first, str) else ''}"
        after = sequence(rest if isinstance(first, str) else [first, *rest])
        written = []
        for each in alternatives:
            if (kind := _kind_of(each)) == "string":
                written.append(bare_string(lark, each, close, self._words, padding, exclusions))
            elif kind in ("null", "boolean"):
                values = each.get("enum", [None] if kind == "null" else [True, False])
                written.append(f"/({'|'.join(words_for(value, True) for value in values)}){ending}/ {after}")
            else:
                written.append(f"{self._values.alternative(each)} /{ending}/ {after}")
        # The parser takes padding off a string, so a string with conditions must have it.
        is_needed = any(_kind_of(each) == "string" for each in alternatives)
        return f"{f'/({padding})/' + '?' * (not is_needed) if padding else ''} {lark.rule(*written)}"


def _kind_of(alternative: Narrowed) -> str:
    return type_of(alternative["enum"][0]) if "enum" in alternative else str(alternative["type"])


def _fits(root: Narrowed, schemas: list[Narrowed], text: str) -> bool:
    try:
        value = json.loads(text, parse_constant=_refuse)
        return not isinstance(value, str) and Document(root, Budget(_MAX_CHECK_STEPS)).fits_any(value, schemas)
    except (ValueError, RecursionError):
        return False


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON.")
