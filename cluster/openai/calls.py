"""From the body of an OpenAI request to prompts and a `Sampling`. The values are checked where all others are."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from shardstep.cluster.api.checks import MAX_CHOICES, check_sampling
from shardstep.cluster.api.errors import InvalidRequest, brief
from shardstep.cluster.api.options import suggestion
from shardstep.cluster.api.sampling import Sampling

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
MAX_REPLY_TOKENS = 1 << 23
"""Of the tokens that one reply echoes or gives logprobs for, with their alternatives, over all its choices."""
_DEFAULT_COMPLETION_TOKENS = 16  # As at OpenAI. A chat runs on to the context limit.
_SAMPLING_FIELDS = (
    *("max_tokens", "temperature", "top_p", "n", "stop", "seed", "presence_penalty", "frequency_penalty", "logit_bias"),
    *("min_tokens", "top_k", "min_p", "stop_token_ids", "ignore_eos", "repetition_penalty", "processor_args"),
    *("json_schema", "regex"),
)
_HARMLESS = (
    *("user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
# Not supported, but for the values with which they change nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "suffix": ("",),
    "best_of": (1,),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "reasoning_effort": ("medium",),
    "verbosity": ("medium",),
    "skip_special_tokens": (True,),
    "echo": (False,),
}


@dataclass(frozen=True)
class Call:
    is_chat: bool
    model: Any
    prompts: list[Any]
    sampling: Sampling
    priority: Any
    streams: bool
    streams_usage: bool
    echoes: bool
    wants_no_output: bool
    """`max_tokens` is 0, as when a prompt is only to be scored. The pool gives one token all the same."""
    field_names: Mapping[str, str]
    """From the pool's name for a field to this call's, where they differ."""

    @property
    def needs_prompt_ids(self) -> bool:
        """Whether its reply does: to echo them, or to tell where the first token's text begins."""
        return self.echoes or (not self.is_chat and self.sampling.logprobs is not None)

    def check_reply_size(self, prompt_lengths: Sequence[int], max_context: int) -> None:
        """Each choice repeats its prompt's echo, so a small call can ask for gigabytes."""
        sampling = self.sampling
        num_scored = 0 if sampling.logprobs is None or self.wants_no_output else sampling.max_tokens or max_context
        num_tokens = sum(
            min(length + num_scored, max_context) - (0 if self.echoes else min(length, max_context))
            for length in prompt_lengths
        )
        num_choices, width = sampling.n or 1, (sampling.logprobs or 0) + 1
        if (size := num_tokens * num_choices * width) > MAX_REPLY_TOKENS:
            raise InvalidRequest(
                f"The reply could hold {size:,} tokens and alternatives: {num_tokens:,} tokens, times n={num_choices}, "
                f"times {width} for each. The limit is {MAX_REPLY_TOKENS:,}. "
                "Lower n, logprobs or max_tokens, or send fewer prompts in a call.",
                "logprobs" if width > 1 else "n" if num_choices > 1 else "prompt",
            )


def read_call(url: object, body: object, defaults: Sampling) -> Call:
    if url not in (COMPLETIONS, CHAT):
        raise InvalidRequest(f"The url must be {COMPLETIONS} or {CHAT}, not {brief(url)}.")
    if not isinstance(body, dict):
        raise InvalidRequest(f"The body must be a JSON object, not {brief(body)}.")
    body, is_chat = _without_nulls(body), url == CHAT
    names = _field_names(body, is_chat)
    prompts = [_read_messages(body.pop("messages", None))] if is_chat else _read_prompts(body.pop("prompt", None))
    echoes = not is_chat and _take_flag(body, "echo")
    fields = _take_sampling_fields(body, is_chat)
    wants_no_output = echoes and fields["max_tokens"] == 0
    fields |= {"max_tokens": 1} if wants_no_output else {}
    fields |= {"prompt_logprobs": fields.get("logprobs")} if echoes else {}
    with naming_fields(names):
        sampling = check_sampling(replace(defaults, **_without_nulls(fields)))
    if not is_chat and sampling.max_tokens is None:
        sampling = replace(sampling, max_tokens=max(_DEFAULT_COMPLETION_TOKENS, sampling.min_tokens or 0))
    if len(prompts) * (sampling.n or 1) > MAX_CHOICES:
        raise InvalidRequest(
            f"{len(prompts):,} prompts with n={sampling.n or 1} are over the {MAX_CHOICES} choices allowed.",
            "prompt" if len(prompts) > MAX_CHOICES else "n",
        )
    if body.get("best_of") == sampling.n:
        body.pop("best_of", None)
    model, priority, streams = body.pop("model", None), body.pop("priority", 0), _take_stream_flags(body)
    _refuse_the_rest(body)
    return Call(is_chat, model, prompts, sampling, priority, *streams, echoes, wants_no_output, names)


