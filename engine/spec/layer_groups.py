"""Which layers share a page table."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

_MAX_PADDING = 1 / 8


class LayerSlot(NamedTuple):
    layer_group: int
    slot: int


@dataclass(frozen=True)
class LayerGroups:
    """The layers that have pages, divided into layer groups of up to `size` layers with the same attention window.

    Each layer group has its own page table. Any layer group can take any page, which has one slot for each of its
    layers.
    """

    size: int
    windows: tuple[int | None, ...]
    layer_slots: tuple[LayerSlot, ...]
    """For each layer, its layer group and its slot in that layer group's pages."""

    def largest_by_slot(self, sizes: Sequence[int]) -> list[int]:
        """Given a size for each layer, the size of each slot: that of the largest layer that uses it."""
        largest = [1] * self.size
        for size, (_, slot) in zip(sizes, self.layer_slots, strict=True):
            largest[slot] = max(largest[slot], size)
        return largest


def group_layers(windows: tuple[int | None, ...]) -> LayerGroups:
    """Choose the largest layer groups, and so the fewest page tables, that leave few slots of a page unused."""
    if not windows:  # The scheduler needs a table. With this window, a sequence holds only the pages of one step.
        return LayerGroups(1, (1,), ())
    counts = Counter(windows).values()
    size = max(n for n in range(1, max(counts) + 1) if sum(-c % n for c in counts) <= _MAX_PADDING * len(windows))
    layer_groups: dict[tuple[int | None, int], int] = {}
    layer_slots = []
    for layer, window in enumerate(windows):
        nth_of_kind, slot = divmod(windows[:layer].count(window), size)
        layer_slots.append(LayerSlot(layer_groups.setdefault((window, nth_of_kind), len(layer_groups)), slot))
    return LayerGroups(size, tuple(window for window, _ in layer_groups), tuple(layer_slots))
