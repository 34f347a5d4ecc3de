"""The memory of one rank's shard of the paged cache, and of its swap space."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor

from shardstep.engine.core.limits import CacheShape
from shardstep.engine.host import reserve
from shardstep.engine.kernels.interface import AttentionLayer, Batch, CacheView, Kernels
from shardstep.engine.model.groups import LayerGroups, group_layers

_CACHE_LINE = 64  # Kernels may read this far past the last page.
_ALIASING_BYTES = 32 << 10

Moves = list[tuple[int, int]]


@dataclass(frozen=True)
class PageLayout:
    """What one page holds on one rank."""

    groups: LayerGroups
    slot_bytes: tuple[int, ...]


def lay_out_page(layers: Sequence[AttentionLayer], kernels: Kernels[Any], page_size: int) -> PageLayout:
    groups = group_layers(tuple(layer.window for layer in layers))
    slot_bytes = [0] * groups.size
    for layer, (_, slot) in zip(layers, groups.places, strict=True):
        slot_bytes[slot] = max(slot_bytes[slot], layer.num_kv_heads * kernels.page_bytes(layer.head_size, page_size))
    # At a stride of a large power of two, one head's pages would all compete for the same sets of the CPU's caches.
    return PageLayout(groups, tuple(size + size // 32 if size % _ALIASING_BYTES == 0 else size for size in slot_bytes))


class PagedCache:
    """Each slot is an array of [page, byte]. Memory is taken from the host only as pages are first written."""

    def __init__(self, layout: PageLayout, shape: CacheShape) -> None:
        self.shape = shape
        self.num_bytes = shape.num_pages * sum(layout.slot_bytes)
        self.slots = _allocate(layout, shape.num_pages)
        self._swap_slots = _allocate(layout, shape.num_swap_pages)
        self._places = layout.groups.places

    def view(self, layer: int, batch: Batch) -> CacheView:
        group, slot = self._places[layer]
        tables = batch.page_tables[group]
        return CacheView(self.slots[slot], self.shape.page_size, batch.positions, batch.table_starts, tables)

    def copy(self, moves: Moves) -> None:
        _move(self.slots, self.slots, moves)

    def swap_out(self, moves: Moves) -> None:
        _move(self.slots, self._swap_slots, moves)

    def swap_in(self, moves: Moves) -> None:
        _move(self._swap_slots, self.slots, moves)


def _allocate(layout: PageLayout, num_pages: int) -> list[Tensor]:
    memory = torch.frombuffer(reserve(num_pages * sum(layout.slot_bytes) + _CACHE_LINE), dtype=torch.uint8)
    slots = memory[:-_CACHE_LINE].split([num_pages * size for size in layout.slot_bytes])
    return [slot.view(num_pages, size) for slot, size in zip(slots, layout.slot_bytes, strict=True)]


def _move(source: list[Tensor], destination: list[Tensor], moves: Moves) -> None:
    """All of a step's pages in one copy a slot."""
    if moves:
        old, new = numpy.array(moves).T
        for from_slot, to_slot in zip(source, destination, strict=True):
            to_slot.numpy()[new] = from_slot.numpy()[old]
