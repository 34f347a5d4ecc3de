"""From the body of a call to /v1/responses to a chat completion."""

from collections.abc import Iterator
from functools import partial

from shardstep.cluster.api.errors import InvalidRequest
from shardstep.cluster.api.sizes import MAX_NESTING, check_prompt_size, is_too_deep
from shardstep.cluster.openai.calls import IGNORED_FIELDS, Call
from shardstep.cluster.openai.encoding import Deferred, to_json
from shardstep.cluster.openai.fields import Json, malformed, naming_fields, refuse_the_rest, typed_field, without_nulls
from shardstep.cluster.openai.reply_format import MakeReply
from shardstep.cluster.translations.conversation import SHARED_FIELDS, Conversation, read_as_chat, unsupported
from shardstep.cluster.translations.responses.reply import ResponsesReply
from shardstep.cluster.translations.responses.tools import CUSTOM_ARGUMENT, Toolbox, function_name

RESPONSES = "/v1/responses"
FIELDS = {
    *("input", "instructions", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls", "reasoning", "text"),
    *("include", "stream_options", "client_metadata", "access_programs", "storage_routing", "max_tool_calls"),
    *("truncation", "context_management"),  # These act only on a prompt that is too long, which is refused.
    *SHARED_FIELDS,
    *IGNORED_FIELDS,
}
_NEUTRAL = {"background": (False,), "top_logprobs": (0,)}
_STATEFUL = ("previous_response_id", "conversation", "prompt")
_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
}
# A response repeats these fields of its request. The values are for a request that leaves them out.
_REPEATED: Json = {
    **dict.fromkeys(("instructions", "max_output_tokens", "temperature", "top_p", "reasoning")),
    **{"metadata": {}, "parallel_tool_calls": True, "tool_choice": "auto", "text": {"format": {"type": "text"}}},
}
_ITEM_TYPES = (
    *("message", "reasoning", "additional_tools"),
    *("function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output"),
)
_TEXT_TYPES = ("input_text", "output_text", "text", "reasoning_text", "summary_text")


def read_responses(body: Json) -> tuple[Call, MakeReply]:
    for name in _STATEFUL:
        if name in body:
            message = f"{name} is not supported: this server stores nothing. Send the whole conversation as input."
            raise InvalidRequest(message, name)
    refuse_the_rest(body, FIELDS, _NEUTRAL)
    if "message.output_text.logprobs" in typed_field(body, "include", []):
        raise InvalidRequest("include may not ask for logprobs here. /v1/chat/completions has them.", "include")
    conversation, tools = Conversation(), list(typed_field(body, "tools", []))
    conversation.add_texts("system", [typed_field(body, "instructions", "")])
    for item in _items(body.get("input")):
        _add_item(item, conversation, tools)
    toolbox = Toolbox(tools)
    translated = {
        "messages": conversation.messages(),
        "tools": toolbox.functions,
        "tool_choice": toolbox.read_choice(body.get("tool_choice")),
        "parallel_tool_calls": body.get("parallel_tool_calls"),
        "max_tokens": body.get("max_output_tokens"),
        "reasoning_effort": typed_field(body, "reasoning", {}).get("effort"),
        "response_format": _read_format(typed_field(body, "text", {}).get("format")),
    }
    call = read_as_chat(body, translated, _NAMES)
    repeated = {name: body.get(name, unset) for name, unset in _REPEATED.items()} | {"tools": toolbox.served}
    return call, partial(
        ResponsesReply, toolbox.by_function, {name: _encoded(name, repeated[name]) for name in repeated}
    )


def _encoded(name: str, value: object) -> Deferred:
    """Several events repeat the value, and it may be too large to encode on the event loop."""
    if is_too_deep([value]):
        raise InvalidRequest(f"{name} may have at most {MAX_NESTING} levels.", name)
    return Deferred([to_json(value)])


def _items(given: object) -> list[object]:
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    if not isinstance(given, list):
        raise malformed("input", "text or a list of items", given)
    with naming_fields({"prompt": "input"}):
        check_prompt_size(num_messages=len(given))
    return given


def _add_item(item: object, conversation: Conversation, tools: list[object]) -> None:
    match {"type": "message", **without_nulls(item)} if isinstance(item, dict) else item:
        case {"type": "message", "role": "system" | "developer" | "user" | "assistant" as role, "content": content}:
            conversation.add_texts(role, list(_texts(content)))
        case {"type": "reasoning", **rest}:  # Its encrypted_content, if any, is another server's.
            conversation.add_reasoning("\n".join(_texts(rest.get("content") or rest.get("summary", []))))
        case {"type": "function_call", "call_id": str() as call_id, "name": str() as name, **rest}:
            conversation.add_call(call_id, function_name(name, rest.get("namespace")), rest.get("arguments"))
        case {"type": "custom_tool_call", "call_id": str() as call_id, "name": str() as name, "input": text, **rest}:
            conversation.add_call(call_id, function_name(name, rest.get("namespace")), {CUSTOM_ARGUMENT: text})
        case {
            "type": "function_call_output" | "custom_tool_call_output",
            "call_id": str() as call_id,
            "output": output,
        }:
            conversation.add_result(call_id, list(_texts(output)))
        case {"type": "additional_tools", "tools": [*more]}:
            tools += more
        case {"type": kind} if kind not in _ITEM_TYPES:
            raise unsupported(kind, "An item", "input")
        case _:
            expected = "a message with role and content, a call with call_id and name, or its output with call_id"
            raise malformed("input", expected, item, "An item")


def _texts(content: object) -> Iterator[str]:
    for part in content if isinstance(content, list) else [content]:
        match part:
            case (str() as text) | {"type": "refusal", "refusal": str() as text}:
                yield text
            case {"type": kind, "text": str() as text} if kind in _TEXT_TYPES:
                yield text
            case {"type": kind} if kind not in _TEXT_TYPES:
                raise unsupported(kind, "A content part", "input")
            case _:
                raise malformed("input", "text, or an object with a type and a text", part, "A content part")


def _read_format(text_format: object) -> object:
    match text_format:
        case {"type": "json_schema", "schema": dict() as schema}:
            return {"type": "json_schema", "json_schema": {"schema": schema}}
        case None | {"type": "text" | "json_object"}:
            return text_format
    raise malformed("text.format", "of the type text, json_object, or json_schema with a schema", text_format)
