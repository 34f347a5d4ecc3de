"""The checks of a request that need no model. They also bring it to plain Python types."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral, Real
from typing import Any, TypeVar
from uuid import uuid4

from shardstep.cluster.api.errors import InvalidRequest, brief, describe
from shardstep.cluster.api.generation_config import convert_generation_config
from shardstep.cluster.api.sampling import Sampling
from shardstep.engine.core.messages import MAX_ALTERNATIVES

MAX_PROMPT_BYTES = 8 << 20
"""Of text in UTF-8. A token id counts as four, and a message or a content part as 64 beside its text."""
MAX_REQUEST_BYTES = 16 << 20
"""Of a gRPC message or an HTTP body."""
MAX_CHOICES = 256
MAX_STOP_STRINGS = 64
MAX_NAME_LENGTH = 256
"""Of a stop string or a request id."""
MAX_GRAMMAR_CHARACTERS = 1 << 16
MAX_NESTING = 64
_LEAST_TOP_P = 1e-9  # Below the probability of the likeliest token in any vocabulary.
_INT32, _INT64 = 2**31 - 1, 2**63 - 1
_Checked = TypeVar("_Checked")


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

    @property
    def num_characters(self) -> int:
        return sum(map(len, self.texts()))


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
    """Stands for an API key. Each owner has its own request ids and its own cached prefixes."""


def check_request(
    prompt: object, sampling: object, request_id: object, priority: object, timeout: object, hold: object
) -> Request:
    return Request(
        prompt=check_prompt(prompt),
        sampling=check_sampling(sampling),
        request_id=uuid4().hex if request_id is None else _field("request_id", request_id, _name),
        priority=_field("priority", priority, _integer, -_INT32, _INT32),
        timeout=None if timeout is None else _field("timeout", timeout, _number, 0, math.inf),
        hold=None if hold is None else _field("hold", hold, _number, 0, _INT32),
    )


def check_sampling(sampling: object) -> Sampling:
    """An empty list or map becomes unset."""
    if sampling is None:
        return Sampling()
    if any(kind.__name__ == "GenerationConfig" for kind in type(sampling).__mro__):
        sampling = convert_generation_config(sampling)
    if not isinstance(sampling, Sampling):
        raise InvalidRequest(f"sampling must be a Sampling or a GenerationConfig, not {brief(sampling)}.", "sampling")
    given = {name: _field(name, value, _FIELDS[name]) for name, value in vars(sampling).items() if value is not None}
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
    return _field("prompt", prompt, _prompt)


def check_prompt_size(text_bytes: int = 0, num_ids: int = 0, num_messages: int = 0) -> None:
    if (size := text_bytes + 4 * num_ids + 64 * num_messages) > MAX_PROMPT_BYTES:
        raise InvalidRequest(f"The prompt has {size:,} bytes; the limit is {MAX_PROMPT_BYTES:,}.", "prompt")


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        children = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        level = [item for item in children if isinstance(item, dict | list)]
    return bool(level)


def _field(name: str, value: object, check: Callable[..., _Checked], *limits: float) -> _Checked:
    """Run one field's check, so that a refusal names the field as its `param`."""
    try:
        return check(name, value, *limits)
    except InvalidRequest as error:
        error.param = name
        raise


def _prompt(name: str, value: object) -> str | list[int] | Chat:
    if isinstance(value, Chat):
        return _chat(_list("A chat's messages", value.messages, "a list"), _flag("continue_last", value.continue_last))
    if isinstance(value, str):
        checked: Any = _text("The prompt", value)
    else:
        checked = _list("The prompt", value, "text, a list of token ids or a list of messages")
    if not checked:
        raise InvalidRequest("The prompt is empty.")
    if isinstance(checked, str):
        check_prompt_size(len(checked.encode()))
        return checked
    if not isinstance(checked[0], Mapping):
        check_prompt_size(num_ids=len(checked))
        return _ids(name, checked)
    return _chat(checked)


