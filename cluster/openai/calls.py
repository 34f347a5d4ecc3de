"""From the body of an OpenAI request to prompts and a `Sampling`. `api/checks.py` checks their values."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field, InstanceOf

from shardstep.cluster.api.checks import check_sampling
from shardstep.cluster.api.errors import InvalidRequest, brief
from shardstep.cluster.api.options import suggestion
from shardstep.cluster.api.validation import Flag, must_be
from shardstep.engine.core.sampling import MAX_CHOICES, SAMPLING_FIELDS, Sampling

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
MAX_REPLY_TOKENS = 1 << 23
"""The most tokens that one reply may echo or give logprobs for, with their alternatives, over all its choices."""
_DEFAULT_COMPLETION_TOKENS = 16  # As at OpenAI. A chat runs on to the context limit.
# OpenAI has its own ways to ask for logprobs and for greedy output, and its replies have no place for timestamps.
_SAMPLING_FIELDS = [
    name for name in SAMPLING_FIELDS if name not in ("logprobs", "prompt_logprobs", "timestamps", "do_sample")
]
_HARMLESS = (
    *("user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
# These fields are taken only with a value that changes nothing.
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
    "echo": (False,),
}


@dataclass(frozen=True)
class Call:
    """One HTTP request or line of a batch file. It becomes a request to the pool for each of its prompts."""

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
        """The reply needs the prompts' token ids to echo them, or to tell where the first token's text begins."""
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


def _schema_of(response_format: object) -> dict[str, Any] | None:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict() as schema}}:
            return schema
    raise InvalidRequest(
        "response_format must have the type text, json_object, or json_schema with a json_schema.schema. "
        f"It is {brief(response_format)}.",
        "response_format",
    )


class _StreamOptions(BaseModel, frozen=True):
    include_usage: Flag | None = None


class _Body(BaseModel):
    """What a body has besides its sampling fields. A value of the type `Any` is checked with its request."""

    model: Any = None
    priority: Any = 0
    stream: Flag = False
    stream_options: Annotated[_StreamOptions, must_be("an object")] = _StreamOptions()
    response_format: Annotated[Any, AfterValidator(_schema_of)] = None


class _CompletionBody(_Body):
    prompt: Any = None
    echo: Flag = False
    logprobs: Any = None

    def read(self) -> tuple[list[Any], dict[str, Any]]:
        """The prompts, and the sampling fields that this route spells in its own way."""
        if self.prompt is None:
            raise InvalidRequest("The body has no prompt.", "prompt")
        is_several = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        prompts = self.prompt if is_several else [self.prompt]
        if any(isinstance(each, list) and each and isinstance(each[0], dict) for each in prompts):
            raise InvalidRequest(f"A prompt must be text or token ids. Messages go to {CHAT}.", "prompt")
        return prompts, {"logprobs": self.logprobs, "prompt_logprobs": self.logprobs if self.echo else None}


class _ChatBody(_Body):
    messages: Annotated[list[InstanceOf[dict[str, Any]]], Field(fail_fast=True), must_be("a list of objects")] = Field(
        None, validate_default=True
    )
    max_completion_tokens: Any = None
    logprobs: Flag = False
    top_logprobs: Any = 0

    def read(self) -> tuple[list[Any], dict[str, Any]]:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
        logprobs = self.top_logprobs if self.logprobs else None
        return [self.messages], {"max_tokens": self.max_completion_tokens, "logprobs": logprobs}


def read_call(url: object, body: object, defaults: Sampling) -> Call:
    if url not in (COMPLETIONS, CHAT):
        raise InvalidRequest(f"The url must be {COMPLETIONS} or {CHAT}, not {brief(url)}.")
    if not isinstance(body, dict):
        raise InvalidRequest(f"The body must be a JSON object, not {brief(body)}.")
    body, is_chat = _without_nulls(body), url == CHAT
    names, kind = _field_names(body, is_chat), _ChatBody if is_chat else _CompletionBody
    with naming_fields({"include_usage": "stream_options.include_usage"}):
        known = kind.model_validate(body)
    prompts, own_fields = known.read()
    fields = {name: body[name] for name in _SAMPLING_FIELDS if name in body} | _without_nulls(own_fields)
    if known.response_format is not None:
        if rivals := sorted(fields.keys() & {"json_schema", "regex"}):
            raise InvalidRequest(f"Give response_format or {rivals[0]}, not both.", rivals[0])
        fields["json_schema"] = known.response_format
    echoes = isinstance(known, _CompletionBody) and known.echo
    wants_no_output = echoes and fields.get("max_tokens") == 0
    fields |= {"max_tokens": 1} if wants_no_output else {}
    with naming_fields(names):
        sampling = check_sampling(replace(defaults, **fields))
    if not is_chat and sampling.max_tokens is None:
        sampling = replace(sampling, max_tokens=max(_DEFAULT_COMPLETION_TOKENS, sampling.min_tokens or 0))
    if len(prompts) * (sampling.n or 1) > MAX_CHOICES:
        raise InvalidRequest(
            f"{len(prompts):,} prompts with n={sampling.n or 1} are over the {MAX_CHOICES} choices allowed.",
            "prompt" if len(prompts) > MAX_CHOICES else "n",
        )
    if body.get("best_of") == sampling.n:
        body.pop("best_of", None)
    taken = known.model_fields_set.union(_SAMPLING_FIELDS, _HARMLESS)
    _refuse_the_rest({name: value for name, value in body.items() if name not in taken})
    streams = known.stream, bool(known.stream_options.include_usage)
    return Call(is_chat, known.model, prompts, sampling, known.priority, *streams, echoes, wants_no_output, names)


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


def _field_names(body: dict[str, Any], is_chat: bool) -> dict[str, str]:
    names = {"prompt": "messages", "logprobs": "top_logprobs"} if is_chat else {"prompt_logprobs": "logprobs"}
    names |= {"max_tokens": "max_completion_tokens"} if is_chat and "max_completion_tokens" in body else {}
    return names | ({} if "json_schema" in body else {"json_schema": "response_format"})


def _refuse_the_rest(body: dict[str, Any]) -> None:
    for name, value in body.items():
        if value not in _NEUTRAL.get(name, ()):
            hint = (
                f" It may be {' or '.join(map(json.dumps, _NEUTRAL[name]))}."
                if name in _NEUTRAL
                else suggestion(name[:100], _SAMPLING_FIELDS)
            )
            message = f"{brief(name)} is not supported, and leaving it out could change the answer.{hint}"
            raise InvalidRequest(message, name[:100])


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
