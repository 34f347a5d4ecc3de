"""A counter that rises while this process gets work done, even inside one long step.

The driver reads it, through another thread, to tell a slow rank from a hung one.
"""

from collections.abc import Callable

_num_ticks = 0
_other_counts: list[Callable[[], int]] = []


def tick() -> None:
    global _num_ticks
    _num_ticks += 1


def include(count: Callable[[], int]) -> None:
    """Add a counter of work that is done outside Python."""
    _other_counts.append(count)


def read() -> int:
    return _num_ticks + sum(count() for count in _other_counts)
