"""From the body of a call to /v1/messages to a chat completion."""

import re
from collections.abc import Iterator
from functools import partial

from shardstep.cluster.api.sizes import check_prompt_size, is_too_deep
from shardstep.cluster.openai.bodies import thinking_switches
from shardstep.cluster.openai.calls import Call
from shardstep.cluster.openai.encoding import to_json
from shardstep.cluster.openai.fields import Json, malformed, refuse_the_rest, typed_field, without_nulls
from shardstep.cluster.openai.reply_format import MakeReply
from shardstep.cluster.translations.conversation import (
    SHARED_FIELDS,
    Conversation,
    read_as_chat,
    unsupported,
    without_types,
)
from shardstep.cluster.translations.messages.reply import MessagesReply

MESSAGES, COUNT_TOKENS = "/v1/messages", "/v1/messages/count_tokens"
FIELDS = {
    *("messages", "system", "stop_sequences", "tools", "tool_choice", "thinking", "output_config", "output_format"),
    # These ask for billing, routing, reports or the pruning of a long conversation.
    *("metadata", "service_tier", "speed", "inference_geo", "billing_policy", "user_profile_id", "workspace_id"),
    *("cache_control", "context_management", "diagnostics", "safeguards", "fallbacks", "fallback_credit_token"),
    *("anthropic_version", "anthropic_beta", "betas", "server_timeout_minutes"),
    *SHARED_FIELDS,
}
_NEUTRAL: Json = {"mcp_servers": ([],)}
_NAMES = {
    "stop": "stop_sequences",
    "max_reasoning_tokens": "thinking.budget_tokens",
    "reasoning_effort": "output_config.effort",
    "response_format": "output_config.format",
    "parallel_tool_calls": "tool_choice.disable_parallel_tool_use",
}
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
# Claude Code offers these helpers, which Anthropic would run itself. The model is not told of them, and sees all tools.
_LEFT_OUT = ("tool_search_tool", "advisor")
# Claude Code begins its system prompt with this line. It differs in each call, so it would defeat the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_BLOCK_TYPES = ("text", "thinking", "tool_use", "tool_result")


def read_messages(body: Json) -> tuple[Call, MakeReply]:
    refuse_the_rest(body, FIELDS, _NEUTRAL)
    messages, output = _read_conversation(body), typed_field(body, "output_config", {})
    tools = without_types(typed_field(body, "tools", []), _LEFT_OUT)
    thinks, budget = _read_thinking(body.get("thinking"))
    last = messages[-1] if messages else {}
    translated = {
        "messages": messages,
        "continue_final_message": last.get("role") == "assistant" and "tool_calls" not in last,
        "tools": list(map(_read_tool, tools)),
        **_read_tool_choice(body.get("tool_choice")),
        "stop": body.get("stop_sequences"),
        "max_reasoning_tokens": budget,
        "reasoning_effort": output.get("effort"),
        "chat_template_kwargs": thinking_switches(thinks) | typed_field(body, "chat_template_kwargs", {}),
        "response_format": _read_format(output.get("format") or body.get("output_format")),
    }
    call = read_as_chat(body, translated, _NAMES)
    eager = {tool["name"] for tool in tools if tool.get("eager_input_streaming")}
    return call, partial(MessagesReply, eager, call.sampling.max_tokens)


def _read_conversation(body: Json) -> list[Json]:
    conversation, messages = Conversation(), body.get("messages")
    if not isinstance(messages, list) or not messages:
        raise malformed("messages", "a list of one or more messages", messages)
    check_prompt_size(num_messages=len(messages))
    conversation.add_texts("system", [_BILLING_LINE.sub("", text) for text in _texts(body.get("system", ""), "system")])
    for message in messages:
        match message:
            case {"role": "user" | "assistant" | "system" as role, "content": str() | list() as content}:
                is_blocks = content and isinstance(content, list)
                for block in content if is_blocks else [{"type": "text", "text": content or ""}]:
                    _add_block(role, block, conversation)
            case _:
                raise malformed(
                    "messages", "an object with the role user or assistant, and content", message, "A message"
                )
    return conversation.messages()


