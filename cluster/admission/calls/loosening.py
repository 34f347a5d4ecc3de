"""Leaves out of a tool's schema only the keywords that cannot be enforced.

Whether a keyword can be depends on those around it and on the model's notation, so they are tried: all at once, then
in halves, until each one that fails stands alone.
"""

from collections.abc import Callable, Iterator
from typing import Any

from shardstep.cluster.admission.schemas import probes, scalars
from shardstep.cluster.admission.schemas.document import KINDS, UNENFORCEABLE

_Keyword = tuple[int, str]
"""The `id` of a schema, and one of its keys."""

_HOLD_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
# These fail as long as the schemas inside or beside them are left out, so they are tried last.
_LATE = ("oneOf", "not", "uniqueItems", "propertyNames", "minProperties", "maxProperties")


def open_empty_objects(schema: dict[str, Any]) -> None:
    """Tools describe a free-form object as one with no properties. Narrowing would allow only `{}` for it."""
    for inner in _schemas_in(schema):
        if inner is not schema and inner.get("properties") == {} and inner.get("type") == "object":
            del inner["properties"]


def loosen(schema: dict[str, Any], can_enforce: Callable[[dict[str, Any]], bool], may_try: Callable[[], bool]) -> None:
    """Each schema for which `can_enforce` holds has more keywords than the one before, so the last is the best."""
    left_out, candidates = set(), []
    for inner in _schemas_in(schema):
        for keyword, value in inner.items():
            if keyword in UNENFORCEABLE or (keyword == "pattern" and not _is_plain_pattern(value)):
                left_out.add((id(inner), keyword))
            elif keyword in KINDS or keyword in ("const", *_LATE):
                candidates.append((id(inner), keyword))
    candidates.sort(key=lambda each: each[1] in _LATE)
    left_out.update(candidates)
    groups = [candidates]
    while groups and may_try():
        group = groups.pop()
        if can_enforce(_without(schema, left_out.difference(group))):
            left_out.difference_update(group)
        elif len(group) > 1:
            groups += [group[len(group) // 2 :], group[: len(group) // 2]]


def _is_plain_pattern(pattern: object) -> bool:
    try:
        return isinstance(pattern, str) and probes.is_satisfiable(scalars.enforceable("string", [{"pattern": pattern}]))
    except ValueError:
        return False


def _schemas_in(root: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Outer ones come first."""
    schemas = [root]
    for schema in schemas:
        yield schema
        for keyword, value in schema.items():
            if keyword in _HOLD_MAPS and isinstance(value, dict):
                value = list(value.values())
            elif keyword not in _HOLD_SCHEMAS:
                continue
            schemas += [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, dict)]


def _without(node: Any, left_out: set[_Keyword]) -> Any:
    if isinstance(node, list):
        return [_without(each, left_out) for each in node]
    if not isinstance(node, dict):
        return node
    kept = {key: _without(value, left_out) for key, value in node.items() if (id(node), key) not in left_out}
    branches = node.get("oneOf")
    if "oneOf" not in kept and isinstance(branches, list) and branches and all(isinstance(b, dict) for b in branches):
        kept.setdefault("anyOf", _without(branches, left_out))
    if "patternProperties" in node and (id(node), "patternProperties") in left_out:
        kept["additionalProperties"] = True  # The keys that the patterns allowed must still be possible.
    return kept