def _chat(messages: list[Any], continue_last: bool = False) -> Chat:
    if not messages:
        raise InvalidRequest("The prompt is empty.")
    contents = [_plain(item.get("content")) for item in messages if isinstance(item, Mapping)]
    num_items = len(messages) + sum(len(content) for content in contents if isinstance(content, list | tuple))
    check_prompt_size(num_messages=num_items)
    chat = Chat(list(map(_message, messages)), continue_last=continue_last)
    # The 64 bytes of a message stand for its role.
    text_bytes = sum(len(text.encode()) for text in chat.texts()) - sum(len(item["role"]) for item in chat.messages)
    check_prompt_size(text_bytes, num_messages=num_items)
    return chat


def _message(message: object) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise InvalidRequest(f"A message must have the keys role and content: got {brief(message)}.")
    for key, value in message.items():
        # Clients send an earlier reply back as they got it, with its nulls, its empty lists and what they parsed.
        if key not in ("role", "content", "name", "parsed") and _plain(value) not in (None, [], ()):
            raise InvalidRequest(f"{brief(key)} in a message is not supported: it may have role, content and name.")
    if not {"role", "content"} <= message.keys():
        raise InvalidRequest(f"A message must have the keys role and content: got {brief(message)}.")
    checked: dict[str, Any] = {"role": _name("A message's role", message["role"])}
    if isinstance(content := message["content"], str):
        checked["content"] = _text("A message's content", content)
    else:
        checked["content"] = list(map(_part, _list("A message's content", content, "text or a list of parts"))) or ""
    if _plain(message.get("name")) not in (None, ""):
        checked["name"] = _name("A message's name", message["name"])
    return checked


def _part(part: object) -> dict[str, str]:
    kind = part.get("type") if isinstance(part, Mapping) else part
    if not isinstance(part, Mapping) or _plain(kind) != "text":
        raise InvalidRequest(f"A content part must have the type text, and a text. {brief(kind)} is not supported.")
    return {"type": "text", "text": _text("A content part's text", part.get("text"))}


def _plain(value: Any) -> Any:
    """Arrays, tensors and their scalars as Python's own types."""
    return value.tolist() if hasattr(value, "tolist") else value


def _integer(name: str, value: object, least: int, most: int) -> int:
    value = _plain(value)
    value = int(value) if isinstance(value, float) and value.is_integer() else value  # As data frames write them.
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise InvalidRequest(f"{name} must be an integer from {least:,} to {most:,}, not {brief(value)}.")
    return int(value)


def _number(name: str, value: Any, least: float, most: float) -> float:
    value = _plain(value)
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not least <= value <= most:
        raise InvalidRequest(f"{name} must be a number from {least:g} to {most:g}, not {brief(value)}.")
    return float(value if abs(value) < 1e300 else math.inf if value > 0 else -math.inf)


def _flag(name: str, value: object) -> bool:
    value = _plain(value)
    if not isinstance(value, bool):
        raise InvalidRequest(f"{name} must be true or false, not {brief(value)}.")
    return value


