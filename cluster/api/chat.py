"""A chat: messages for the model's chat template, with the tools that the model may call."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

REASONING_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
REASONING_ALIASES = ("reasoning", "thinking")
"""Other names for a message's `reasoning_content`, which some clients send and some templates read."""


@dataclass(frozen=True)
class Chat:
    """A prompt of messages. Messages, tools and `tool_choice` have OpenAI's shapes. They are checked when submitted."""

    messages: Sequence[Mapping[str, Any]]
    """Each has a `role`, a `content` that is text or a list of `{"type": "text", "text": ...}`, and maybe a `name`.

    The assistant's may have `reasoning_content` and `tool_calls`, and a tool's may have a `tool_call_id`.
    """
    tools: Sequence[Mapping[str, Any]] | None = None
    """Each is `{"type": "function", "function": ...}`: a `name`, and maybe `description`, `parameters`, `strict`."""
    tool_choice: str | Mapping[str, Any] = "auto"
    """`auto`, `none`, `required`, a tool's name, or OpenAI's object for one function or for `allowed_tools`."""
    parallel_tool_calls: bool = True
    """Whether one reply may make several calls."""
    template_args: Mapping[str, Any] | None = None
    """Variables for the chat template, such as `enable_thinking`."""
    continue_last: bool = False
    """Whether the output goes on with the last message, in place of starting a new turn."""
    add_generation_prompt: bool = field(default=True, kw_only=True)
    """Whether the prompt ends with the start of the assistant's turn. It has no effect with `continue_last`."""

    def callable_functions(self) -> list[Mapping[str, Any]]:
        """The `function` of each tool that `tool_choice` lets the model call. The chat must have been checked."""
        functions = [tool["function"] for tool in self.tools or ()]
        if isinstance(self.tool_choice, str):
            return [] if self.tool_choice == "none" else functions
        chosen = self.tool_choice.get("allowed_tools", {"tools": [self.tool_choice]})["tools"]
        names = {tool["function"]["name"] for tool in chosen}
        return [function for function in functions if function["name"] in names]

    def must_call(self) -> bool:
        """Whether `tool_choice` rules out a reply without a call. The chat must have been checked."""
        if isinstance(self.tool_choice, str):
            return self.tool_choice == "required"
        return "allowed_tools" not in self.tool_choice or self.tool_choice["allowed_tools"]["mode"] == "required"

    def involves_tools(self) -> bool:
        return bool(self.tools) or any("tool_calls" in each or each["role"] == "tool" for each in self.messages)

    def texts(self) -> Iterator[str]:
        """Every text of the messages, and the tools and the template's arguments as JSON."""
        for message in self.messages:
            for key, value in message.items():
                if key == "tool_calls":
                    yield from (text for call in value for text in (call.get("id", ""), *call["function"].values()))
                else:
                    yield from [value] if isinstance(value, str) else (part["text"] for part in value)
        yield from (json.dumps(data, ensure_ascii=False) for data in (self.tools, self.template_args) if data)


def prefix_key(prompt: object) -> str:
    """Text that begins alike for prompts whose tokens do. Templates put the tools before the messages."""
    try:
        if isinstance(prompt, Chat):
            return f"{prompt.template_args or ''}{prompt.tools or ''}{prompt.messages}"
        return str(prompt)
    except (ValueError, RecursionError):
        return ""  # The checks refuse this prompt.
