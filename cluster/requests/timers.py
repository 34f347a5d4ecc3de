"""A time for each request, earliest first."""

import heapq
import math
from collections.abc import Iterator

from shardstep.cluster.requests.open_request import Key


class Timers:
    def __init__(self) -> None:
        self._times: dict[Key, float] = {}
        self._heap: list[tuple[float, Key]] = []  # May hold times that were cleared or set anew.

    @property
    def next_due(self) -> float:
        return self._heap[0][0] if self._heap else math.inf

    def set(self, key: Key, time: float) -> None:
        self._times[key] = time
        heapq.heappush(self._heap, (time, key))

    def clear(self, key: Key) -> None:
        self._times.pop(key, None)
        if len(self._heap) > 2 * len(self._times):
            self._heap = sorted((time, key) for key, time in self._times.items())

    def pop_due(self, now: float) -> Iterator[Key]:
        while self.next_due <= now:
            time, key = heapq.heappop(self._heap)
            if self._times.get(key) == time:
                del self._times[key]
                yield key
