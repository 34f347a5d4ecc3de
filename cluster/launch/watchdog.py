"""Noticing that a group hangs, which Ray never reports."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

_PROBES_PER_TIMEOUT = 16
_MAX_PROBE_SECONDS = 3.0
_MAX_POLL_SECONDS = 0.25


class Timeouts(NamedTuple):
    stall: float
    """How many seconds may pass without progress on any rank."""
    silence: float
    """How many seconds a rank may take to answer a probe."""


class Watchdog:
    """Asks each rank for its count of progress, but only while nothing else shows that the group is working."""

    def __init__(self, probe: Callable[[int], "Future[int]"], size: int, timeouts: Timeouts) -> None:
        self._probe = probe
        self._stall_limit, self._silence_limit = timeouts
        self._interval = min(min(timeouts) / _PROBES_PER_TIMEOUT, _MAX_PROBE_SECONDS)
        self.poll_seconds = min(self._interval / 2, _MAX_POLL_SECONDS)
        self._counts = [0] * size
        self._asked: dict[int, tuple[Future[int], float]] = {}
        self._last_poll = time.monotonic()
        self._now = self._last_progress = self._last_asked = 0.0

    def note_progress(self) -> None:
        self._last_progress = self._now

    def silent(self, seconds: float) -> list[int]:
        """The ranks that have owed an answer for longer than that, as of the last poll."""
        return [rank for rank, (_, asked) in self._asked.items() if self._now - asked > seconds]

    def poll(self) -> str | None:
        """Call it every `poll_seconds`. Says what is wrong, if anything is."""
        # A long gap between polls counts as a short one: the driver may have been suspended, and the ranks with it.
        last, self._last_poll = self._last_poll, time.monotonic()
        self._now += min(self._last_poll - last, 2 * self.poll_seconds)
        for rank, (answer, _) in list(self._asked.items()):
            if answer.done():
                del self._asked[rank]
                if not answer.exception() and answer.result() != self._counts[rank]:
                    self._counts[rank] = answer.result()
                    self.note_progress()
        # Progress is seen up to an interval and a few polls late, and the limit is to hold all the same.
        is_stalled = self._now - self._last_progress > self._stall_limit - self._interval - 3 * self.poll_seconds
        if silent := self.silent(self._interval if is_stalled else self._silence_limit):
            return f"Rank {' and '.join(map(str, silent))} stopped answering"
        if is_stalled:
            return f"No rank made progress for {self._stall_limit:.3g} s"
        if self._now - max(self._last_progress - self.poll_seconds, self._last_asked) >= self._interval:
            self._last_asked = self._now
            for rank in range(len(self._counts)):
                if rank not in self._asked:
                    self._asked[rank] = self._probe(rank), self._now
        return None
