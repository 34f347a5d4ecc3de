"""Keeps output from fitting an excluded schema: another branch of a `oneOf`, or the schema of a `not`."""

from typing import Any

from shardstep.cluster.admission.schemas import scalars
from shardstep.cluster.admission.schemas.document import Clause, Document, Schema

_MAX_DEPTH = 3  # How far into objects and arrays a difference is looked for.


def keep_apart(document: Document, clause: Clause, kind: str) -> Clause:
    """The clause, narrowed until none of its values of this type fits an exclusion."""
    for schema in clause.exclusions:
        document.budget.spend()
        for exclusion in document.clauses([schema]):
            if not _differ(document, clause, exclusion, kind, 0):
                if (part := _difference(document, clause, exclusion, kind)) is None:
                    raise ValueError(
                        f"a value could also fit {document.pointer_to(schema)}, which oneOf or not rules out. "
                        "Use anyOf, or give each alternative a property with a const of its own."
                    )
                clause = clause.with_part(part)
    return clause


def _difference(document: Document, clause: Clause, exclusion: Clause, kind: str) -> dict[str, Any] | None:
    """What to add to a clause, which overlaps an exclusion, so that it no longer does."""
    if kind == "array" and _are_disjoint(document, clause.item(0), exclusion.item(0), 1):
        return {"minItems": 1}
    if kind != "object":
        return None
    # A tag with a default is optional, but an object without it would fit several branches.
    for key in [*(key for key in clause.tags if key in exclusion.tags), *clause.declared]:
        if document.clauses(clause.member(key)) and _are_disjoint(
            document, clause.member(key), exclusion.member(key), 1
        ):
            return {"required": [key]}
    missing = [key for key in exclusion.required if key not in clause.required]
    return {"properties": {missing[0]: False}} if missing else None


def _differ(document: Document, clause: Clause, exclusion: Clause, kind: str, depth: int) -> bool:
    """Whether it is certain that no value of this type fits both."""
    if kind not in exclusion.types and not (kind == "number" and "integer" in exclusion.types):
        return True
    for one, other in ((clause, exclusion), (exclusion, clause)):
        if one.values is not None:
            return not any(map(other.fits, one.values.values()))
    if kind not in ("array", "object"):
        # A validator may ignore a format, so formats cannot tell two clauses apart.
        constraints = scalars.constraints_on(kind, clause.parts + exclusion.parts)
        asserted = [{key: value for key, value in each.items() if key != "format"} for each in constraints]
        return bool(asserted) and not document.is_satisfiable({"type": kind, "allOf": asserted})
    if kind == "object":
        for key in clause.required:
            if key in clause.tags and key in exclusion.tags and clause.tags[key].isdisjoint(exclusion.tags[key]):
                return True
    noun = "Items" if kind == "array" else "Properties"
    least, most = zip(clause.bounds(noun), exclusion.bounds(noun), strict=True)
    if max(least) > min(most):
        return True
    if kind == "array":
        indices = range(min(int(max(least)), max(clause.num_prefix_items, exclusion.num_prefix_items) + 1))
        return any(_are_disjoint(document, clause.item(i), exclusion.item(i), depth + 1) for i in indices)
    keys = clause.required | exclusion.required
    return any(_are_disjoint(document, clause.member(key), exclusion.member(key), depth + 1) for key in keys)


def _are_disjoint(document: Document, first: list[Schema], second: list[Schema], depth: int) -> bool:
    document.budget.spend()
    return depth <= _MAX_DEPTH and all(
        _differ(document, one, other, kind, depth)
        for one in document.clauses(first)
        for other in document.clauses(second)
        for kind in one.types
    )
