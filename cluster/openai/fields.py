"""What the readers of all JSON bodies share: refusing a field by the name that the caller gave it."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from shardstep.cluster.api.errors import InvalidRequest, brief
from shardstep.cluster.api.options import suggestion

Json = dict[str, Any]
_KINDS: dict[type, str] = {str: "text", list: "a list", dict: "an object"}


def read_object(body: object) -> Json:
    """A null stands for a field that is left out."""
    if not isinstance(body, dict):
        raise InvalidRequest(f"The body must be a JSON object, not {brief(body)}.")
    return without_nulls(body)


def without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def typed_field(body: Json, name: str, unset: object) -> Any:
    """The field's value. It must be text, a list or an object, whichever `unset` is."""
    if not isinstance(value := body.get(name, unset), type(unset)):
        raise malformed(name, _KINDS[type(unset)], value)
    return value


def refuse_the_rest(body: Json, taken: Collection[str], neutral: Mapping[str, tuple[Any, ...]]) -> None:
    """Refuses each field that is not taken, unless `neutral` lists its value as one that changes nothing."""
    for name, value in body.items():
        if name not in taken and value not in neutral.get(name, ()):
            hint = (
                f" It may be {' or '.join(map(json.dumps, neutral[name]))}."
                if name in neutral
                else suggestion(name[:100], sorted(taken))
            )
            message = f"{brief(name)} is not supported, and leaving it out could change the answer.{hint}"
            raise InvalidRequest(message, name[:100])


def malformed(param: str, expected: str, value: object, subject: str | None = None) -> InvalidRequest:
    return InvalidRequest(f"{subject or param} must be {expected}, not {brief(value, 100)}.", param)


@contextmanager
def naming_fields(names: Mapping[str, str]) -> Iterator[None]:
    """Make a refusal inside the block name its field as the caller did, in `param` and in its message."""
    try:
        yield
    except InvalidRequest as error:
        if error.param and error.param in names:
            error.args = (re.sub(f"^{error.param} ", f"{names[error.param]} ", str(error)),)
            error.param = names[error.param]
        raise