def _add_block(role: str, block: object, conversation: Conversation) -> None:
    match role, block:
        case _, {"type": "text", "text": str() as text}:
            conversation.add_texts(role, [text])
        case "assistant", {"type": "thinking", "thinking": str() as text}:
            conversation.add_reasoning(text)
        case "assistant", {"type": "redacted_thinking"}:
            pass  # Only the server that wrote it can read it.
        case "system", {"type": "tool_addition", "tool": {"type": "tool_reference"}}:
            pass  # It loads a deferred tool, and the model has seen all tools from the start.
        case "assistant", {"type": "tool_use", "id": str() as call_id, "name": str() as name, "input": dict() as given}:
            conversation.add_call(call_id, name, given)
        case "user", {"type": "tool_result", "tool_use_id": str() as call_id, **rest}:
            texts = list(_texts(rest.get("content") or "", "messages"))
            conversation.add_result(call_id, ["Error:", *texts] if rest.get("is_error") else texts)
        case _, {"type": kind} if kind not in _BLOCK_TYPES:
            raise unsupported(kind, "A block", "messages")
        case _:
            expected = "text, the assistant's thinking or tool_use, or the user's tool_result, with all its fields"
            raise malformed("messages", expected, block, "A block")


def _texts(content: object, param: str) -> Iterator[str]:
    for block in content if isinstance(content, list) else [content]:
        match block:
            case (
                (str() as text)
                | {"type": "text", "text": str() as text}
                | {"type": "tool_reference", "tool_name": str() as text}
            ):
                yield text
            case {"type": kind} if kind != "text":
                raise unsupported(kind, "A block", param)
            case _:
                raise malformed(param, "text, or an object with a type and a text", block, "A block")


def _read_tool(tool: object) -> Json:
    match tool:
        case {"type": kind} if kind not in (None, "custom"):
            raise unsupported(kind, "A tool", "tools")
        case {"name": str() as name, "input_schema": dict() as schema, **rest}:
            description, examples = rest.get("description"), rest.get("input_examples")
            if examples and not is_too_deep([examples]):
                description = f"{description or ''}\nExamples of input: {to_json(examples).decode()}".lstrip()
            function = {"name": name, "description": description, "parameters": schema}
            return {"type": "function", "function": without_nulls(function | {"strict": rest.get("strict")})}
    raise malformed("tools", "an object with a name and an input_schema", tool, "A tool")


def _read_tool_choice(choice: object) -> Json:
    match choice:
        case None:
            return {}
        case {"type": "tool", "name": str() as name, **rest}:
            chosen: object = {"type": "function", "function": {"name": name}}
        case {"type": str() as kind, **rest} if kind in _TOOL_CHOICES:
            chosen = _TOOL_CHOICES[kind]
        case _:
            raise malformed("tool_choice", "an object of the type auto, any, none, or tool with a name", choice)
    return {"tool_choice": chosen, "parallel_tool_calls": not rest.get("disable_parallel_tool_use")}


def _read_thinking(thinking: object) -> tuple[bool, object]:
    """Whether the template is asked for thinking, and its budget. As at Anthropic, it is off unless it is asked for."""
    match thinking:
        case None:
            return False, None
        case {"type": "disabled"}:
            return False, 0
        case {"type": "enabled" | "adaptive" | "between_tools", **rest}:
            return True, rest.get("budget_tokens")
    raise malformed("thinking", "an object of the type enabled, adaptive or disabled", thinking)


def _read_format(output_format: object) -> Json | None:
    match output_format:
        case None:
            return None
        case {"type": "json_schema", "schema": dict() as schema}:
            return {"type": "json_schema", "json_schema": {"schema": schema}}
    raise malformed("output_config.format", "of the type json_schema, with a schema", output_format)
