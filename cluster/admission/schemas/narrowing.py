"""Rewrites a user's schema so that every value of the new one fits theirs, and every prefix of a value can be finished.

Most of the rewriting allows fewer values than the original: objects are closed, a union's tag is always written, and
a dict with listed keys becomes optional properties. Each combination of schemas that applies to some value becomes one
definition, which is how recursive schemas come to an end.
"""

import json
import math
import re
from collections.abc import Iterator
from itertools import combinations, islice, pairwise, permutations
from typing import Any

from shardstep.cluster.admission.schemas import probes, scalars
from shardstep.cluster.admission.schemas.budget import Budget
from shardstep.cluster.admission.schemas.document import TYPES, Clause, Document, Schema, canonical
from shardstep.cluster.admission.schemas.exclusions import keep_apart

_MAX_SETS = 400  # Each array without repeats is an alternative that the parser tracks.
_TYPE_OF_KEYWORD = {
    **dict.fromkeys(("properties", "patternProperties", "additionalProperties", "propertyNames"), "object"),
    **dict.fromkeys(("items", "prefixItems"), "array"),
}
NOTHING: dict[str, Any] = {"enum": []}
"""The schema that no value fits."""


def narrow(schema: dict[str, Any], budget: Budget) -> dict[str, Any]:
    """Raises `ValueError`, with the cause and the place, if the schema cannot be enforced."""
    try:
        return _Narrower(Document(schema, budget)).write(schema)
    except RecursionError:
        raise ValueError("it has too long a chain of references.") from None


