"""Calling into an event loop from other threads."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from weakref import WeakValueDictionary

Call = Callable[[], object]


class _Mailbox:
    """A step wakes all its streams at once. Each wake-up of the loop costs a system call and a turn of the GIL."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._calls: deque[Call] = deque()
        self._is_announced = False

    def post(self, call: Call) -> None:
        if self._loop.is_closed():
            return
        self._calls.append(call)
        if not self._is_announced:
            self._is_announced = True
            with suppress(RuntimeError):  # The loop has just closed, so nobody is waiting.
                self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._is_announced = False
        while self._calls:
            self._calls.popleft()()


_mailboxes: WeakValueDictionary[asyncio.AbstractEventLoop, _Mailbox] = WeakValueDictionary()


def from_any_thread(call: Call) -> Call:
    """A function that any thread may call, to have the running loop make that call."""
    loop = asyncio.get_running_loop()
    return partial(_mailboxes.setdefault(loop, _Mailbox(loop)).post, call)
