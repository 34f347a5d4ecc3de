"""A narrowed schema as rules for JSON, or for Gemma's notation, which has bare keys and a quote of its own.

llguidance's own JSON has properties in the schema's order, so a model that writes a later one first loses the optional
ones before it. These rules take them in any order.
"""

import json
import re
from collections.abc import Callable, Collection
from typing import Any

from shardstep.cluster.admission.calls.lark import Lark, short_hash, token_set
from shardstep.cluster.admission.calls.strings import bare_string, searching
from shardstep.cluster.admission.schemas.narrowing import NOTHING
from shardstep.cluster.replies.arguments import BARE_KEY
from shardstep.cluster.replies.syntax import escape

Narrowed = dict[str, Any]
_Member = Callable[[str, Narrowed], str]
"""From a declared key and its schema to the rules for both."""
_FreeKey = Callable[[list[str], Narrowed], str]
"""The same for any key that meets some conditions."""

_GAP = r"( |\n[ \t]{0,16})?"
_PLAIN_CHARACTER = r'[^"\\\x00-\x1F\x7F]'
_HEX = "[0-9a-fA-F]"
_UNICODE = rf"u([0-9a-cA-Ce-fE-F]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}})"
_JSON_CHARACTERS = rf'(\\(["\\\x2fbfnrt]|{_UNICODE})|{_PLAIN_CHARACTER})*'
_MAX_UNORDERED = 64  # A rule's parameter has a bit for each property.
_ANY_VALUE: list[Narrowed] = [
    *({"type": kind} for kind in ("null", "boolean", "number", "string")),
    {"type": "array", "prefixItems": [], "items": {}, "minItems": 0},
    {"type": "object", "properties": {}, "required": [], "patternProperties": {}, "additionalProperties": {}},
]


def words_for(value: bool | None, has_python_words: bool) -> str:
    """A regex. Templates that print a value with Jinja have taught the model Python's spelling."""
    return f"({json.dumps(value)}|{value})" if has_python_words else json.dumps(value)