class _Narrower:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._references: dict[tuple[int, ...], dict[str, Any]] = {}
        self._pending: list[tuple[list[Schema], dict[str, Any]]] = []
        self._has_other_keys = False

    def write(self, root: dict[str, Any]) -> dict[str, Any]:
        start, definitions = self._refer([root]), {}
        for schemas, reference in self._pending:  # Writing one definition may add others to the list.
            try:
                definitions[reference["$ref"]] = list(self._alternatives(schemas))
            except ValueError as error:
                place = self._document.pointer_to(schemas[0])
                raise ValueError(str(error) if place == "#" or "#/" in str(error) else f"at {place}, {error}") from None
        finite = self._finishable(definitions)
        written = {
            name.rpartition("/")[2]: {"anyOf": [each for each in definitions[name] if _can_finish(each, finite)]}
            for name in definitions
            if name in finite
        }
        if not _can_finish(start, finite):
            raise ValueError("it is unsatisfiable: its keywords contradict each other, or it requires itself.")
        for _, reference in self._pending:
            if reference["$ref"] not in finite:
                reference.clear()
                reference.update(NOTHING)
        options: dict[str, Any] = {"whitespace_flexible": False}
        if self._has_other_keys and not re.search(r"\\u00[01]", json.dumps(written)):  # A constant may need them.
            options |= probes.NO_UNICODE_ESCAPES
        return start | {"$defs": written, "x-guidance": options}

    def _finishable(self, definitions: dict[str, list[dict[str, Any]]]) -> set[str]:
        """The definitions that some finite value fits."""
        finite: set[str] = set()
        while True:
            self._document.budget.spend(len(definitions))
            num_known = len(finite)
            for name in reversed(definitions):
                if any(_can_finish(each, finite) for each in definitions[name]):
                    finite.add(name)
            if len(finite) == num_known:
                return finite

    def _refer(self, schemas: list[Schema]) -> dict[str, Any]:
        """A schema for the values that fit all of these. Its definition is written later."""
        distinct = {id(schema): schema for schema in schemas if schema is not True and schema != {}}
        if not distinct or any(schema is False for schema in schemas):
            return NOTHING if distinct else {}
        if (key := tuple(sorted(distinct))) not in self._references:
            self._references[key] = {"$ref": f"#/$defs/{len(self._references)}"}
            self._pending.append((list(distinct.values()), self._references[key]))
        return self._references[key]

    def _alternatives(self, schemas: list[Schema]) -> Iterator[dict[str, Any]]:
        clauses = self._document.clauses(schemas)
        has_number = any("number" in clause.types for clause in clauses)
        for clause in clauses:
            self._document.budget.spend()
            if clause.values is not None:
                yield _listing(self._values(clause))
                continue
            if has_number and _is_decimal_text(clause):  # A Decimal is written as a number.
                continue
            for kind in _types_to_write(clause):
                apart = keep_apart(self._document, clause, kind)
                if kind in ("array", "object"):
                    yield self._array(apart) if kind == "array" else self._object(apart)
                else:
                    yield self._scalar(apart, kind)

    def _scalar(self, clause: Clause, kind: str) -> dict[str, Any]:
        constraints = scalars.constraints_on(kind, clause.parts)
        scalar, (least, most) = scalars.enforceable(kind, constraints), clause.bounds("Length")
        if scalars.are_only_lengths(constraints):
            return scalar if kind != "string" or least <= most else NOTHING
        return scalar if self._document.is_satisfiable(scalar) else NOTHING

    def _values(self, clause: Clause) -> list[Any]:
        return [
            value for value in (clause.values or {}).values() if not self._document.fits_any(value, clause.exclusions)
        ]

    def _listed(self, schemas: list[Schema]) -> list[Any] | None:
        """All the values that fit, if the schemas list them."""
        clauses = self._document.clauses(schemas)
        clauses = [
            clause.with_part({"enum": [True, False, None]}) if clause.types <= {"boolean", "null"} else clause
            for clause in clauses
        ]
        if any(clause.values is None for clause in clauses):
            return None
        return list({canonical(value): value for clause in clauses for value in self._values(clause)}.values())

    def _array(self, clause: Clause) -> dict[str, Any]:
        least, most = clause.bounds("Items")
        if least > most:
            return NOTHING
        if any(clause.stated("uniqueItems")) and most > 1:
            return self._set(clause, least, most)
        *prefix, rest = (self._refer(clause.item(index)) for index in range(clause.num_prefix_items + 1))
        array = {"type": "array", "prefixItems": prefix, "items": rest, "minItems": least}
        return array | ({"maxItems": most} if clause.stated("maxItems") else {})

    def _set(self, clause: Clause, least: int, most: float) -> dict[str, Any]:
        """A grammar cannot remember items, so every array is listed: in any order if they are few, else in one."""
        if not clause.num_prefix_items and (items := self._listed(clause.item(0))) is not None:
            for choose in (permutations, combinations):
                arrays = (
                    list(each) for size in range(least, int(min(most, len(items))) + 1) for each in choose(items, size)
                )
                if len(listed := list(islice(arrays, _MAX_SETS + 1))) <= _MAX_SETS:
                    return _listing(listed)
        raise ValueError(
            "uniqueItems can be enforced only for items from an enum of up to 8 values. Ask for a list in place of a "
            "set, and drop repeats afterwards."
        )

    def _object(self, clause: Clause) -> dict[str, Any]:
        keys, patterns, others = self._keys(clause)
        properties = {key: self._refer(clause.member(key)) for key in keys}
        # Whoever parses a union needs its tag, even if the schema makes the tag optional.
        tags = [each.get("propertyName") for each in clause.stated("discriminator") if isinstance(each, dict)]
        required = [key for key in keys if key in clause.required or (key in tags and properties[key] is not NOTHING)]
        written: dict[str, Any] = {"type": "object", "properties": properties, "required": required}
        written |= {"patternProperties": patterns, "additionalProperties": others}
        has_free_keys = others is not NOTHING or any(each is not NOTHING for each in patterns.values())
        self._has_other_keys |= others is not NOTHING and bool(keys or patterns)
        least, most = clause.bounds("Properties")
        if most < max(least, len(required)) or (least > len(keys) and not has_free_keys):
            return NOTHING
        if has_free_keys and least > len(required) + 1:
            raise ValueError(
                f"minProperties of {least} cannot be enforced, since a key that is not declared can repeat."
            )
        written |= {"minProperties": least} if least > len(required) else {}
        return written | ({"maxProperties": most} if most < (math.inf if has_free_keys else len(keys)) else {})

    def _keys(self, clause: Clause) -> tuple[list[str], dict[str, Any], dict[str, Any]]:
        """An object's named keys, the schema for each pattern of further keys, and the schema for any other key."""
        keys, names = clause.declared, clause.stated("propertyNames")
        stated = list(dict.fromkeys(pattern for patterns in clause.stated("patternProperties") for pattern in patterns))
        is_open = bool(clause.stated("additionalProperties")) or not (stated or clause.stated("properties"))
        if (listed := self._listed(names)) is not None:
            more = [*(key for key in listed if isinstance(key, str)), *clause.numeric_keys]
            if listed and not more:
                raise ValueError("propertyNames lists no text, but the keys of a JSON object are text.")
            return list(dict.fromkeys(keys + more if is_open or stated else keys)), {}, NOTHING
        # A pattern that matches only named keys would let a key begin that cannot be finished.
        patterns = {
            pattern: self._refer(_under_pattern(clause, pattern)) for pattern in stated if self._has_key(pattern, keys)
        }
        others = self._refer(clause.stated("additionalProperties")) if is_open else NOTHING
        if (patterns or others is not NOTHING) and (pattern := self._pattern_of_keys(names, bool(patterns))):
            return keys, {pattern: others} if self._has_key(pattern, keys) else {}, NOTHING
        if patterns and others is not NOTHING and not probes.has_another_key(None, keys, patterns):
            others = NOTHING
        return keys, patterns, others

    def _has_key(self, pattern: str, keys: list[str]) -> bool:
        self._document.budget.spend(probes.STEPS)
        return probes.has_another_key(pattern, keys)

    def _pattern_of_keys(self, names: list[Schema], has_patterns: bool) -> str | None:
        """What `propertyNames` asks for, as one regex. None if it allows any key."""
        (clause, *more), patterns = self._document.clauses(names), []
        for constraints in scalars.constraints_on("string", clause.parts):
            if "pattern" in constraints or "format" in constraints:
                name = constraints.get("format")  # The patterns of the other formats cover only part of a value.
                of_format = scalars.FORMAT_PATTERNS[name] if name in ("date", "uuid") else None
                patterns.append(constraints.get("pattern", of_format))
        least, most = clause.bounds("Length")
        if least or most < math.inf:
            patterns.append(rf"^[\s\S]{{{least},{most if most < math.inf else ''}}}$")
        is_plain_string = not more and not clause.exclusions and "string" in clause.types
        if not is_plain_string or None in patterns or len(patterns) > (0 if has_patterns else 1):
            raise ValueError(
                "propertyNames can be enforced only if it is one of: an enum, a pattern, bounds on the length, or the "
                "format date or uuid. Only an enum can go with patternProperties."
            )
        return patterns[0] if patterns else None


