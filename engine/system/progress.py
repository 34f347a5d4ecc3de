"""A count that rises for as long as this process gets work done, even inside one long step. Any thread may read it."""

from collections.abc import Callable

_num_ticks = 0
_other_counts: list[Callable[[], int]] = []


def tick() -> None:
    global _num_ticks
    _num_ticks += 1


def include(count: Callable[[], int]) -> None:
    """For work that is done outside Python."""
    _other_counts.append(count)


def read() -> int:
    return _num_ticks + sum(count() for count in _other_counts)
