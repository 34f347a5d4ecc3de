"""Which layers share a page table."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

_MAX_PADDING = 1 / 8


class Place(NamedTuple):
    group: int
    slot: int


@dataclass(frozen=True)
class LayerGroups:
    """Groups of `size` layers with one window each. A page has a slot for each layer of whichever group takes it."""

    size: int
    windows: tuple[int | None, ...]
    places: tuple[Place, ...]
    """For each layer."""


def group_layers(windows: tuple[int | None, ...]) -> LayerGroups:
    """The fewest groups, and so the fewest page tables, that leave few slots unused."""
    counts = Counter(windows).values()
    size = max(n for n in range(1, max(counts) + 1) if sum(-c % n for c in counts) <= _MAX_PADDING * len(windows))
    groups: dict[tuple[int | None, int], int] = {}
    places = []
    for layer, window in enumerate(windows):
        nth_group, slot = divmod(windows[:layer].count(window), size)
        places.append(Place(groups.setdefault((window, nth_group), len(groups)), slot))
    return LayerGroups(size, tuple(window for window, _ in groups), tuple(places))