def _under_pattern(clause: Clause, pattern: str) -> list[Schema]:
    """The schemas for a key that matches only this pattern. llguidance refuses patterns that overlap."""
    return [
        part.get("patternProperties", {}).get(pattern, part.get("additionalProperties", True)) for part in clause.parts
    ]


def _types_to_write(clause: Clause) -> list[str]:
    """A schema that has properties or items but no type means an object or an array."""
    implied = {_TYPE_OF_KEYWORD[keyword] for part in clause.parts for keyword in part if keyword in _TYPE_OF_KEYWORD}
    types = implied if implied and not clause.stated("type") else clause.types
    return [kind for kind in TYPES if kind in types and not (kind == "integer" and "number" in types)]


def _is_decimal_text(clause: Clause) -> bool:
    """Whether this is the string in pydantic's `anyOf` for a Decimal, which rejects any text but a number's.

    Some versions of pydantic give that string a pattern. The others give a bare string, straight after the number.
    """
    if scalars.constraints_on("string", clause.parts):
        return any(pattern.startswith(scalars.DECIMAL_PATTERN_START) for pattern in clause.stated("pattern"))
    bare = {id(part) for part in clause.parts if part == {"type": "string"}}
    pairs = (pair for branches in clause.stated("anyOf") if bare for pair in pairwise(branches))
    return any(id(text) in bare and isinstance(first, dict) and first.get("type") == "number" for first, text in pairs)


def _listing(values: list[Any]) -> dict[str, Any]:
    return {"enum": json.loads(json.dumps(values), parse_int=_exact_integer)}


def _exact_integer(digits: str) -> int:
    if abs(int(digits)) > 1 << 53:
        raise ValueError(f"the constant {digits[:40]} is beyond 2^53, and would be rounded.")
    return int(digits)


def _can_finish(schema: dict[str, Any], finite: set[str]) -> bool:
    """Whether a value fits a written schema, given the definitions for which that is known."""
    match schema:
        case {"$ref": name}:
            return name in finite
        case {"type": "array", "prefixItems": prefix, "items": rest, "minItems": least}:
            return all(_can_finish(item, finite) for item in [*prefix, rest][:least])
        case {"type": "object", "properties": properties, "required": required}:
            free = [schema["additionalProperties"], *schema["patternProperties"].values()]
            num_keys = sum(_can_finish(each, finite) for each in [*properties.values(), *free])
            is_whole = all(_can_finish(properties[key], finite) for key in required)
            return is_whole and num_keys >= schema.get("minProperties", 0)
    return schema != NOTHING
