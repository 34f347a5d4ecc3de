"""The checks of a chat that need no model.

A checked chat holds only Python's own types, and shares nothing with what the caller gave. Its messages have text for a
null content and for a call's arguments, and no other empty field. Its tools keep their keys as given and in that order,
since templates print them as JSON.
"""

import json
import re
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NotRequired

from pydantic import AfterValidator, BeforeValidator, Field
from typing_extensions import TypedDict

from shardstep.cluster.api.chat import REASONING_ALIASES, Chat
from shardstep.cluster.api.errors import InvalidRequest, brief, describe
from shardstep.cluster.api.results import ToolCall
from shardstep.cluster.api.sizes import MAX_NESTING, MAX_TOOLS, check_prompt_size, is_too_deep
from shardstep.cluster.api.validation import Flag, Name, Text, must_be, plain, record, validator

_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")
_TOOL_SHAPE = '{"type": "function", "function": {"name": ...}}'
_MESSAGE_KEYS = ("role", "content", "name", "reasoning_content", "tool_calls", "tool_call_id")
_ROLE_WITH_KEY = {"reasoning_content": "assistant", "tool_calls": "assistant", "tool_call_id": "tool"}


def check_chat(chat: Chat) -> Chat:
    """The messages, parts and calls are counted first, so that too many of them are refused before each is checked."""
    try:
        messages = check_list(chat.messages)
        lists = (plain(each.get(key)) for each in messages if isinstance(each, Mapping) for key in _LIST_KEYS)
        num_items = len(messages) + sum(len(items) for items in lists if isinstance(items, list))
        check_prompt_size(num_messages=num_items)
        messages = _check_messages(messages)
    except InvalidRequest as error:
        error.param = "prompt"
        raise
    tools = _check_tools(chat.tools)
    checked = Chat(
        messages,
        tools,
        _check_tool_choice(chat.tool_choice, [tool["function"]["name"] for tool in tools or ()]),
        template_args=_check_template_args(chat.template_args),
        **_check_flags({name: getattr(chat, name) for name in _FLAGS}),
    )
    if checked.continue_last and "tool_calls" in messages[-1]:
        raise InvalidRequest("The last message has tool calls, so it cannot be continued.", "continue_last")
    # The 64 bytes of a message stand for its role.
    text_bytes = sum(len(text.encode()) for text in checked.texts()) - sum(len(each["role"]) for each in messages)
    check_prompt_size(text_bytes, num_messages=num_items)
    return checked


def _as_json(value: object, subject: str, param: str) -> Any:
    """A copy of a list or a mapping, as JSON would hold it."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, default=_convert_for_json)
        check_prompt_size(len(text.encode()))
        copy = json.loads(text)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"{subject} must be plain data, as JSON can hold it: {describe(error)}.", param) from None
    if is_too_deep(copy):
        raise InvalidRequest(f"{subject} may have at most {MAX_NESTING} levels.", param)
    return copy


def _convert_for_json(value: object) -> object:
    if (converted := plain(value)) is value:
        raise TypeError(f"it has {brief(value)}")
    return converted


def _check_tools(given: object) -> list[dict[str, Any]] | None:
    if given is None:
        return None
    tools: list[Any] = _as_json(_check_tool_list({"tools": given})["tools"], "tools", "tools")
    for tool in tools:
        match tool:
            case {"type": "function", "function": {"name": str() as name} as function}:
                _check_function(name, function)
            case _:
                raise InvalidRequest(f"A tool must be {_TOOL_SHAPE}, not {brief(tool, 100)}.", "tools")
    for name, count in Counter(tool["function"]["name"] for tool in tools).items():
        if count > 1:
            raise InvalidRequest(f"{count} tools have the name {name}.", "tools")
    return tools or None


def _check_function(name: str, function: Mapping[str, Any]) -> None:
    if not _TOOL_NAME.fullmatch(name):
        raise InvalidRequest(
            f"A tool's name must be 1 to 128 letters, digits and the signs _ - . : /, not {brief(name)}.", "tools"
        )
    kinds = {"description": (str, "text"), "parameters": (dict, "a JSON schema"), "strict": (bool, "true or false")}
    for key, (kind, expected) in kinds.items():
        if (value := function.get(key)) is not None and not isinstance(value, kind):
            raise InvalidRequest(f"In the tool {name}, {key} must be {expected}, not {brief(value)}.", "tools")


def _check_tool_choice(choice: object, names: list[str]) -> str | dict[str, Any]:
    """A bare name becomes OpenAI's object for it, so a checked choice that is text is auto, none or required."""

    def name_tool(reference: object) -> dict[str, Any]:
        match reference:
            case {"type": "function", "function": {"name": str() as name}} | (str() as name):
                if name in names:
                    return {"type": "function", "function": {"name": name}}
                raise InvalidRequest(
                    f"tool_choice must be auto, none, required or one of the tools {brief(names, 200)}, not "
                    f"{brief(name)}.",
                    "tool_choice",
                )
        message = f"tool_choice must be auto, none, required or {_TOOL_SHAPE}, not {brief(reference, 100)}."
        raise InvalidRequest(message, "tool_choice")

    match plain(choice):
        case "required" if not names:
            raise InvalidRequest("tool_choice is required, but there are no tools.", "tool_choice")
        case None:
            return "auto"
        case "auto" | "none" | "required" as word:
            return str(word)
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*tools]}}:
            if not 0 < len(tools) <= MAX_TOOLS:
                raise InvalidRequest(f"tool_choice must allow 1 to {MAX_TOOLS:,} tools.", "tool_choice")
            return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(map(name_tool, tools))}}
    return name_tool(plain(choice))


