"""Where the time of a start goes."""

import logging
import time
from collections import defaultdict

logger = logging.getLogger("shardstep.startup")

_DONE = {
    "config": "read the model's config and tokeniser",
    "ray": "connected to Ray",
    "kernels": "prepared the kernels",
    "fetch": "fetched or found the weights",
    "placement": "reserved room for the ranks",
    "actors": "started the ranks",
    "load": "loaded the weights and sized the cache",
    "warm-up": "ran a first request",
}


class Phases:
    """A phase begins where the one before it ended. The times of phases with one name add up."""

    def __init__(self, log_prefix: str = "") -> None:
        self._log_prefix = log_prefix
        self.seconds: dict[str, float] = defaultdict(float)
        self._last = time.monotonic()

    def end(self, name: str, done: str = "") -> None:
        """`done` tells the log what this part of the phase did, if it is not the usual."""
        began, self._last = self._last, time.monotonic()
        self.seconds[name] += self._last - began
        done = done or _DONE.get(name, "done")
        logger.info("%sPhase %s, %.1f s: %s.", self._log_prefix, name, self._last - began, done)

    def end_with(self, others: "Phases") -> None:
        """Ends a wait for another thread, and counts that thread's phases in its place."""
        self._last = time.monotonic()
        for name, seconds in list(others.seconds.items()):
            self.seconds[name] += seconds

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {seconds:.1f}" for name, seconds in self.seconds.items())
        return f"{sum(self.seconds.values()):.1f} s ({parts})"
