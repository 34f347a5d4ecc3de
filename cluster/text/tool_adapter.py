"""Bringing a chat's tools, calls and results into the forms that the model's template takes.

A chat that the template shows rightly as it stands is left as it is, and so gives the ids that transformers gives.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from hashlib import sha256
from itertools import count
from typing import Any

from shardstep.cluster.api.chat import Chat
from shardstep.cluster.api.errors import InvalidRequest, brief
from shardstep.cluster.api.sizes import is_too_deep
from shardstep.cluster.text.template import ChatTemplate, Message, as_text
from shardstep.cluster.text.tool_forms import CALL_TAGS, probe_tool_forms

_TOOLS_INTRODUCTION = "You can call these tools. Each line describes one, with a JSON schema of its arguments."
_EMPTY_FUNCTION = {"description": "", "parameters": {"type": "object", "properties": {}}}


class ToolAdapter:
    def __init__(self, template: ChatTemplate, added_names: Collection[str]) -> None:
        """`added_names` are those of the tokeniser's added tokens."""
        self._template, self.forms = template, probe_tool_forms(template)
        self._writes_calls = self.forms.arguments is None and CALL_TAGS[0] in template.source
        self._end_as_text = None if self.forms.result_end in added_names else self.forms.result_end

    def adapt(self, chat: Chat) -> Chat:
        numbers = count()
        turns = _turns(list(map(self._escape_result, chat.messages)))
        messages = [each for turn in turns for each in self._adapt_turn(turn[0], turn[1:], numbers)]
        tools = list(map(_completed, chat.tools)) if chat.tools and self.forms.needs_whole_tools else chat.tools
        if tools and not (self.forms.tools_variable or self.forms.arguments):
            if chat.tool_choice != "none":
                raise InvalidRequest(
                    "This model's chat template does not show tools. To use them, give the pool a chat_template that "
                    "does, and a response_template that describes the model's calls.",
                    "tools",
                )
            tools = None
        return replace(chat, messages=messages, tools=tools)

    def render(self, chat: Chat) -> str:
        """Writes what the template would leave out. In a masked chat, the tags that are added here stay whole."""
        if self._writes_calls:
            chat = replace(chat, messages=list(map(self._write_calls, chat.messages)))
        if chat.tools and (variable := self.forms.tools_variable) != "tools":
            arguments = {**(chat.template_args or {}), variable: chat.tools} if variable else chat.template_args
            messages = chat.messages if variable else _with_tools_described(chat.messages, chat.tools)
            chat = replace(chat, messages=messages, template_args=arguments)
        return self._template.render(chat)

    def _escape_result(self, message: Message) -> Message:
        """Where a result's closing tag is no token, only an escape tells the result's own text from the template's."""
        tag, content = self._end_as_text, message["content"]
        if tag is None or message["role"] != "tool":
            return message
        if tag not in (content if isinstance(content, str) else "".join(part["text"] for part in content)):
            return message
        return {**message, "content": as_text(content).replace(tag, tag.replace("/", "\\/"))}

    def _adapt_turn(self, message: Message, results: list[Message], numbers: Iterator[int]) -> list[Message]:
        """`results` are the tool messages that follow a message with calls."""
        if "tool_calls" not in message:
            return [message]
        forms = self.forms
        if message["content"] and forms.needs_text_apart:
            text = {"role": "assistant", "content": message["content"]}
            return [text, *self._adapt_turn({**message, "content": ""}, results, numbers)]
        calls = [self._adapt_call(call, next(numbers)) for call in message["tool_calls"]]
        places = _match_results(message["tool_calls"], results)
        answers = [
            (place, self._adapt_result(result, calls[place]) if place < len(calls) else result)
            for place, result in zip(places, results, strict=True)
        ]
        if message["content"] and "reasoning_content" in message and not forms.takes_text_with_reasoning:
            reasoning = f"{message['reasoning_content']}\n\n{as_text(message['content'])}"
            message = {**message, "content": "", "reasoning_content": reasoning}
        if forms.takes_several_calls or forms.arguments is None:
            answers = answers if forms.labels_results else sorted(answers, key=lambda answer: answer[0])
            return [{**message, "tool_calls": calls}, *(result for _, result in answers)]
        # Each call gets a message of its own, with its results after it.
        heads = [message, *[{"role": "assistant", "content": ""}] * (len(calls) - 1)]
        turns: list[list[Message]] = [[{**head, "tool_calls": [call]}] for head, call in zip(heads, calls, strict=True)]
        for place, result in answers:
            turns[min(place, len(calls) - 1)].append(result)
        return [each for turn in turns for each in turn]

    def _adapt_call(self, call: Mapping[str, Any], number: int) -> dict[str, Any]:
        """`number` counts the chat's calls. A new id depends on nothing later in the chat, so the prefix stays."""
        function, old_id, adapted = call["function"], call.get("id", ""), dict(call)
        if self.forms.arguments == "object":
            adapted["function"] = function | {"arguments": _parse_arguments(function)}
        if self.forms.ids == "named" and not re.fullmatch(rf"functions\.{re.escape(function['name'])}:\d+", old_id):
            adapted["id"] = f"functions.{function['name']}:{number}"
        if self.forms.ids == "nine characters" and not re.fullmatch("[a-zA-Z0-9]{9}", old_id):
            adapted["id"] = sha256(f"{number} {old_id}".encode()).hexdigest()[:9]
        return adapted

    def _adapt_result(self, result: Message, call: Mapping[str, Any]) -> Message:
        named = {"name": call["function"]["name"]} if self.forms.needs_result_name else {}
        return {**named, **result, **({} if self.forms.ids == "any" else {"tool_call_id": call["id"]})}

    def _write_calls(self, message: Message) -> Message:
        """The message as the model wrote it, with its reasoning and its calls in the text."""
        if "tool_calls" not in message:
            return message
        lines = [text] if (text := as_text(message["content"]).rstrip()) else []
        for function in (call["function"] for call in message["tool_calls"]):
            name = json.dumps(function["name"], ensure_ascii=False)
            lines += [CALL_TAGS[0], f'{{"name": {name}, "arguments": {function["arguments"]}}}', CALL_TAGS[1]]
        written = {key: value for key, value in message.items() if key != "tool_calls"}
        if "reasoning_content" in message and "<think>" in self._template.source:
            lines = ["<think>", written.pop("reasoning_content").strip("\n"), "</think>", "", *lines]
        return written | {"content": "\n".join(lines)}