def _check_template_args(given: object) -> dict[str, Any] | None:
    if given is None:
        return None
    arguments = _check_mapping({"template_args": given})["template_args"]
    return _as_json(arguments, "template_args", "template_args") or None


def _tidy_message(message: object) -> object:
    """Clients send an earlier reply back as they got it, with its nulls, its empty lists and what they parsed."""
    if not isinstance(message, dict):
        return message
    tidy = {key: value for key, value in message.items() if key in ("role", "content") or not _is_empty(value)}
    for alias in REASONING_ALIASES:
        if alias in tidy and tidy.setdefault("reasoning_content", tidy[alias]) != tidy.pop(alias):
            raise InvalidRequest(f"A message has both {alias} and reasoning_content, and they differ.")
    for key in tidy:
        if key not in (*_MESSAGE_KEYS, "parsed", "cache_control"):
            raise InvalidRequest(f"{brief(key)} in a message is not supported: it may have {', '.join(_MESSAGE_KEYS)}.")
        if key in _ROLE_WITH_KEY and tidy.get("role") != _ROLE_WITH_KEY[key]:
            raise InvalidRequest(f"Only a message with the role {_ROLE_WITH_KEY[key]} may have {key}.")
    if tidy.get("content") is None and tidy.keys() & {"tool_calls", "reasoning_content"}:
        tidy["content"] = ""
    return tidy


def _is_empty(value: object) -> bool:
    return plain(value) in (None, "", [])


def _tidy_call(call: object) -> object:
    if isinstance(call, ToolCall):
        call = {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
    if not isinstance(call, dict):
        return call
    return {"type": "function"} | {key: value for key, value in call.items() if not _is_empty(value)}


def _arguments_as_text(arguments: object) -> object:
    """transformers has a call's arguments as a mapping, and some servers give empty text for none."""
    if isinstance(arguments, Mapping):
        return json.dumps(_as_json(arguments, "A tool call's arguments", "prompt"), ensure_ascii=False)
    return "{}" if arguments is None or (isinstance(arguments, str) and not arguments) else arguments


_CHECKED_IF_MISSING = Field(default=None, validate_default=True)


class _ContentPart(TypedDict):
    type: Annotated[Literal["text"], must_be("'text' (there are no images or audio)", "A content part's type")]
    text: Annotated[Text, must_be("text", "A content part's text"), _CHECKED_IF_MISSING]


class _CalledFunction(TypedDict):
    name: Annotated[Name, must_be("text", "A tool call's name")]
    arguments: Annotated[
        Text, must_be("JSON text", "A tool call's arguments"), BeforeValidator(_arguments_as_text), _CHECKED_IF_MISSING
    ]


class _Call(TypedDict):
    id: NotRequired[Annotated[Name, must_be("text", "A tool call's id")]]
    type: Annotated[Literal["function"], must_be("'function'", "A tool call's type")]
    function: Annotated[_CalledFunction, must_be("an object with name and arguments", "A tool call's function")]


class _Message(TypedDict):
    role: Annotated[Name, must_be("text", "A message's role")]
    content: Annotated[
        Text | list[Annotated[_ContentPart, must_be("an object with a type and a text", "A content part")]],
        must_be("text or a list of parts", "A message's content"),
        AfterValidator(lambda content: content or ""),
    ]
    name: NotRequired[Annotated[Name, must_be("text", "A message's name")]]
    reasoning_content: NotRequired[Annotated[Text, must_be("text", "A message's reasoning_content")]]
    tool_calls: NotRequired[
        Annotated[
            list[Annotated[_Call, BeforeValidator(_tidy_call), must_be("an object with a function", "A tool call")]],
            must_be("a list", "A message's tool_calls"),
        ]
    ]
    tool_call_id: NotRequired[Annotated[Name, must_be("text", "A message's tool_call_id")]]


_LIST_KEYS = ("content", "tool_calls")
_FLAGS = ("parallel_tool_calls", "continue_last", "add_generation_prompt")
PROMPT_KINDS = must_be("text, a list of token ids or a list of messages", "The prompt")
check_list = validator(Annotated[list[Any], Field(min_length=1), PROMPT_KINDS])
_check_messages = validator(
    list[Annotated[_Message, BeforeValidator(_tidy_message), must_be("an object with role and content", "A message")]]
)
_check_flags = validator(record(**dict.fromkeys(_FLAGS, Flag)))
_check_tool_list = validator(record(tools=Annotated[list[Any], Field(max_length=MAX_TOOLS), must_be("a list")]))
_check_mapping = validator(
    record(template_args=Annotated[dict[Name, Any], Field(max_length=256), must_be("a mapping of names to values")])
)
