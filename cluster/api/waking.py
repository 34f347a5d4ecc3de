"""Calling into an event loop from other threads."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from weakref import WeakKeyDictionary

Call = Callable[[], object]


class _Mailbox:
    """A step wakes all its streams at once. Each wake-up of the loop costs a system call and a turn of the GIL."""

    def __init__(self) -> None:
        self._calls: deque[Call] = deque()
        self._is_announced = False

    def post(self, loop: asyncio.AbstractEventLoop, call: Call) -> None:
        if loop.is_closed():
            return
        self._calls.append(call)
        if not self._is_announced:
            self._is_announced = True
            with suppress(RuntimeError):  # The loop has just closed, so nobody is waiting.
                loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._is_announced = False
        while self._calls:
            self._calls.popleft()()


_mailboxes: WeakKeyDictionary[asyncio.AbstractEventLoop, _Mailbox] = WeakKeyDictionary()


def from_any_thread(call: Call) -> Call:
    """A function that any thread may call, to have the running loop make that call."""
    loop = asyncio.get_running_loop()
    mailbox = _mailboxes.setdefault(loop, _Mailbox())
    return lambda: mailbox.post(loop, call)
