"""How pydantic checks users' values: strictly, but taking numpy's and torch's, and refusing in the user's terms."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Annotated, Any

from pydantic import Field, GetCoreSchemaHandler, GetPydanticSchema, TypeAdapter, ValidationError
from pydantic_core import CoreSchema, core_schema
from typing_extensions import TypedDict

from shardstep.cluster.api.errors import InvalidRequest, brief


def validator(kind: Any) -> Callable[[Any], Any]:
    """Every value inside `kind` needs a `must_be`, so that a fault is an `InvalidRequest`."""
    return partial(TypeAdapter(kind).validate_python, strict=True)


def record(**fields: Any) -> Any:
    """The type of a dict that may have these keys."""
    return TypedDict("Record", fields, total=False)  # type: ignore[operator]


def must_be(expected: str, subject: str = "{}") -> GetPydanticSchema:
    """An annotation that refuses a value in one sentence. In `subject`, {} stands for the name of the field.

    pydantic does not catch an `InvalidRequest`, so the first fault ends the check, however many more there are.
    """

    def convert_or_refuse(field: str | None, value: Any, handler: Callable[[Any], Any]) -> Any:
        value = plain(value)
        try:
            return handler(_fit_number(value) if isinstance(value, int | float) else value)
        except ValidationError as error:
            fault = error.errors()[0]
        problem = f"must be {expected}, not {brief(value)}"
        if fault["type"] in ("string_too_long", "too_long"):
            unit = "characters" if isinstance(value, str) else "items"
            problem = f"may have at most {fault['ctx']['max_length']:,} {unit}; it has {len(value):,}"
        elif fault["type"] in ("string_too_short", "too_short"):
            problem = "is empty"
        elif fault["type"] == "string_unicode" and (at := re.search("[\ud800-\udfff]", str(value))):
            problem = f"is not valid Unicode: character {at.start()} is a lone surrogate"
        raise InvalidRequest(f"{subject.format(field)} {problem}.", field)

    def make_schema(kind: Any, schema_of: GetCoreSchemaHandler) -> CoreSchema:
        # A good value of Python's own type passes the first choice, without the cost of a call into Python.
        fast = exact = schema_of(kind)
        if kind is float:  # Else pydantic would take whatever has __float__, such as numpy's True.
            fast = core_schema.chain_schema([core_schema.is_instance_schema(float), exact])
        slow = core_schema.no_info_wrap_validator_function(partial(convert_or_refuse, schema_of.field_name), exact)
        return core_schema.union_schema([fast, slow], mode="left_to_right")

    return GetPydanticSchema(make_schema)


def in_range(kind: type, least: float, most: float, subject: str = "{}") -> Any:
    expected = f"an integer from {least:,} to {most:,}" if kind is int else f"a number from {least:g} to {most:g}"
    return Annotated[kind, Field(ge=least, le=most), must_be(expected, subject)]


def plain(value: Any) -> Any:
    """Arrays, tensors, their scalars, and other sequences and mappings become Python's own types."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if value is None or isinstance(value, (str, int, float, list, dict, bytes, bytearray)):
        return value
    return list(value) if isinstance(value, Sequence) else dict(value) if isinstance(value, Mapping) else value


def _fit_number(value: float) -> float:
    """Data frames write integers as floats, and an integer can be too large for any float."""
    if abs(value) >= 1e300:
        return math.inf if value > 0 else -math.inf
    return int(value) if isinstance(value, float) and value.is_integer() else value


Flag = Annotated[bool, Field(strict=True), must_be("true or false")]
Name = Annotated[str, Field(min_length=1, max_length=256)]
Text = Annotated[str, Field(min_length=0)]
"""pydantic encodes a string, and so finds a lone surrogate, only if its length is bounded."""
