"""From the body of an OpenAI request to prompts and a `Sampling`. `api/checks.py` checks their values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from shardstep.cluster.api.checks import check_sampling
from shardstep.cluster.api.errors import InvalidRequest, brief
from shardstep.cluster.openai.bodies import CHAT, CHAT_ALIASES, CHAT_NAMES, COMPLETIONS, Body, ChatBody, CompletionBody
from shardstep.cluster.openai.fields import Json, naming_fields, read_object, refuse_the_rest, without_nulls
from shardstep.engine.core.sampling import MAX_CHOICES, SAMPLING_FIELDS, Sampling

MAX_REPLY_TOKENS = 1 << 23
"""The most tokens that one reply may echo or give logprobs for, with their alternatives, over all its choices."""
_DEFAULT_COMPLETION_TOKENS = 16  # As at OpenAI. A chat runs on to the context limit.
# OpenAI has its own ways to ask for logprobs and for greedy output, and its replies have no place for timestamps.
# An adapter is chosen by `model`.
HTTP_SAMPLING_FIELDS = [
    name
    for name in SAMPLING_FIELDS
    if name not in ("logprobs", "prompt_logprobs", "timestamps", "do_sample", "adapter")
]
IGNORED_FIELDS = (
    *("user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("request_id", "session_id", "stream_interval", "spaces_between_special_tokens"),  # vLLM's.
)
# A route that has no use for one of these fields takes it only with a value that changes nothing.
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
    # These are vLLM's defaults, which some of its clients spell out.
    **dict.fromkeys(("use_beam_search", "include_stop_str_in_output", "return_tokens_as_token_ids"), (False,)),
    **dict.fromkeys(("bad_words", "documents"), ([],)),
    "include_reasoning": (True,),
    "length_penalty": (1,),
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
    returns_token_ids: bool
    field_names: Mapping[str, str]
    """From the pool's name for a field to this call's, where they differ."""
    clips_max_tokens: bool = False
    """Whether a `max_tokens` that the cache cannot hold is lowered, and not refused."""

    @property
    def needs_prompt_ids(self) -> bool:
        """The reply needs the prompts' token ids to return or echo them, or to tell where the first token begins."""
        return self.returns_token_ids or self.echoes or (not self.is_chat and self.sampling.logprobs is not None)

    def check_reply_size(self, prompt_lengths: Sequence[int], max_context: int) -> None:
        """Each choice repeats its prompt's echo, so a small call can ask for gigabytes."""
        sampling = self.sampling
        num_scored = 0 if sampling.logprobs is None or self.wants_no_output else sampling.max_tokens or max_context
        repeats_prompt = self.echoes or (self.returns_token_ids and not self.is_chat)
        num_tokens = sum(
            min(length + num_scored, max_context) - (0 if repeats_prompt else min(length, max_context))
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


def read_call(url: object, given: object, defaults: Sampling) -> Call:
    if url not in (COMPLETIONS, CHAT):
        raise InvalidRequest(f"The url must be {COMPLETIONS} or {CHAT}, not {brief(url)}.")
    body, is_chat = read_object(given), url == CHAT
    with naming_fields({"include_usage": "stream_options.include_usage"}):
        known = (ChatBody if is_chat else CompletionBody).model_validate(body)
    prompts, own_fields = known.read()
    fields = {name: body[name] for name in HTTP_SAMPLING_FIELDS if name in body} | without_nulls(own_fields)
    names = _field_names(body, is_chat) | _add_grammar(known, fields)
    echoes = isinstance(known, CompletionBody) and known.echo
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
    if old := next((name for name in ("guided_json", "guided_regex", "guided_choice") if name in body), None):
        raise InvalidRequest(f"{old} is not supported. Use structured_outputs.{old.removeprefix('guided_')}.", old)
    neutral = _NEUTRAL | {"add_special_tokens": (not is_chat,)}  # A chat's template writes them.
    refuse_the_rest(body, {*type(known).model_fields, *HTTP_SAMPLING_FIELDS, *IGNORED_FIELDS}, neutral)
    return Call(
        is_chat=is_chat,
        model=known.model,
        prompts=prompts,
        sampling=sampling,
        priority=known.priority,
        streams=known.stream,
        streams_usage=bool(known.stream_options.include_usage),
        echoes=echoes,
        wants_no_output=wants_no_output,
        returns_token_ids=known.return_token_ids,
        field_names=names,
    )


def _add_grammar(body: Body, fields: Json) -> dict[str, str]:
    """Adds the sampling field that `response_format` or `structured_outputs` stands for, and tells which did."""
    names: dict[str, str] = {}
    for name, grammar in (("response_format", body.response_format), ("structured_outputs", body.structured_outputs)):
        if grammar:
            if rivals := [names.get(each, each) for each in ("json_schema", "regex") if each in fields]:
                raise InvalidRequest(f"Give {name} or {rivals[0]}, not both.", rivals[0])
            fields |= grammar
            names = dict.fromkeys(grammar, name)
    return names


def _field_names(body: Json, is_chat: bool) -> dict[str, str]:
    aliases = {ours: name for ours, name in CHAT_ALIASES.items() if name in body}
    return CHAT_NAMES | aliases | {"logprobs": "top_logprobs"} if is_chat else {"prompt_logprobs": "logprobs"}
