"""Calling into an event loop from other threads."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from weakref import WeakValueDictionary

Callback = Callable[[], object]


class _CallbackQueue:
    """Wakes the loop once for all the streams of a step. Each wake-up costs a system call and a switch of the GIL."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._calls: deque[Callback] = deque()
        self._is_scheduled = False

    def post(self, call: Callback) -> None:
        if self._loop.is_closed():
            return
        self._calls.append(call)
        if not self._is_scheduled:
            self._is_scheduled = True
            with suppress(RuntimeError):  # The loop has just closed, so nobody is waiting.
                self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._is_scheduled = False
        while self._calls:
            self._calls.popleft()()


_queues: WeakValueDictionary[asyncio.AbstractEventLoop, _CallbackQueue] = WeakValueDictionary()


def from_any_thread(call: Callback) -> Callback:
    """A function that any thread may call, to have the running loop make that call."""
    loop = asyncio.get_running_loop()
    return partial(_queues.setdefault(loop, _CallbackQueue(loop)).post, call)
