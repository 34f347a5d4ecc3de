"""The checks of a request that need no model. They also bring its values to plain Python types."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args
from uuid import uuid4

from pydantic import AfterValidator, BeforeValidator, Field, WrapValidator

from shardstep.cluster.api.chat import Chat
from shardstep.cluster.api.chat_checks import PROMPT_KINDS, check_chat, check_list
from shardstep.cluster.api.errors import InvalidRequest, brief, describe
from shardstep.cluster.api.generation_config import convert_generation_config
from shardstep.cluster.api.sizes import MAX_NESTING, check_prompt_size, is_too_deep
from shardstep.cluster.api.validation import Flag, Name, in_range, must_be, record, validator
from shardstep.engine.core.sampling import MAX_INT32, MAX_STOP_LENGTH, MAX_STOP_STRINGS, SAMPLING_FIELDS, Sampling

_LEAST_TOP_P = 1e-9  # This is below the probability of the likeliest token in any vocabulary.


Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]] | Chat


@dataclass(frozen=True)
class Request:
    prompt: str | list[int] | Chat
    sampling: Sampling
    request_id: str
    priority: int
    timeout: float | None
    hold: float | None
    owner: str = ""
    """The owner stands for an API key. Each owner has its own request ids and its own cached prefixes."""
    clips_max_tokens: bool = False
    """Whether a `max_tokens` that the cache cannot hold is lowered, and not refused."""


def check_request(
    prompt: object, sampling: object, request_id: object, priority: object, timeout: object, hold: object
) -> Request:
    request_id = uuid4().hex if request_id is None else request_id
    options = {"request_id": request_id, "priority": priority, "timeout": timeout, "hold": hold}
    return Request(check_prompt(prompt), check_sampling(sampling), **_check_options(options))


def check_sampling(sampling: object) -> Sampling:
    """An empty list or map becomes unset."""
    if sampling is None:
        return Sampling()
    if any(kind.__name__ == "GenerationConfig" for kind in type(sampling).__mro__):
        sampling = convert_generation_config(sampling)
    if not isinstance(sampling, Sampling):
        raise InvalidRequest(f"sampling must be a Sampling or a GenerationConfig, not {brief(sampling)}.", "sampling")
    given = _check_fields({name: value for name, value in vars(sampling).items() if value is not None})
    sampling = Sampling(**{name: value for name, value in given.items() if value not in ([], {})})
    if sampling.max_tokens and (sampling.min_tokens or 0) > sampling.max_tokens:
        raise InvalidRequest(
            f"min_tokens ({sampling.min_tokens}) is more than max_tokens ({sampling.max_tokens}).", "min_tokens"
        )
    if sampling.json_schema is not None and sampling.regex is not None:
        raise InvalidRequest("Give json_schema or regex, not both.", "regex")
    if sampling.min_tokens and (sampling.json_schema is not None or sampling.regex is not None):
        raise InvalidRequest(
            "min_tokens cannot go with json_schema or regex, which decide where the output ends.", "min_tokens"
        )
    return sampling


def check_prompt(prompt: object) -> str | list[int] | Chat:
    if isinstance(prompt, Chat):
        return check_chat(prompt)
    try:
        checked: str | list[Any] = _check_text(prompt) if isinstance(prompt, str) else check_list(prompt)
        if isinstance(checked, str):
            check_prompt_size(len(checked.encode()))
        elif isinstance(checked[0], Mapping):
            return check_chat(Chat(checked))
        else:
            check_prompt_size(num_ids=len(checked))
            checked = _check_token_ids({"prompt": checked})["prompt"]
        return checked
    except InvalidRequest as error:
        error.param = "prompt"
        raise


def _as_json(arguments: dict[Any, Any]) -> Any:
    try:
        return json.loads(json.dumps(arguments))
    except (TypeError, ValueError, RecursionError) as error:
        message = f"processor_args must be plain data, as JSON can hold it: {error}."
        raise InvalidRequest(message, "processor_args") from None


def _schema_text(value: object, check_text: Any) -> str:
    """A schema is kept as text, so that {}, which allows any JSON, does not count as unset."""
    try:
        text: str = check_text(json.dumps(dict(value), allow_nan=False) if isinstance(value, Mapping) else value)
        json.dumps(schema := json.loads(text), ensure_ascii=False, allow_nan=False).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"json_schema is not JSON: {describe(error)}.", "json_schema") from None
    if not isinstance(schema, dict) or is_too_deep(schema):
        message = f"json_schema must be a JSON object of at most {MAX_NESTING} levels, not {brief(text)}."
        raise InvalidRequest(message, "json_schema")
    return text


_Grammar = Annotated[str, Field(min_length=1, max_length=1 << 16), must_be("text")]
_Id = Annotated[int, Field(ge=0, le=MAX_INT32)]
_TokenId = Annotated[_Id, must_be(f"an integer from 0 to {MAX_INT32:,}", "A token id in {}")]
# The first alternative only saves time: a long prompt of Python's own integers passes it in one tight loop.
_TokenIds = Annotated[Annotated[list[_Id], Field(fail_fast=True)] | list[_TokenId], Field(union_mode="left_to_right")]
# JSON has only text for keys.
_ID_AS_TEXT = BeforeValidator(
    lambda key: int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key
)
_Bias = Annotated[float, Field(le=1e30), must_be("a number up to 1e+30", "A value in {}")]
_StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH), must_be("text", "A stop string")]
_Arguments = Annotated[dict[Any, Any], must_be("a mapping", "A value in {}"), AfterValidator(_as_json)]


def _declared(name: str) -> Any:
    kind, limits = get_args(SAMPLING_FIELDS[name].type)[0], SAMPLING_FIELDS[name].metadata
    return Flag if kind is bool else in_range(kind, limits["ge"], limits["le"])


# The sampling fields that need more than the check of their declared type and range.
_SPECIAL_FIELDS = {
    "top_k": Annotated[_declared("top_k"), AfterValidator(lambda top_k: max(top_k, 0))],
    "top_p": Annotated[_declared("top_p"), AfterValidator(lambda top_p: top_p or _LEAST_TOP_P)],
    "stop": Annotated[
        list[_StopString],
        Field(max_length=MAX_STOP_STRINGS),
        must_be("text or a list of texts"),
        BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
    ],
    "stop_token_ids": Annotated[
        _TokenIds,
        must_be("a list of token ids"),
        BeforeValidator(lambda ids: list(ids) if isinstance(ids, set | frozenset) else ids),
    ],
    "logit_bias": Annotated[
        dict[Annotated[_TokenId, _ID_AS_TEXT], _Bias], must_be("a mapping of token ids to numbers")
    ],
    "json_schema": Annotated[_Grammar, WrapValidator(_schema_text)],
    "regex": _Grammar,
    "logprobs_mode": Annotated[Literal["raw", "processed"], must_be("raw or processed")],
    "adapter": Annotated[Name, must_be("text")],
    "cache_salt": Annotated[Name, must_be("text")],
    "processor_args": Annotated[
        dict[Annotated[Name, must_be("text", "A processor's name")], _Arguments],
        must_be("a mapping of processors' names to their arguments"),
    ],
}
_check_fields = validator(record(**{name: _SPECIAL_FIELDS.get(name) or _declared(name) for name in SAMPLING_FIELDS}))
_check_options = validator(
    record(
        request_id=Annotated[Name, must_be("text")],
        priority=in_range(int, -MAX_INT32, MAX_INT32),
        timeout=in_range(float, 0, math.inf) | None,
        hold=in_range(float, 0, MAX_INT32) | None,
    )
)
_check_text = validator(Annotated[str, Field(min_length=1), PROMPT_KINDS])
_check_token_ids = validator(record(prompt=_TokenIds))
