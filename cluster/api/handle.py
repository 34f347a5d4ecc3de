"""A request in flight, as its caller sees it."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Callable, Generator, Iterator, Sequence
from typing import Any

from shardstep.cluster.api.buffer import ResultBuffer
from shardstep.cluster.api.following import follow
from shardstep.cluster.api.results import Chunk, Result
from shardstep.cluster.api.waking import from_any_thread

logger = logging.getLogger(__name__)


class Handle:
    """Wait for the result, iterate over the chunks, or await either. Any thread or event loop may do so."""

    def __init__(self, buffer: ResultBuffer, cancel: Callable[[], object]) -> None:
        self.request_id = buffer.request_id
        self.buffer = buffer
        """For Shardstep's own servers and batch jobs. It is no part of the public API."""
        self._cancel = cancel
        self._callbacks: list[Callable[[Handle], object]] = []
        self._callbacks_lock = threading.RLock()

    def done(self) -> bool:
        return self.buffer.summary is not None

    def cancel(self) -> None:
        """End the request with what it has so far. After its end, this does nothing."""
        if not self.done():
            self._cancel()

    def result(self, timeout: float | None = None) -> Result:
        """Raises TimeoutError after `timeout` seconds; the request goes on."""
        finished = threading.Event()
        with self.buffer.listening(finished.set, only_to_the_end=True):
            if not self.done() and not finished.wait(waitable(timeout)):
                raise TimeoutError(f"The request {self.request_id} did not end within {timeout} s.")
        return self.buffer.read_result()

    def add_done_callback(self, callback: Callable[["Handle"], object]) -> None:
        """Call `callback(handle)` when the request ends, on a thread of its own; or now, if it has ended."""
        with self._callbacks_lock:
            if not self.done():
                self._callbacks.append(callback)
                if len(self._callbacks) == 1:
                    self.buffer.when_done(self._start_callbacks)
                return
        self._call_back([callback])

    def __iter__(self) -> Iterator[Chunk]:
        changed, cursors = threading.Event(), self.buffer.new_cursors()
        with self.buffer.listening(changed.set):
            while cursors:
                changed.clear()
                yield from self.buffer.read_chunks(cursors)
                if cursors:
                    changed.wait()

    def __aiter__(self) -> AsyncIterator[Chunk]:
        return follow(self.buffer)

    def __await__(self) -> Generator[Any, None, Result]:
        finished = asyncio.Event()
        with self.buffer.listening(from_any_thread(finished.set), only_to_the_end=True):
            if not self.done():
                yield from finished.wait().__await__()
        return self.buffer.read_result()

    def _start_callbacks(self) -> None:
        def run() -> None:
            with self._callbacks_lock:  # A callback that was being added as the request ended is in the list by now.
                callbacks = list(self._callbacks)
            self._call_back(callbacks)

        try:
            threading.Thread(target=run, daemon=False).start()
        except RuntimeError as error:
            logger.error("The callbacks of the request %r cannot run: %s.", self.request_id, error)

    def _call_back(self, callbacks: Sequence[Callable[["Handle"], object]]) -> None:
        for callback in callbacks:
            try:
                callback(self)
            except Exception:
                logger.exception("A callback of the request %r failed.", self.request_id)


def waitable(timeout: float | None) -> float | None:
    """A timeout that a lock accepts. Locks refuse an infinite one."""
    return None if timeout is None else min(timeout, threading.TIMEOUT_MAX / 2)
