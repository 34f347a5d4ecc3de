"""A time for each request id, earliest first."""

import heapq
import math
from collections.abc import Iterator


class Timers:
    def __init__(self) -> None:
        self._times: dict[str, float] = {}
        self._heap: list[tuple[float, str]] = []  # May hold times that were cleared or set anew.

    @property
    def next_due(self) -> float:
        return self._heap[0][0] if self._heap else math.inf

    def set(self, key: str, time: float) -> None:
        self._times[key] = time
        heapq.heappush(self._heap, (time, key))

    def clear(self, key: str) -> None:
        self._times.pop(key, None)
        if len(self._heap) > 2 * len(self._times):
            self._heap = sorted((time, key) for key, time in self._times.items())

    def pop_due(self, now: float) -> Iterator[str]:
        while self.next_due <= now:
            time, key = heapq.heappop(self._heap)
            if self._times.get(key) == time:
                del self._times[key]
                yield key
