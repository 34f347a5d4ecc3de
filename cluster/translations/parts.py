"""A reply as a row of parts, each of which begins, grows and ends: Responses' items, and Messages' blocks."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from shardstep.cluster.api.buffer import ResultBuffer
from shardstep.cluster.api.results import Choice, Result, ToolCall, Usage
from shardstep.cluster.openai.fields import Json
from shardstep.cluster.openai.logprobs import SharedPrompt
from shardstep.cluster.openai.reply_format import Echo

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Part:
    kind: Kind
    call: ToolCall
    """The first piece of the call, if this is one. It has the id and the name."""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


_NO_CALL = ToolCall(index=-1)


class PartsReply(ABC):
    """Turns the chunks of one choice into events. A whole reply is made by the same steps, so the two cannot differ.

    A call that is cut short never ends: clients run a call when they are told of its end.
    """

    stream_end = b""

    def __init__(self) -> None:
        self._part: Part | None = None
        self._has_had_part = False
        self._is_cut = False
        """Whether the reply has reached its limit of tokens."""
        self._has_cut_call = False
        self._buffers: Sequence[ResultBuffer] = ()
        self._prompt_ids: Sequence[int] = ()

    def begin(self, buffers: Sequence[ResultBuffer], echoes: Sequence[Echo]) -> list[Json]:
        self._buffers, self._prompt_ids = buffers, echoes[0][1] if echoes else ()
        return self._first_events()

    def events(self, index: int, chunk: Choice, prompt: SharedPrompt | None = None) -> list[Json]:
        events, calls = [], chunk.tool_calls
        self._is_cut = chunk.finish_reason == "length"
        if self._part and calls and calls[0].index == self._part.call.index:
            events, calls = self._add("call", self._part.call, calls[0].arguments), calls[1:]
        if chunk.reasoning:
            events += self._add("reasoning", _NO_CALL, chunk.reasoning)
        if chunk.text or (chunk.finish_reason == "stop" and not self._has_had_part and not calls):
            events += self._add("text", _NO_CALL, chunk.text)
        for call in calls:
            events += self._add("call", call, call.arguments)
        return events + (self._close(is_last=True) if chunk.finish_reason else [])

    def whole(self, results: Iterable[Result], echoes: Sequence[Echo]) -> Json:
        (result,) = results
        self.events(0, result.choices[0])
        return self._summarise(result.usage)

    @abstractmethod
    def _first_events(self) -> list[Json]: ...

    @abstractmethod
    def _begin_part(self, part: Part) -> list[Json]: ...

    @abstractmethod
    def _grow_part(self, part: Part, piece: str) -> list[Json]: ...

    @abstractmethod
    def _end_part(self, part: Part, is_cut: bool) -> list[Json]: ...

    @abstractmethod
    def _summarise(self, usage: Usage) -> Json:
        """The whole reply, once its last chunk has come."""

    def _token_ids(self) -> Json:
        """For the end of a reply. In these APIs, only `return_token_ids` has the prompt's ids looked up."""
        if not (self._prompt_ids and (summary := self._buffers[0].summary)):
            return {}
        token_ids, version = self._buffers[0].logs[0].token_ids, summary.weights_version
        return {"prompt_token_ids": self._prompt_ids, "token_ids": token_ids, "weights_version": version}

    def _add(self, kind: Kind, call: ToolCall, piece: str) -> list[Json]:
        events = []
        if not self._part or (self._part.kind, self._part.call.index) != (kind, call.index):
            events = self._close(is_last=False)
            self._part, self._has_had_part = Part(kind, call), True
            events += self._begin_part(self._part)
        self._part.pieces.append(piece)
        return events + (self._grow_part(self._part, piece) if piece else [])

    def _close(self, is_last: bool) -> list[Json]:
        part, self._part = self._part, None
        if part and part.kind == "call" and not _is_whole_call(part.text):
            self._has_cut_call = True
            return []
        return self._end_part(part, is_last and self._is_cut and part.kind != "call") if part else []


def _is_whole_call(arguments: str) -> bool:
    try:
        return isinstance(json.loads(arguments, parse_int=str), dict)  # Python refuses very long integers.
    except (ValueError, RecursionError):
        return False
