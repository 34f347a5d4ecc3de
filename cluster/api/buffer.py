"""All that a request has produced so far. One thread writes it, and any number of readers cut chunks from it."""

import json
import threading
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from shardstep.cluster.api.results import Choice, Chunk, FinishReason, Result, Summary, ToolCall
from shardstep.engine.core.sampling import Sampling

Listener = Callable[[], object]
"""It is called on the writer's thread, so it must be quick and must not run a user's code."""


class _Cursor(NamedTuple):
    """How many items of a choice's lists a reader has seen."""

    texts: int = 0
    reasonings: int = 0
    call_pieces: int = 0
    tokens: int = 0


Cursors = dict[int, _Cursor]
"""There is one for each choice that a reader has not seen to its end."""


class Alternatives:
    """The likeliest tokens at each position, in eight bytes each. A dict a position would take ten times that."""

    def __init__(self) -> None:
        self._ids, self._logprobs = array("i"), array("f")  # The ranks compute logprobs in 32 bits.
        self._starts = array("q", [0])

    def append(self, pairs: Iterable[tuple[int, float]]) -> None:
        for token_id, logprob in pairs:
            self._ids.append(token_id)
            self._logprobs.append(logprob)
        self._starts.append(len(self._ids))

    def since(self, first: int) -> list[dict[int, float]]:
        """From token id to logprob, for each position from `first` on."""
        bounds = zip(self._starts[first:], self._starts[first + 1 :], strict=False)
        return [dict(zip(self._ids[start:end], self._logprobs[start:end], strict=True)) for start, end in bounds]


@dataclass(slots=True)
class ChoiceLog:
    """A writer only appends to these lists."""

    texts: list[str] = field(default_factory=list)
    reasonings: list[str] = field(default_factory=list)
    call_pieces: list[ToolCall] = field(default_factory=list)
    """A reader gets the pieces that have the same index as one."""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: Alternatives = field(default_factory=Alternatives)
    timestamps: list[float] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    stop_string: str | None = None
    """The one that ended the choice. Only the driver's own buffers have it."""


@dataclass(slots=True)
class _Writing:
    """It is entered for each token, where a `contextmanager` would cost five times as much."""

    logs: list[ChoiceLog]
    lock: threading.RLock
    listeners: list[Listener]

    def __enter__(self) -> list[ChoiceLog]:
        self.lock.acquire()
        return self.logs

    def __exit__(self, *_: object) -> None:
        try:
            for listener in self.listeners[:]:
                listener()
        finally:
            self.lock.release()


class ResultBuffer:
    """The writer never waits for a reader. A slow reader gets fewer and larger chunks."""

    def __init__(self, request_id: str, sampling: Sampling, num_choices: int, num_prompt_tokens: int = 0) -> None:
        self.request_id, self.num_prompt_tokens = request_id, num_prompt_tokens
        self.logs = [ChoiceLog() for _ in range(num_choices)]
        self.summary: Summary | None = None
        """Set when the request ends."""
        self._has_logprobs, self._has_timestamps = sampling.logprobs is not None, sampling.timestamps
        self._prompt_alternatives: Alternatives | None = None
        self._lock = threading.RLock()
        self._on_change: list[Listener] = []
        self._on_done: list[Listener] = []
        self._writing = _Writing(self.logs, self._lock, self._on_change)

    def writing(self) -> _Writing:
        """Readers see all that is written inside, or none of it. The last finish reason must come with `finish`."""
        return self._writing

    def finish(self, summary: Summary, reason: FinishReason, prompt_alternatives: Alternatives | None = None) -> None:
        """End the request, and give `reason` to any choice that has none yet.

        `prompt_alternatives` become the summary's `prompt_top_logprobs` when it is read.
        """
        with self.writing() as logs:
            for log in logs:
                log.finish_reason = log.finish_reason or reason
            self._prompt_alternatives, self.summary = prompt_alternatives, summary
            for listener in list(self._on_done):
                listener()

    def when_done(self, listener: Listener) -> None:
        """Calls it at once if the request has ended."""
        with self._lock:
            self._on_done.append(listener)
            if self.summary is not None:
                listener()

    @contextmanager
    def listening(self, listener: Listener, only_to_the_end: bool = False) -> Iterator[None]:
        listeners = self._on_done if only_to_the_end else self._on_change
        with self._lock:
            listeners.append(listener)
        try:
            yield
        finally:
            with self._lock:
                listeners.remove(listener)

    def new_cursors(self) -> Cursors:
        return dict.fromkeys(range(len(self.logs)), _Cursor())

    def read_chunks(self, cursors: Cursors) -> list[Chunk]:
        """What the cursors have not seen. They move on, and the chunk that ends the last one also has the summary."""
        chunks = []
        with self._lock:
            for index, cursor in list(cursors.items()):
                log = self.logs[index]
                cursors[index] = _Cursor(len(log.texts), len(log.reasonings), len(log.call_pieces), len(log.token_ids))
                if log.finish_reason:
                    del cursors[index]
                elif cursors[index] == cursor:
                    continue
                summary = {} if cursors else self._summary_fields()
                chunks.append(Chunk(request_id=self.request_id, **self._choice_fields(index, cursor), **summary))
        return chunks

    def read_result(self) -> Result:
        """Only once the request has ended."""
        choices = [Choice(**self._choice_fields(index, _Cursor())) for index in range(len(self.logs))]
        choices = list(map(_without_half_call, choices))
        return Result(request_id=self.request_id, choices=choices, **self._summary_fields())

    def _choice_fields(self, index: int, seen: _Cursor) -> dict[str, Any]:
        log = self.logs[index]
        return {
            "index": index,
            "text": "".join(log.texts[seen.texts :]),
            "reasoning": "".join(log.reasonings[seen.reasonings :]),
            "tool_calls": _join_calls(log.call_pieces[seen.call_pieces :]),
            "token_ids": log.token_ids[seen.tokens :],
            "logprobs": log.logprobs[seen.tokens :] if self._has_logprobs else None,
            "top_logprobs": log.top_logprobs.since(seen.tokens) if self._has_logprobs else None,
            "timestamps": log.timestamps[seen.tokens :] if self._has_timestamps else None,
            "finish_reason": log.finish_reason,
        }

    def _summary_fields(self) -> dict[str, Any]:
        if self._prompt_alternatives is None:
            return vars(self.summary)
        return vars(self.summary) | {"prompt_top_logprobs": [None, *self._prompt_alternatives.since(0)]}


def _without_half_call(choice: Choice) -> Choice:
    """A choice that was cut short may end inside a call, whose arguments are then no whole JSON."""
    if choice.tool_calls and choice.finish_reason != "tool_calls":
        try:
            json.loads(choice.tool_calls[-1].arguments)
        except (ValueError, RecursionError):
            return replace(choice, tool_calls=choice.tool_calls[:-1])
    return choice


def _join_calls(pieces: list[ToolCall]) -> list[ToolCall]:
    by_index: dict[int, list[ToolCall]] = {}
    for piece in pieces:
        by_index.setdefault(piece.index, []).append(piece)
    return [replace(own[0], arguments="".join(piece.arguments for piece in own)) for own in by_index.values()]
