"""A request in flight, as its caller sees it."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from shardstep.cluster.api.alternatives import Alternatives
from shardstep.cluster.api.results import Choice, Chunk, FinishReason, Result, Summary
from shardstep.cluster.api.sampling import Sampling
from shardstep.cluster.api.waking import from_any_thread

logger = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass(slots=True)
class ChoiceLog:
    """All of a choice so far. Chunks are cut from it as they are read, so a slow reader gets fewer and larger ones."""

    texts: list[str] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: Alternatives = field(default_factory=Alternatives)
    timestamps: list[float] = field(default_factory=list)
    finish_reason: FinishReason | None = None


class Handle:
    """Wait for the result, iterate over the chunks, or await either. Any thread or event loop may do so."""

    def __init__(self, request_id: str, sampling: Sampling, num_choices: int, cancel: Callable[[], object]) -> None:
        self.request_id = request_id
        self._has_logprobs, self._has_timestamps = sampling.logprobs is not None, sampling.timestamps
        self._num_choices = num_choices
        self._cancel = cancel
        self._logs = [ChoiceLog() for _ in range(num_choices)]
        self._summary: Summary | None = None
        self._prompt_alternatives: Alternatives | None = None
        self._lock = threading.RLock()
        self._on_change: list[Callable[[], object]] = []
        self._on_done: list[Callable[[], object]] = []
        self._callbacks: list[Callable[[Handle], object]] = []

    def done(self) -> bool:
        return self._summary is not None

    def cancel(self) -> None:
        """End the request with what it has so far. After its end, this does nothing."""
        if not self.done():
            self._cancel()

    def result(self, timeout: float | None = None) -> Result:
        """Raises TimeoutError after `timeout` seconds; the request goes on."""
        finished = threading.Event()
        with self._listening(self._on_done, finished.set):
            if not self.done() and not finished.wait(waitable(timeout)):
                raise TimeoutError(f"The request {self.request_id} did not end within {timeout} s.")
        choices = [Choice(**self._fields(index, 0, 0)) for index in range(self._num_choices)]
        return Result(request_id=self.request_id, choices=choices, **self._summary_fields())

    def add_done_callback(self, callback: Callable[["Handle"], object]) -> None:
        """Call `callback(handle)` when the request ends, on a thread of its own; or now, if it has ended."""
        with self._lock:
            if not self.done():
                self._callbacks.append(callback)
                return
        self._call_back([callback])

    def __iter__(self) -> Iterator[Chunk]:
        changed, cursors = threading.Event(), dict.fromkeys(range(self._num_choices), (0, 0))
        with self._listening(self._on_change, changed.set):
            while cursors:
                changed.clear()
                yield from self._read(cursors)
                if cursors:
                    changed.wait()

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        changed, cursors = asyncio.Event(), dict.fromkeys(range(self._num_choices), (0, 0))
        with self._listening(self._on_change, from_any_thread(changed.set)):
            while cursors:
                changed.clear()
                for chunk in self._read(cursors):
                    yield chunk
                if cursors:
                    await changed.wait()

    def __await__(self) -> Generator[Any, None, Result]:
        finished = asyncio.Event()
        with self._listening(self._on_done, from_any_thread(finished.set)):
            if not self.done():
                yield from finished.wait().__await__()
        return self.result()

    def _when_done(self, listener: Callable[[], object]) -> None:
        """For our own code, which is quick and so needs no thread."""
        with self._lock:
            self._on_done.append(listener)
            if self.done():
                listener()

    @contextmanager
    def _listening(self, listeners: list[T], listener: T) -> Iterator[None]:
        with self._lock:
            listeners.append(listener)
        try:
            yield
        finally:
            with self._lock:
                listeners.remove(listener)

    def _read(self, cursors: dict[int, tuple[int, int]]) -> list[Chunk]:
        """What each unfinished cursor has not seen. The one that finishes last also gets the summary."""
        chunks = []
        with self._lock:
            for index, cursor in list(cursors.items()):
                log = self._logs[index]
                cursors[index] = (len(log.texts), len(log.token_ids))
                if log.finish_reason:
                    del cursors[index]
                elif cursors[index] == cursor:
                    continue
                summary = {} if cursors else self._summary_fields()
                chunks.append(Chunk(request_id=self.request_id, **self._fields(index, *cursor), **summary))
        return chunks

    def _fields(self, index: int, first_text: int, first_token: int) -> dict[str, Any]:
        log, has_logprobs = self._logs[index], self._has_logprobs
        return {
            "index": index,
            "text": "".join(log.texts[first_text:]),
            "token_ids": log.token_ids[first_token:],
            "logprobs": log.logprobs[first_token:] if has_logprobs else None,
            "top_logprobs": log.top_logprobs.since(first_token) if has_logprobs else None,
            "timestamps": log.timestamps[first_token:] if self._has_timestamps else None,
            "finish_reason": log.finish_reason,
        }

    def _summary_fields(self) -> dict[str, Any]:
        if self._prompt_alternatives is None:
            return vars(self._summary)
        return vars(self._summary) | {"prompt_top_logprobs": [None, *self._prompt_alternatives.since(0)]}

    def _call_back(self, callbacks: Sequence[Callable[["Handle"], object]]) -> None:
        for callback in callbacks:
            try:
                callback(self)
            except Exception:
                logger.exception("A callback of the request %r failed.", self.request_id)


class Feed:
    """The writing end of a handle. It never waits for a reader or runs a user's code."""

    def __init__(self, handle: Handle) -> None:
        self.handle = handle
        self.logs = handle._logs

    @contextmanager
    def writing(self) -> Iterator[list[ChoiceLog]]:
        """Readers see all that is written inside, or none. The last finish reason must come with `finish`."""
        with self.handle._lock:
            yield self.logs
            for listener in list(self.handle._on_change):
                listener()

    def finish(self, summary: Summary, reason: FinishReason, prompt_alternatives: Alternatives | None = None) -> None:
        """End the request, and with `reason` any choice that has none yet.

        `prompt_alternatives` become the summary's `prompt_top_logprobs`, once they are read.
        """
        handle = self.handle
        with self.writing() as logs:
            for log in logs:
                log.finish_reason = log.finish_reason or reason
            handle._prompt_alternatives, handle._summary = prompt_alternatives, summary
            if handle._callbacks:
                try:
                    threading.Thread(target=handle._call_back, args=(handle._callbacks,), daemon=False).start()
                except RuntimeError as error:
                    logger.error("The callbacks of the request %r cannot run: %s.", handle.request_id, error)
            for listener in list(handle._on_done):
                listener()


def waitable(timeout: float | None) -> float | None:
    """Locks refuse an infinite timeout."""
    return None if timeout is None else min(timeout, threading.TIMEOUT_MAX / 2)