class ValueRules:
    """Adds rules to `lark`. Its methods raise `ValueError` at what this notation cannot enforce."""

    def __init__(self, lark: Lark, schema: Narrowed, quote: str, words: Collection[int]) -> None:
        """`words` are the added tokens that may stand in a string."""
        self._lark, self._schema, self._quote, self._words = lark, schema, quote, words
        self._is_json = quote == '"'
        self._prefix = f"d{short_hash(json.dumps(schema))}"

    def alternatives(self, schema: Narrowed) -> list[Narrowed]:
        """Each has a `type`, or an `enum` of values that all have the same."""
        if "$ref" not in schema:
            return [] if schema == NOTHING else _ANY_VALUE
        alternatives = []
        for each in self._schema["$defs"][schema["$ref"].rpartition("/")[2]]["anyOf"]:
            kinds = dict.fromkeys(map(type, each.get("enum", ())))
            alternatives += [{"enum": [v for v in each["enum"] if type(v) is kind]} for kind in kinds] or [each]
        return alternatives

    def value(self, schema: Narrowed) -> str:
        alternatives = self.alternatives(schema)
        if not any(each.get("type") in ("array", "object") for each in alternatives):
            return self._lark.rule(*map(self.alternative, alternatives))
        # Only arrays and objects can hold themselves, so only their rules need a name before they have a body.
        name = f"{self._prefix}_{schema['$ref'].rpartition('/')[2]}" if schema else "any_value"
        if name not in self._lark.rules:
            self._lark.rules[name] = ""
            self._lark.rules[name] = " | ".join(map(self.alternative, alternatives))
        return name

    def alternative(self, schema: Narrowed) -> str:
        match schema:
            case {"enum": values}:
                return self._listing(values)
            case {"type": "null" | "boolean" as kind}:
                return self._listing([None] if kind == "null" else [True, False])
            case {"type": "array"}:
                return self._array(schema)
            case {"type": "object"} if not (self._is_json and _counts_keys(schema)):
                members = self.members(schema, self._member, self._free_key, separator='","')
                return self._lark.rule(rf'"{{" {members} /{_GAP}\x7d/')
            case {"type": "string"} if not self._is_json:
                return self._quoted(schema)
            case {"type": "string"} if "allOf" not in schema:
                return self._free_string()
        definitions = {"$defs": self._schema["$defs"]} if schema["type"] == "object" else {}
        options = {"x-guidance": self._schema["x-guidance"] | {"item_separator": ", ?", "key_separator": ": ?"}}
        return self._lark.rule(f"%json {json.dumps(schema | definitions | options, separators=(',', ':'))}")

    def members(self, schema: Narrowed, member: _Member, free_key: _FreeKey, separator: str) -> str:
        """An object's members in any order, each declared one at most once."""
        if _counts_keys(schema):
            raise ValueError("minProperties, maxProperties and several patternProperties cannot be enforced here.")
        lark, required = self._lark, schema["required"]
        declared = [key for key, value in schema["properties"].items() if value != NOTHING]
        keys = declared if len(declared) > _MAX_UNORDERED else sorted(declared, key=lambda key: key not in required)
        members = [lark.rule(member(key, schema["properties"][key])) for key in keys]
        pattern, free = next(iter(schema["patternProperties"].items()), (None, schema["additionalProperties"]))
        conditions = [] if pattern is None else [searching(pattern)]
        conditions += [f"~/({'|'.join(map(escape, schema['properties']))})/"] if schema["properties"] else []
        other = "" if free == NOTHING else lark.rule(free_key(conditions, free))
        if len(keys) > _MAX_UNORDERED:
            return _in_order(lark, members, [key in required for key in keys], other, separator)
        if not members:
            return f"({other} ({separator} {other})*)?" if other else ""
        name = f"m{short_hash(repr((members, required, other, separator)))}"
        for suffix, before in (("a", ""), ("b", separator)):
            steps = [f"{before} {each} {name}b::set_bit({i}) %if bit_clear({i})" for i, each in enumerate(members)]
            steps += [f"{before} {other} {name}b::_"] if other else []
            lark.rules[f"{name}{suffix}::_"] = " | ".join(
                [*steps, f'"" %if is_ones([0:{len(required)}])' if required else '""']
            )
        return lark.rule(f"{name}a::0x0")

    def _member(self, key: str, schema: Narrowed) -> str:
        return f"{self._key(key)} {self.value(schema)}"

    def _key(self, key: str) -> str:
        if self._is_json or re.fullmatch(BARE_KEY, key):
            return f"/{_GAP}{escape(json.dumps(key, ensure_ascii=False) if self._is_json else key)}: ?/"
        return f"{self._listing([key])} /: ?/"

    def _free_key(self, conditions: list[str], schema: Narrowed) -> str:
        """It has no escapes, with which it could spell a declared key."""
        characters, quote = (f"{_PLAIN_CHARACTER}*", '"') if self._is_json else (BARE_KEY, "")
        key = " & ".join([f"/{characters}/", *conditions])
        return f"{self._lark.lexeme(f'/{_GAP}{quote}/ ({key}) /{quote}: ?/')} {self.value(schema)}"

    def _quoted(self, schema: Narrowed) -> str:
        return f"{self._lark.pattern(self._quote)} {bare_string(self._lark, schema, self._quote, self._words)}"

    def _free_string(self) -> str:
        whole, begun, ending = f'/"{_JSON_CHARACTERS}"/', f'/"{_JSON_CHARACTERS}/', f'/{_JSON_CHARACTERS}"/'
        if not self._words:
            return whole
        word = token_set(self._words)
        return self._lark.rule(whole, f"{begun} {word} (/{_JSON_CHARACTERS}/ {word})* {ending}")

    def _listing(self, values: list[Any]) -> str:
        """The values all have the same type."""
        if isinstance(values[0], list | dict):
            return self._lark.rule(*map(self._constant, values))
        if values[0] is None or isinstance(values[0], bool):
            return f"/({'|'.join(words_for(value, not self._is_json) for value in values)})/"
        if isinstance(values[0], str) and not self._is_json:
            return self._quoted({"enum": values})
        return f"/({'|'.join(escape(json.dumps(value, ensure_ascii=False)) for value in values)})/"

    def _constant(self, value: list[Any] | dict[str, Any]) -> str:
        if isinstance(value, list):
            items = f" /,{_GAP}/ ".join(self._listing([item]) for item in value)
            return rf"/\x5b{_GAP}/ {items} /{_GAP}\x5d/"
        members = ' "," '.join(f"{self._key(key)} {self._listing([item])}" for key, item in value.items())
        return rf'"{{" {members} /{_GAP}\x7d/'

    def _array(self, schema: Narrowed) -> str:
        least, most, comma = schema["minItems"], schema.get("maxItems"), f"/,{_GAP}/"
        prefix, rest = schema["prefixItems"] or [schema["items"]], schema["items"]
        if NOTHING in [*prefix, rest]:
            count = [*prefix, rest].index(NOTHING)
            most = count if most is None else min(most, count)
        prefix, items = prefix[:most], ""
        if most is None or most > len(prefix):
            more = "" if most is None else most - len(prefix)
            items = f"({comma} {self.value(rest)}){{{max(least - len(prefix), 0)},{more}}}"
        for index, item in reversed(list(enumerate(prefix))):
            items = self._lark.rule(f"{comma if index else ''} {self.value(item)} {items}") + "?" * (index >= least)
        return self._lark.rule(rf"/\x5b{_GAP}/ {items} /{_GAP}\x5d/")


def _counts_keys(schema: Narrowed) -> bool:
    """Whether the object needs more than `members` can write."""
    return "minProperties" in schema or "maxProperties" in schema or len(schema["patternProperties"]) > 1


def _in_order(lark: Lark, members: list[str], are_required: list[bool], other: str, separator: str) -> str:
    later = f"({separator} {other})*" if other else ""  # The members that remain, once one has been written.
    first = lark.rule(f"{other} {later}", "") if other else ""
    for member, is_required in reversed(list(zip(members, are_required, strict=True))):
        first = lark.rule(f"{member} {later}", *([] if is_required else [first]))
        later = lark.rule(f"({separator} {member}){'' if is_required else '?'} {later}")
    return first
