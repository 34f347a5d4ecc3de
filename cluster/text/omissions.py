"""Keeping a chat template from leaving out a part of a chat without a word.

What a template shows can depend on the whole chat, so each part is given a mark, and the marked chat is rendered. The
assistant's earlier text and reasoning get no mark, since many templates leave those out on purpose.
"""

import json
import re
import secrets
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

from shardstep.cluster.api.chat import Chat
from shardstep.cluster.api.errors import InvalidRequest, brief
from shardstep.cluster.text.template import Message, as_text

_MARK = str(10**15 + secrets.randbelow(10**15))  # No filter of a template changes digits.
_SYSTEM_ROLES = ("system", "developer")
_USER = {"role": "user", "content": "a"}


class _Part(NamedTuple):
    description: str
    param: str = "prompt"
    system_place: int | None = None
    """The place of a system message, which can be moved to where the template shows it."""


class OmissionGuard:
    def __init__(self, render: Callable[[Chat], str]) -> None:
        self._render = render

    def keep_whole(self, chat: Chat) -> Chat:
        """The chat, with its system messages where the template shows them. Any other omission is refused."""
        if not chat.involves_tools() and all(each["role"] in ("user", "assistant") for each in chat.messages):
            return chat
        leading = list(takewhile(lambda each: each["role"] in _SYSTEM_ROLES, chat.messages))
        if len(leading) > 1 and not self._shows_two_systems:
            joined = {**leading[0], "content": "\n\n".join(as_text(each["content"]) for each in leading)}
            chat = replace(chat, messages=[joined, *chat.messages[len(leading) :]])
        missing = self._find_missing(chat) or []
        if places := {part.system_place for part in missing if part.system_place is not None}:
            chat = self._give_to_user(chat, places)
            missing = self._find_missing(chat) or []
        if missing:
            raise InvalidRequest(
                f"This model's chat template would leave out {missing[0].description}. Change the chat, or give the "
                "pool a chat_template that shows it.",
                missing[0].param,
            )
        return chat

    @cached_property
    def _shows_system(self) -> bool:
        return self._find_missing(Chat([{"role": "system", "content": "a"}, _USER])) == []

    @cached_property
    def _shows_two_systems(self) -> bool:
        return self._find_missing(Chat([{"role": "system", "content": "a"}] * 2 + [_USER])) == []

    def _give_to_user(self, chat: Chat, places: set[int]) -> Chat:
        """A later system message becomes the user's. The first one goes in front of a user's message."""
        messages = [{**each, "role": "user"} if place in places else each for place, each in enumerate(chat.messages)]
        users = [place for place, each in enumerate(chat.messages) if each["role"] == "user"]
        if 0 in places and users:
            # Some of Mistral's templates put it in the last one, but only until a tool's result follows.
            place = users[-1] if self._shows_system else users[0]
            content = "\n\n".join(as_text(messages[each]["content"]) for each in (0, place))
            messages = [*messages[1:place], {**messages[place], "content": content}, *messages[place + 1 :]]
        return replace(chat, messages=messages)

    def _find_missing(self, chat: Chat) -> list[_Part] | None:
        """None if the template refuses the marked chat, which says nothing of what it shows."""
        parts: list[_Part] = []

        def mark(part: _Part) -> str:
            parts.append(part)
            return f"{_MARK}{len(parts) - 1:07}"

        tools = chat.tools and [_mark_tool(tool, mark) for tool in chat.tools]
        messages = [_mark_message(message, place, mark) for place, message in enumerate(chat.messages)]
        try:
            text = self._render(replace(chat, messages=messages, tools=tools, continue_last=False))
        except Exception:  # A template may raise any exception.
            return None
        shown = set(map(int, re.findall(rf"{_MARK}(\d{{7}})", text)))
        return [part for number, part in enumerate(parts) if number not in shown]


def _mark_tool(tool: Mapping[str, Any], mark: Callable[[_Part], str]) -> dict[str, Any]:
    name = tool["function"]["name"]
    return {**tool, "function": tool["function"] | {"name": name + mark(_Part(f"the tool {name}", "tools"))}}


def _mark_message(message: Message, place: int, mark: Callable[[_Part], str]) -> Message:
    role = message["role"]
    if "tool_calls" in message:
        return {**message, "tool_calls": [_mark_call(call, mark) for call in message["tool_calls"]]}
    if role == "assistant" or not message["content"]:
        return message
    text = as_text(message["content"])
    part = _Part(f"the {brief(role)} message {brief(text)}", system_place=place if role in _SYSTEM_ROLES else None)
    return {**message, "content": text + mark(part)}


def _mark_call(call: Mapping[str, Any], mark: Callable[[_Part], str]) -> dict[str, Any]:
    function = call["function"]
    arguments = {"a": mark(_Part(f"the call to {brief(function['name'])} in tool_calls"))}
    is_text = isinstance(function["arguments"], str)
    return {**call, "function": function | {"arguments": json.dumps(arguments) if is_text else arguments}}
