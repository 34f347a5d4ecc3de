"""Where the time of a start goes."""

import time
from collections import defaultdict


class Phases:
    """A phase begins where the one before it ended. The times of phases with one name add up."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._last = time.monotonic()

    def end(self, name: str) -> None:
        began, self._last = self._last, time.monotonic()
        self.seconds[name] += self._last - began

    def end_with(self, others: "Phases") -> None:
        """Ends a wait for another thread, and counts that thread's phases in its place."""
        self._last = time.monotonic()
        for name, seconds in list(others.seconds.items()):
            self.seconds[name] += seconds

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {seconds:.1f}" for name, seconds in self.seconds.items())
        return f"{sum(self.seconds.values()):.1f} s ({parts})"