def _text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise InvalidRequest(f"{name} must be text, not {brief(value)}.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequest(f"{name} is not valid Unicode: character {error.start} is a lone surrogate.") from None
    return str(value)


def _name(name: str, value: object) -> str:
    text = _text(name, value)
    if not 0 < len(text) <= MAX_NAME_LENGTH:
        raise InvalidRequest(f"{name} must have 1 to {MAX_NAME_LENGTH} characters; it has {len(text):,}.")
    return text


def _list(name: str, value: Any, expected: str) -> list[Any]:
    value = _plain(value)
    if not isinstance(value, list | tuple | range):
        raise InvalidRequest(f"{name} must be {expected}, not {brief(value)}.")
    return list(value)


def _mapping(name: str, value: object, expected: str) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise InvalidRequest(f"{name} must map {expected}, not be {brief(value)}.")
    return value


def _ids(name: str, value: object) -> list[int]:
    ids = _list(name, value, "a list of token ids")
    if all(type(item) is int and 0 <= item <= _INT32 for item in ids):
        return ids
    return [_integer(f"A token id in {name}", item, 0, _INT32) for item in ids]


def _stop(name: str, value: object) -> list[str]:
    strings = [value] if isinstance(value, str) else _list(name, value, "text or a list of texts")
    if len(strings) > MAX_STOP_STRINGS:
        raise InvalidRequest(f"There are {len(strings):,} stop strings; the limit is {MAX_STOP_STRINGS}.")
    return [_name("A stop string", string) for string in strings]


def _logit_bias(name: str, value: object) -> dict[int, float]:
    biases = _mapping(name, value, "token ids to numbers")
    # JSON has only text for keys.
    ids = _ids(
        name, [int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key for key in biases]
    )
    return {
        i: _number(f"A value in {name}", bias, -math.inf, 1e30) for i, bias in zip(ids, biases.values(), strict=True)
    }


def _processor_args(name: str, value: object) -> dict[str, Any]:
    checked = {}
    for processor, arguments in _mapping(name, value, "processors' names to their arguments").items():
        try:
            plain = json.loads(json.dumps(dict(_mapping(f"{name}[{brief(processor)}]", arguments, "names to values"))))
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidRequest(f"{name} must be plain data, as JSON can hold it: {error}.") from None
        checked[_name("A processor's name", processor)] = plain
    return checked


def _grammar(name: str, value: object) -> str:
    if not 0 < len(text := _text(name, value)) <= MAX_GRAMMAR_CHARACTERS:
        raise InvalidRequest(f"{name} must have 1 to {MAX_GRAMMAR_CHARACTERS:,} characters; it has {len(text):,}.")
    return text


def _schema(name: str, value: object) -> str:
    """As text, so that {}, which allows any JSON, does not count as unset."""
    try:
        text = _grammar(name, json.dumps(dict(value), allow_nan=False) if isinstance(value, Mapping) else value)
        schema = json.loads(text)
        json.dumps(schema, ensure_ascii=False, allow_nan=False).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"{name} is not JSON: {describe(error)}.") from None
    if not isinstance(schema, dict) or is_too_deep(schema):
        raise InvalidRequest(f"{name} must be a JSON object of at most {MAX_NESTING} levels, not {brief(text)}.")
    return text


_FIELDS: dict[str, Callable[[str, Any], Any]] = {
    "max_tokens": partial(_integer, least=1, most=_INT32),
    "min_tokens": partial(_integer, least=0, most=_INT32),
    "temperature": partial(_number, least=0, most=1e6),
    "do_sample": _flag,
    "top_k": lambda name, value: max(_integer(name, value, -1, _INT32), 0),
    "top_p": lambda name, value: _number(name, value, 0, 1) or _LEAST_TOP_P,
    "min_p": partial(_number, least=0, most=1),
    "seed": partial(_integer, least=-_INT64 - 1, most=_INT64),
    "n": partial(_integer, least=1, most=MAX_CHOICES),
    "stop": _stop,
    "stop_token_ids": lambda name, ids: _ids(name, list(ids) if isinstance(ids, set | frozenset) else ids),
    "ignore_eos": _flag,
    "repetition_penalty": partial(_number, least=1e-6, most=1e6),
    "presence_penalty": partial(_number, least=-1e6, most=1e6),
    "frequency_penalty": partial(_number, least=-1e6, most=1e6),
    "logit_bias": _logit_bias,
    "logprobs": partial(_integer, least=0, most=MAX_ALTERNATIVES),
    "prompt_logprobs": partial(_integer, least=0, most=MAX_ALTERNATIVES),
    "timestamps": _flag,
    "json_schema": _schema,
    "regex": _grammar,
    "processor_args": _processor_args,
}
