"""The forms in which a chat template takes tools, calls and results, found by trying it on short chats."""

import json
import re
from dataclasses import dataclass
from typing import Any, Literal

from shardstep.cluster.api.chat import Chat
from shardstep.cluster.text.template import ChatTemplate

CALL_TAGS = ("<tool_call>", "</tool_call>")
"""What stands around a call in Hermes' format, which some templates ask for and do not write themselves."""

_NAME, _DESCRIPTION, _RESULT, _ID = "nameprobe", "descriptionprobe", "resultprobe", "idprobe00"
_ARGUMENTS, _OTHER_ARGUMENTS = {"keyprobe": "firstprobe"}, {"keyprobe": "secondprobe"}
_PARAMETERS = {"type": "object", "properties": {"keyprobe": {"type": "string", "description": "a"}}, "required": []}
_TOOL = {"type": "function", "function": {"name": _NAME, "description": _DESCRIPTION, "parameters": _PARAMETERS}}
_TEXT = "textprobe"
_USER, _ASSISTANT = {"role": "user", "content": "a"}, {"role": "assistant", "content": "a"}


@dataclass(frozen=True)
class ToolForms:
    tools_variable: str | None
    """The variable from which the template shows tools, if there is one."""
    needs_whole_tools: bool
    """Whether it fails on a tool without a description or parameters."""
    arguments: Literal["text", "object"] | None
    """How it takes a call's arguments. None if it does not show calls."""
    ids: Literal["any", "nine characters", "named"]
    """A named id is `functions.NAME:NUMBER`. Kimi's template shows it in place of the name."""
    takes_several_calls: bool
    needs_text_apart: bool
    """Whether it leaves out the text beside a call, and takes that text as a message of its own."""
    takes_text_with_reasoning: bool
    """Whether a message with calls may have both."""
    needs_result_name: bool
    labels_results: bool
    """Whether it shows which call a result answers. If not, only their order tells the model."""
    result_end: str | None
    """The closing tag that it writes after a result, such as `</tool_response>`."""
    sample: str
    """What it writes around a tool, a call and a result."""


def probe_tool_forms(template: ChatTemplate) -> ToolForms:
    def render(calls: list[dict[str, Any]], results: list[dict[str, Any]] | None = None, **fields: str) -> str:
        results = results or [{"tool_call_id": call["id"], "name": _NAME} for call in calls]
        messages: list[dict[str, Any]] = [_USER, {"role": "assistant", "content": "", "tool_calls": calls, **fields}]
        messages += [{"role": "tool", "content": _RESULT, **result} for result in results]
        return template.try_render(Chat(messages, [_TOOL]))

    offered = {
        "tools": template.try_render(Chat([_USER], [_TOOL])),
        "xml_tools": template.try_render(Chat([_USER], template_args={"xml_tools": [_TOOL]})),
    }
    as_text, as_object = render([_call(json.dumps(_ARGUMENTS))]), render([_call(_ARGUMENTS)])
    # Text is better where it gives the same prompt, because it keeps the very characters that the model wrote.
    is_object_wrong = "firstprobe" not in as_object or repr(_ARGUMENTS) in as_object
    takes_text = "firstprobe" in as_text and (as_text == as_object or is_object_wrong)
    shown = as_text if takes_text else as_object
    first, second = (json.dumps(each) if takes_text else each for each in (_ARGUMENTS, _OTHER_ARGUMENTS))
    call, other = _call(first), _call(second, "idprobe01", "otherprobe")
    both = render([call, other])
    is_named_by_id = "idprobe01" in both and "otherprobe" not in both
    answers = [{"tool_call_id": each["id"]} for each in (call, other)]
    result = {"role": "tool", "content": _RESULT, "tool_call_id": _ID, "name": _NAME}
    turn: list[dict[str, Any]] = [
        {**_ASSISTANT, "content": _TEXT},
        {**_ASSISTANT, "content": "", "tool_calls": [call]},
        result,
    ]
    apart = template.try_render(Chat([_USER, *turn, _ASSISTANT, _USER], [_TOOL]))
    return ToolForms(
        tools_variable=next((name for name, text in offered.items() if _NAME in text), None),
        needs_whole_tools=not template.try_render(Chat([_USER], [{"type": "function", "function": {"name": _NAME}}])),
        arguments="text" if takes_text else "object" if "firstprobe" in as_object else None,
        ids="named" if is_named_by_id else "nine characters" if shown and not render([_call(first, "a")]) else "any",
        takes_several_calls="firstprobe" in both and "secondprobe" in both,
        needs_text_apart=_TEXT in apart and _TEXT not in render([call], content=_TEXT),
        takes_text_with_reasoning=bool(render([call], content="a", reasoning_content="a")),
        needs_result_name=_RESULT in shown and _RESULT not in render([call], [{"tool_call_id": _ID}]),
        labels_results=render([call, other], answers) != render([call, other], answers[::-1]),
        result_end=end[1] if (end := re.search(rf"{_RESULT}\W*?(</\w+>)", shown)) else None,
        sample="\n".join([*offered.values(), shown, both]),
    )


def _call(arguments: object, call_id: str = _ID, name: str = _NAME) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
