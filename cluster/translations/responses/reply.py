"""From chunks to a response and its events."""

import json
from collections.abc import Mapping, Sequence
from itertools import count

from shardstep.cluster.api.results import Usage
from shardstep.cluster.openai.fields import Json
from shardstep.cluster.openai.reply_format import ReplyHead
from shardstep.cluster.translations.parts import Part, PartsReply
from shardstep.cluster.translations.responses.tools import CUSTOM_ARGUMENT, Tool

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT_NAMES = {"reasoning": "reasoning_text", "text": "output_text"}


class ResponsesReply(PartsReply):
    streams_context_errors = True  # As at OpenAI. Codex shortens its conversation only when a stream fails so.

    def __init__(self, tools: Mapping[str, Tool], repeated: Mapping[str, object], head: ReplyHead) -> None:
        """`tools` are by the names that the model sees. `repeated` are the request's fields that a response has too."""
        super().__init__()
        self._tools, self._repeated, self._head = tools, repeated, head
        self._output: list[Json] = []
        self._index = -1
        self._sequence_numbers = count()

    def _first_events(self) -> list[Json]:
        return [self._event("created", response=self._response("in_progress")), *self.keep_alive()]

    def keep_alive(self) -> list[Json]:
        return [self._event("in_progress", response=self._response("in_progress"))]

    def end(self, usages: Sequence[Usage]) -> list[Json]:
        response = self._summarise(usages[0])
        return [self._event(response["status"], response=response)]

    def fail(self, body: Json) -> list[Json]:
        """The openai package raises at the first event, and Codex reads the second."""
        error = body["error"]
        failed = self._response("failed") | {"error": {"code": error["code"], "message": error["message"]}}
        return [self._event("error", error=error) | error | {"type": "error"}, self._event("failed", response=failed)]

    def _begin_part(self, part: Part) -> list[Json]:
        self._index += 1
        events = [self._event("output_item.added", output_index=self._index, item=self._item(part, "in_progress"))]
        if part.kind != "call":
            events.append(self._part_event("content_part.added", part, part=_content(part)))
        return events

    def _grow_part(self, part: Part, piece: str) -> list[Json]:
        if part.kind != "call":
            return [self._part_event(f"{_EVENT_NAMES[part.kind]}.delta", part, delta=piece, **_logprobs(part))]
        if self._tool(part).is_custom:
            return []  # Its input is a string in the arguments, which is read when they are whole.
        return [self._part_event("function_call_arguments.delta", part, delta=piece)]

    def _end_part(self, part: Part, is_cut: bool) -> list[Json]:
        self._output.append(item := self._item(part, "incomplete" if is_cut else "completed"))
        if part.kind != "call":
            events = [
                self._part_event(f"{_EVENT_NAMES[part.kind]}.done", part, text=part.text, **_logprobs(part)),
                self._part_event("content_part.done", part, part=_content(part)),
            ]
        elif self._tool(part).is_custom:
            events = [
                self._part_event("custom_tool_call_input.delta", part, delta=item["input"]),
                self._part_event("custom_tool_call_input.done", part, input=item["input"]),
            ]
        else:
            events = [self._part_event("function_call_arguments.done", part, name=item["name"], arguments=part.text)]
        return [*events, self._event("output_item.done", output_index=self._index, item=item)]

    def _summarise(self, usage: Usage) -> Json:
        is_cut = self._is_cut or self._has_cut_call
        return self._response("incomplete" if is_cut else "completed") | {
            **self._token_ids(),
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }

    def _response(self, status: str) -> Json:
        return {
            "id": f"resp_{self._head.key}",
            "object": "response",
            "created_at": self._head.created,
            "model": self._head.model,
            "status": status,
            "output": list(self._output),
            **dict.fromkeys(("error", "incomplete_details", "usage", "previous_response_id")),
            **{"store": False, "background": False, "truncation": "disabled"},
            **self._repeated,
        }

    def _item(self, part: Part, status: str) -> Json:
        item, has_begun = {"id": self._item_id(part), "status": status}, status != "in_progress"
        if part.kind != "call":
            own = (
                {"type": "message", "role": "assistant"}
                if part.kind == "text"
                else {"type": "reasoning", "summary": []}
            )
            return {**item, **own, "content": [_content(part)] if has_begun else []}
        tool = self._tool(part)
        item |= {"call_id": part.call.id, "name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
        if tool.is_custom:
            text = json.loads(part.text, parse_int=str).get(CUSTOM_ARGUMENT, "") if has_begun else ""
            return item | {"type": "custom_tool_call", "input": text}
        return item | {"type": "function_call", "arguments": part.text}

    def _tool(self, part: Part) -> Tool:
        return self._tools.get(part.call.name) or Tool(part.call.name)

    def _item_id(self, part: Part) -> str:
        return f"{_ID_PREFIXES[part.kind]}_{self._head.key}_{self._index}"

    def _part_event(self, name: str, part: Part, /, **fields: object) -> Json:
        place = {"item_id": self._item_id(part), "output_index": self._index}
        return self._event(name, **place, **({} if part.kind == "call" else {"content_index": 0}), **fields)

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._sequence_numbers), **fields}


def _content(part: Part) -> Json:
    extras: Json = {"annotations": [], "logprobs": []} if part.kind == "text" else {}
    return {"type": _EVENT_NAMES[part.kind], "text": part.text, **extras}


def _logprobs(part: Part) -> Json:
    return {"logprobs": []} if part.kind == "text" else {}
