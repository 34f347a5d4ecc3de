"""The fields of a chat or a completion that are not sampling fields. Those of the type `Any` are checked later."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field, InstanceOf

from shardstep.cluster.api.chat import REASONING_EFFORTS, Chat
from shardstep.cluster.api.errors import InvalidRequest, brief
from shardstep.cluster.api.validation import Flag, must_be
from shardstep.cluster.openai.fields import Json, malformed, without_nulls

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
CHAT_NAMES = {"prompt": "messages", "template_args": "chat_template_kwargs", "continue_last": "continue_final_message"}
"""From the pool's name for a part of a chat to the body's."""
CHAT_ALIASES = {"max_tokens": "max_completion_tokens", "max_reasoning_tokens": "thinking_token_budget"}
"""From a sampling field to another name that a chat may give it, and that wins if both are given."""
_MAX_CHOICE_TEXTS = 1 << 15  # More could not fit in a regex.


def thinking_switches(is_on: bool) -> Json:
    """Qwen's, GLM's and SmolLM3's templates read the first name, and DeepSeek's and Kimi's the second."""
    return {"enable_thinking": is_on, "thinking": is_on}


def _read_response_format(response_format: object) -> Json:
    match response_format:
        case {"type": "text"}:
            return {}
        case {"type": "json_object"}:
            return {"json_schema": {"type": "object"}}
        case {"type": "json_schema", "json_schema": {"schema": dict() as schema}}:
            return {"json_schema": schema}
    raise InvalidRequest(
        "response_format must have the type text, json_object, or json_schema with a json_schema.schema. "
        f"It is {brief(response_format)}.",
        "response_format",
    )


def _read_structured_outputs(given: object) -> Json:
    """vLLM's clients send every kind, with null or false for those that are unused."""
    pairs = given.items() if isinstance(given, dict) else [("", given)]
    # A schema's output has no whitespace anyway.
    match [
        pair for pair in pairs if pair[1] is not None and pair[1] is not False and pair[0] != "disable_any_whitespace"
    ]:
        case []:
            return {}
        case [("json", schema)]:
            return {"json_schema": schema}
        case [("json_object", True)]:
            return {"json_schema": {"type": "object"}}
        case [("regex", regex)]:
            return {"regex": regex}
        case [("choice", [*texts])] if 0 < len(texts) <= _MAX_CHOICE_TEXTS and {*map(type, texts)} == {str}:
            return {"regex": f"({'|'.join(re.escape(str(text)) for text in texts)})"}
    raise malformed("structured_outputs", "an object with one of json, json_object, regex and choice", given)


def _check_effort(effort: object) -> object:
    if effort not in REASONING_EFFORTS:
        raise malformed("reasoning_effort", f"one of {', '.join(REASONING_EFFORTS)}", effort)
    return effort


class _StreamOptions(BaseModel, frozen=True):
    include_usage: Flag | None = None


class Body(BaseModel):
    model: Any = None
    priority: Any = 0
    stream: Flag = False
    stream_options: Annotated[_StreamOptions, must_be("an object")] = _StreamOptions()
    return_token_ids: Flag = False
    response_format: Annotated[Any, AfterValidator(_read_response_format)] = None
    structured_outputs: Annotated[Any, AfterValidator(_read_structured_outputs)] = None
    """This and `response_format` become the sampling field that they stand for, with its value."""


class CompletionBody(Body):
    prompt: Any = None
    echo: Flag = False
    logprobs: Any = None

    def read(self) -> tuple[list[Any], Json]:
        """The prompts, and the sampling fields that this route spells in its own way."""
        if self.prompt is None:
            raise InvalidRequest("The body has no prompt.", "prompt")
        is_several = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        prompts = self.prompt if is_several else [self.prompt]
        if any(isinstance(each, list) and each and isinstance(each[0], dict) for each in prompts):
            raise InvalidRequest(f"A prompt must be text or token ids. Messages go to {CHAT}.", "prompt")
        return prompts, {"logprobs": self.logprobs, "prompt_logprobs": self.logprobs if self.echo else None}


class ChatFields(BaseModel):
    """The fields that decide a chat's tokens."""

    messages: Annotated[list[InstanceOf[dict[str, Any]]], Field(fail_fast=True), must_be("a list of objects")] = Field(
        None, validate_default=True
    )
    tools: Any = None
    tool_choice: Any = "auto"
    parallel_tool_calls: Flag = True
    reasoning_effort: Annotated[Any, AfterValidator(_check_effort)] = None
    chat_template_kwargs: Annotated[InstanceOf[dict[str, Any]], must_be("an object")] = {}
    continue_final_message: Flag = False
    add_generation_prompt: Flag = True

    def chat(self) -> Chat:
        effort = self.reasoning_effort
        implied = {"reasoning_effort": effort, **thinking_switches(effort != "none")} if effort else {}
        return Chat(
            self.messages,
            list(map(_without_cache_control, self.tools)) if isinstance(self.tools, list) else self.tools,
            self.tool_choice,
            self.parallel_tool_calls,
            implied | self.chat_template_kwargs or None,
            self.continue_final_message,
            add_generation_prompt=self.add_generation_prompt,
        )


class ChatBody(Body, ChatFields):
    max_completion_tokens: Any = None
    max_reasoning_tokens: Any = None
    thinking_token_budget: Any = None
    logprobs: Flag = False
    top_logprobs: Any = 0

    def read(self) -> tuple[list[Any], Json]:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
        implied = {"max_reasoning_tokens": 0} if self.reasoning_effort == "none" else {}
        given = {
            "max_reasoning_tokens": self.max_reasoning_tokens,
            "logprobs": self.top_logprobs if self.logprobs else None,
        }
        aliased = {ours: getattr(self, name) for ours, name in CHAT_ALIASES.items()}
        return [self.chat()], implied | without_nulls(given) | without_nulls(aliased)


def _without_cache_control(tool: Any) -> Any:
    """Templates print a tool as it is."""
    return {key: value for key, value in tool.items() if key != "cache_control"} if isinstance(tool, dict) else tool