def _turns(messages: Sequence[Message]) -> list[list[Message]]:
    """Each message with calls, together with the results that follow it. Every other message stands alone."""
    turns: list[list[Message]] = []
    for message in messages:
        if message["role"] == "tool" and turns and "tool_calls" in turns[-1][0]:
            turns[-1].append(message)
        else:
            turns.append([message])
    return turns


def _match_results(calls: Sequence[Mapping[str, Any]], results: Sequence[Message]) -> list[int]:
    """The place of the call that each result answers. Unless the ids tell that for them all, their order does."""
    place_of = {call["id"]: place for place, call in enumerate(calls) if "id" in call}
    if len(place_of) == len(calls) and all(result.get("tool_call_id") in place_of for result in results):
        return [place_of[result["tool_call_id"]] for result in results]
    return list(range(len(results)))


def _parse_arguments(function: Mapping[str, str]) -> Any:
    try:
        arguments = json.loads(function["arguments"])
        json.dumps(arguments, ensure_ascii=False).encode()  # An escape can spell a lone surrogate.
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict) or is_too_deep(arguments):
        raise InvalidRequest(
            f"The arguments of the call to {brief(function['name'])} must be a JSON object for this model's chat "
            f"template, not {brief(function['arguments'])}.",
            "prompt",
        )
    return arguments


def _completed(tool: Mapping[str, Any]) -> dict[str, Any]:
    missing = {key: value for key, value in _EMPTY_FUNCTION.items() if tool["function"].get(key) is None}
    return {**tool, "function": tool["function"] | missing}


def _with_tools_described(messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]) -> list[Message]:
    """For a template such as DeepSeek's, which shows calls and leaves the tools to the system message."""
    text = "\n".join([_TOOLS_INTRODUCTION, *(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)])
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [{**messages[0], "content": f"{as_text(messages[0]['content'])}\n\n{text}"}, *messages[1:]]
