"""The checks of a request that need no model. They also bring its values to plain Python types."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NotRequired, get_args
from uuid import uuid4

from pydantic import AfterValidator, BeforeValidator, Field, WrapValidator
from typing_extensions import TypedDict

from shardstep.cluster.api.errors import InvalidRequest, brief, describe
from shardstep.cluster.api.generation_config import convert_generation_config
from shardstep.cluster.api.validation import Flag, Text, in_range, must_be, plain, record, validator
from shardstep.engine.core.sampling import MAX_INT32, MAX_STOP_LENGTH, MAX_STOP_STRINGS, SAMPLING_FIELDS, Sampling

MAX_PROMPT_BYTES = 8 << 20
"""Text counts in UTF-8. A token id counts as four bytes, and a message or a content part as 64 beside its text."""
MAX_REQUEST_BYTES = 16 << 20
"""The size of a gRPC message or an HTTP body."""
MAX_NESTING = 64
_LEAST_TOP_P = 1e-9  # This is below the probability of the likeliest token in any vocabulary.


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    """Each has a `role`, a `content` that is text or a list of `{"type": "text", "text": ...}`, and maybe a `name`."""
    continue_last: bool = field(default=False, kw_only=True)
    """Whether the output goes on with the last message, in place of starting a new turn."""

    def texts(self) -> Iterator[str]:
        """Every role, name, content and part."""
        for message in self.messages:
            for value in message.values():
                yield from [value] if isinstance(value, str) else (part["text"] for part in value)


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
    try:
        if isinstance(prompt, Chat):
            return _check_chat(_check_list(prompt.messages), prompt.continue_last)
        checked: str | list[Any] = _check_text(prompt) if isinstance(prompt, str) else _check_list(prompt)
        if isinstance(checked, str):
            check_prompt_size(len(checked.encode()))
        elif isinstance(checked[0], Mapping):
            return _check_chat(checked)
        else:
            check_prompt_size(num_ids=len(checked))
            checked = _check_token_ids({"prompt": checked})["prompt"]
        return checked
    except InvalidRequest as error:
        error.param = "prompt"
        raise


def check_prompt_size(text_bytes: int = 0, num_ids: int = 0, num_messages: int = 0) -> None:
    if (size := text_bytes + 4 * num_ids + 64 * num_messages) > MAX_PROMPT_BYTES:
        raise InvalidRequest(f"The prompt has {size:,} bytes; the limit is {MAX_PROMPT_BYTES:,}.", "prompt")


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        children = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        level = [item for item in children if isinstance(item, dict | list)]
    return bool(level)


def _check_chat(messages: list[Any], continue_last: bool = False) -> Chat:
    """The messages and parts are counted first, so that too many of them are refused before each is checked."""
    contents = [plain(item.get("content")) for item in messages if isinstance(item, Mapping)]
    num_items = len(messages) + sum(len(content) for content in contents if isinstance(content, list))
    check_prompt_size(num_messages=num_items)
    chat = Chat(_check_messages(messages), continue_last=continue_last)
    # The 64 bytes of a message stand for its role.
    text_bytes = sum(len(text.encode()) for text in chat.texts()) - sum(len(item["role"]) for item in chat.messages)
    check_prompt_size(text_bytes, num_messages=num_items)
    return chat


def _check_keys(message: object) -> object:
    """Clients send an earlier reply back as they got it, with its nulls, its empty lists and what they parsed."""
    if not isinstance(message, dict):
        return message
    for key, value in message.items():
        if key not in ("role", "content", "name", "parsed") and plain(value) not in (None, []):
            raise InvalidRequest(f"{brief(key)} in a message is not supported: it may have role, content and name.")
    if "name" in message and plain(message["name"]) in (None, ""):
        return {key: value for key, value in message.items() if key != "name"}
    return message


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


_Name = Annotated[str, Field(min_length=1, max_length=256)]
_Grammar = Annotated[str, Field(min_length=1, max_length=1 << 16), must_be("text")]


class _ContentPart(TypedDict):
    type: Annotated[Literal["text"], must_be("'text'", "A content part's type")]
    text: Annotated[Text, must_be("text", "A content part's text"), Field(default=None, validate_default=True)]


class _Message(TypedDict):
    role: Annotated[_Name, must_be("text", "A message's role")]
    content: Annotated[
        Text | list[Annotated[_ContentPart, must_be("an object with a type and a text", "A content part")]],
        must_be("text or a list of parts", "A message's content"),
        AfterValidator(lambda content: content or ""),
    ]
    name: NotRequired[Annotated[_Name, must_be("text", "A message's name")]]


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
    "processor_args": Annotated[
        dict[Annotated[_Name, must_be("text", "A processor's name")], _Arguments],
        must_be("a mapping of processors' names to their arguments"),
    ],
}
_check_fields = validator(record(**{name: _SPECIAL_FIELDS.get(name) or _declared(name) for name in SAMPLING_FIELDS}))
_check_options = validator(
    record(
        request_id=Annotated[_Name, must_be("text")],
        priority=in_range(int, -MAX_INT32, MAX_INT32),
        timeout=in_range(float, 0, math.inf) | None,
        hold=in_range(float, 0, MAX_INT32) | None,
    )
)
_PROMPT = must_be("text, a list of token ids or a list of messages", "The prompt")
_check_text = validator(Annotated[str, Field(min_length=1), _PROMPT])
_check_list = validator(Annotated[list[Any], Field(min_length=1), _PROMPT])
_check_token_ids = validator(record(prompt=_TokenIds))
_check_messages = validator(
    list[Annotated[_Message, BeforeValidator(_check_keys), must_be("an object with role and content", "A message")]]
)
