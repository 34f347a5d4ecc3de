"""Keeping output from fitting what it must not: the other branches of a `oneOf`, and the schema of a `not`."""

from typing import Any

from shardstep.cluster.admission.schemas import scalars
from shardstep.cluster.admission.schemas.document import Document, Schema, Shape

_MAX_DEPTH = 3  # How far into objects and arrays a difference is looked for.


def keep_apart(document: Document, shape: Shape, kind: str) -> Shape:
    """The shape, narrowed until none of its values of this type fits a rival."""
    for schema in shape.rivals:
        document.check_time()
        for rival in document.shapes([schema]):
            if not _differ(document, shape, rival, kind, 0):
                if (part := _difference(document, shape, rival, kind)) is None:
                    raise ValueError(
                        f"a value could also fit {document.place_of(schema)}, which oneOf or not rules out. Use anyOf, "
                        "or give each alternative a property with a const of its own."
                    )
                shape = shape.with_part(part)
    return shape


def _difference(document: Document, shape: Shape, rival: Shape, kind: str) -> dict[str, Any] | None:
    """What to add to a shape, which overlaps a rival, so that it no longer does."""
    if kind == "array" and _exclude(document, shape.item(0), rival.item(0), 1):
        return {"minItems": 1}
    if kind != "object":
        return None
    # A tag with a default is optional, but an object without it would fit several branches.
    for key in [*(key for key in shape.tags if key in rival.tags), *shape.declared]:
        if document.shapes(shape.member(key)) and _exclude(document, shape.member(key), rival.member(key), 1):
            return {"required": [key]}
    missing = [key for key in rival.required if key not in shape.required]
    return {"properties": {missing[0]: False}} if missing else None


def _differ(document: Document, shape: Shape, rival: Shape, kind: str, depth: int) -> bool:
    """Whether it is certain that no value of this type fits both."""
    if kind not in rival.types and not (kind == "number" and "integer" in rival.types):
        return True
    for one, other in ((shape, rival), (rival, shape)):
        if one.values is not None:
            return not any(map(other.fits, one.values.values()))
    if kind not in ("array", "object"):
        # A validator may take a format for a mere note.
        constraints = scalars.constraints_on(kind, shape.parts + rival.parts)
        asserted = [{key: value for key, value in each.items() if key != "format"} for each in constraints]
        return bool(asserted) and not document.is_satisfiable({"type": kind, "allOf": asserted})
    if kind == "object":
        for key in shape.required:
            if key in shape.tags and key in rival.tags and shape.tags[key].isdisjoint(rival.tags[key]):
                return True
    least, most = zip(
        *(each.bounds("Items" if kind == "array" else "Properties") for each in (shape, rival)), strict=True
    )
    if max(least) > min(most):
        return True
    if kind == "array":
        indices = range(min(max(least), max(shape.num_prefix_items, rival.num_prefix_items) + 1))
        return any(_exclude(document, shape.item(i), rival.item(i), depth + 1) for i in indices)
    keys = shape.required | rival.required
    return any(_exclude(document, shape.member(key), rival.member(key), depth + 1) for key in keys)


def _exclude(document: Document, first: list[Schema], second: list[Schema], depth: int) -> bool:
    document.check_time()
    return depth <= _MAX_DEPTH and all(
        _differ(document, one, other, kind, depth)
        for one in document.shapes(first)
        for other in document.shapes(second)
        for kind in one.types
    )
