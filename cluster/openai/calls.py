"""From the body of an OpenAI request to prompts and a `Sampling`. The values are checked where all others are."""

from dataclasses import dataclass, replace
from typing import Any

from shardstep.cluster.api.checks import MAX_CHOICES, check_sampling
from shardstep.cluster.api.errors import InvalidRequest, brief
from shardstep.cluster.api.sampling import Sampling
from shardstep.cluster.options import suggestion

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
_DEFAULT_COMPLETION_TOKENS = 16  # As at OpenAI. A chat runs on to the context limit.
_SAMPLING_FIELDS = (
    *("max_tokens", "temperature", "top_p", "n", "stop", "seed", "presence_penalty", "frequency_penalty", "logit_bias"),
    *("min_tokens", "top_k", "min_p", "stop_token_ids", "ignore_eos", "repetition_penalty", "processor_args"),
    *("json_schema", "regex"),
)
_HARMLESS = (
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "parallel_tool_calls",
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


def read_call(url: object, body: object, defaults: Sampling) -> Call:
    if url not in (COMPLETIONS, CHAT):
        raise InvalidRequest(f"The url must be {COMPLETIONS} or {CHAT}, not {brief(url)}.")
    if not isinstance(body, dict):
        raise InvalidRequest(f"The body must be a JSON object, not {brief(body)}.")
    body, is_chat = _without_nulls(body), url == CHAT
    prompts = [_read_messages(body.pop("messages", None))] if is_chat else _read_prompts(body.pop("prompt", None))
    echoes = not is_chat and _take_flag(body, "echo")
    fields = _take_chat_fields(body) if is_chat else {"logprobs": body.pop("logprobs", None)}
    fields = {name: body.pop(name, None) for name in _SAMPLING_FIELDS} | _without_nulls(fields)
    if constraint := _read_response_format(body.pop("response_format", None)):
        if fields["json_schema"] is not None:
            raise InvalidRequest("Give response_format or json_schema, not both.")
        fields |= constraint
    wants_no_output = echoes and fields["max_tokens"] == 0
    fields |= {"max_tokens": 1} if wants_no_output else {}
    fields |= {"top_k": 0} if fields["top_k"] == -1 else {}
    fields |= {"prompt_logprobs": fields.get("logprobs")} if echoes else {}
    sampling = check_sampling(replace(defaults, **_without_nulls(fields)))
    if not is_chat and sampling.max_tokens is None:
        sampling = replace(sampling, max_tokens=max(_DEFAULT_COMPLETION_TOKENS, sampling.min_tokens or 0))
    if len(prompts) * (sampling.n or 1) > MAX_CHOICES:
        raise InvalidRequest(
            f"{len(prompts):,} prompts with n={sampling.n or 1} are over the {MAX_CHOICES} choices allowed."
        )
    if body.get("best_of") == sampling.n:
        body.pop("best_of", None)
    options = body.pop("stream_options", {})
    if not isinstance(options, dict):
        raise InvalidRequest(f"stream_options must be an object, not {brief(options)}.")
    streams = _take_flag(body, "stream"), _take_flag(_without_nulls(options), "include_usage")
    call = Call(
        is_chat, body.pop("model", None), prompts, sampling, body.pop("priority", 0), *streams, echoes, wants_no_output
    )
    _refuse_the_rest(body)
    return call


def _refuse_the_rest(body: dict[str, Any]) -> None:
    for name, value in body.items():
        if name not in _HARMLESS and value not in _NEUTRAL.get(name, ()):
            hint = "" if name in _NEUTRAL else suggestion(name[:100], _SAMPLING_FIELDS)
            raise InvalidRequest(f"{brief(name)} is not supported, and leaving it out could change the answer.{hint}")


def _read_prompts(prompt: object) -> list[Any]:
    if prompt is None:
        raise InvalidRequest("The body has no prompt.")
    is_several = isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], str | list)
    prompts = prompt if isinstance(prompt, list) and is_several else [prompt]
    if any(isinstance(each, list) and each and isinstance(each[0], dict) for each in prompts):
        raise InvalidRequest(f"A prompt must be text or token ids. Messages go to {CHAT}.")
    return prompts


def _read_messages(messages: object) -> list[dict[str, Any]]:
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise InvalidRequest(f"messages must be a list of objects, not {brief(messages)}.")
    return [_read_message(_without_nulls(message)) for message in messages]


def _read_message(message: dict[str, Any]) -> dict[str, Any]:
    role, content = message.pop("role", None), message.pop("content", None)
    # Clients send an earlier reply back as they got it, with its empty lists and what they parsed.
    if others := [name for name, value in message.items() if name not in ("name", "parsed") and value != []]:
        raise InvalidRequest(f"{brief(others[0])} in a message is not supported.")
    if isinstance(content, list):
        for part in content:
            if not isinstance(part, dict) or part.get("type") != "text" or not isinstance(part.get("text"), str):
                kind = part.get("type") if isinstance(part, dict) else part
                raise InvalidRequest(
                    f"A content part must have the type text, and a text. {brief(kind)} is not supported."
                )
        content = "".join(part["text"] for part in content)
    return {"role": "system" if role == "developer" else role, "content": content}


def _take_chat_fields(body: dict[str, Any]) -> dict[str, Any]:
    has_logprobs, num_alternatives = _take_flag(body, "logprobs"), body.pop("top_logprobs", 0)
    if num_alternatives and not has_logprobs:
        raise InvalidRequest("top_logprobs needs logprobs to be true.")
    return {
        "max_tokens": body.pop("max_completion_tokens", None),
        "logprobs": num_alternatives if has_logprobs else None,
    }


def _read_response_format(value: object) -> dict[str, Any]:
    match value:
        case None | {"type": "text"}:
            return {}
        case {"type": "json_object"}:
            return {"json_schema": {"type": "object"}}
        case {"type": "json_schema", "json_schema": {"schema": dict() as schema}}:
            return {"json_schema": schema}
    raise InvalidRequest(
        "response_format must have the type text, json_object, or json_schema with a json_schema.schema. "
        f"It is {brief(value)}."
    )


def _take_flag(body: dict[str, Any], name: str) -> bool:
    if not isinstance(value := body.pop(name, False), bool):
        raise InvalidRequest(f"{name} must be true or false, not {brief(value)}.")
    return value


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