@contextmanager
def naming_fields(names: Mapping[str, str]) -> Iterator[None]:
    """A refusal inside names its field as the caller did, in `param` and where the message begins with it."""
    try:
        yield
    except InvalidRequest as error:
        if error.param and error.param in names:
            error.args = (re.sub(f"^{error.param} ", f"{names[error.param]} ", str(error)),)
            error.param = names[error.param]
        raise


def _field_names(body: dict[str, Any], is_chat: bool) -> dict[str, str]:
    names = {"prompt": "messages", "logprobs": "top_logprobs"} if is_chat else {"prompt_logprobs": "logprobs"}
    names |= {"max_tokens": "max_completion_tokens"} if is_chat and "max_completion_tokens" in body else {}
    return names | ({} if "json_schema" in body else {"json_schema": "response_format"})


def _refuse_the_rest(body: dict[str, Any]) -> None:
    for name, value in body.items():
        if name not in _HARMLESS and value not in _NEUTRAL.get(name, ()):
            hint = (
                f" It may be {' or '.join(map(json.dumps, _NEUTRAL[name]))}."
                if name in _NEUTRAL
                else suggestion(name[:100], _SAMPLING_FIELDS)
            )
            message = f"{brief(name)} is not supported, and leaving it out could change the answer.{hint}"
            raise InvalidRequest(message, name[:100])


def _read_prompts(prompt: object) -> list[Any]:
    if prompt is None:
        raise InvalidRequest("The body has no prompt.", "prompt")
    is_several = isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], str | list)
    prompts = prompt if isinstance(prompt, list) and is_several else [prompt]
    if any(isinstance(each, list) and each and isinstance(each[0], dict) for each in prompts):
        raise InvalidRequest(f"A prompt must be text or token ids. Messages go to {CHAT}.", "prompt")
    return prompts


def _read_messages(messages: object) -> list[dict[str, Any]]:
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise InvalidRequest(f"messages must be a list of objects, not {brief(messages)}.", "messages")
    return messages


def _take_sampling_fields(body: dict[str, Any], is_chat: bool) -> dict[str, Any]:
    own = _take_chat_fields(body) if is_chat else {"logprobs": body.pop("logprobs", None)}
    fields = {name: body.pop(name, None) for name in _SAMPLING_FIELDS} | _without_nulls(own)
    if (schema := _read_response_format(body.pop("response_format", None))) is None:
        return fields
    for name in ("json_schema", "regex"):
        if fields[name] is not None:
            raise InvalidRequest(f"Give response_format or {name}, not both.", name)
    return fields | {"json_schema": schema}


def _take_chat_fields(body: dict[str, Any]) -> dict[str, Any]:
    has_logprobs, num_alternatives = _take_flag(body, "logprobs"), body.pop("top_logprobs", 0)
    if num_alternatives and not has_logprobs:
        raise InvalidRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
    return {
        "max_tokens": body.pop("max_completion_tokens", None),
        "logprobs": num_alternatives if has_logprobs else None,
    }


def _read_response_format(value: object) -> dict[str, Any] | None:
    match value:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict() as schema}}:
            return schema
    raise InvalidRequest(
        "response_format must have the type text, json_object, or json_schema with a json_schema.schema. "
        f"It is {brief(value)}.",
        "response_format",
    )


def _take_stream_flags(body: dict[str, Any]) -> tuple[bool, bool]:
    if not isinstance(options := body.pop("stream_options", {}), dict):
        raise InvalidRequest(f"stream_options must be an object, not {brief(options)}.", "stream_options")
    with naming_fields({"include_usage": "stream_options.include_usage"}):
        return _take_flag(body, "stream"), _take_flag(_without_nulls(options), "include_usage")


def _take_flag(body: dict[str, Any], name: str) -> bool:
    if not isinstance(value := body.pop(name, False), bool):
        raise InvalidRequest(f"{name} must be true or false, not {brief(value)}.", name)
    return value


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
