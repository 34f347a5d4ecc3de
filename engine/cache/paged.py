"""The memory of one rank's shard of the paged cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor

from shardstep.engine.cache.swap import Moves, SwapSpace
from shardstep.engine.core.limits import CacheShape
from shardstep.engine.kernels.interface import AttentionLayer, Batch, CacheView, Kernels
from shardstep.engine.spec.layer_groups import LayerGroups, group_layers
from shardstep.engine.system.device import CPU, upload
from shardstep.engine.system.host import reserve

OVERREAD = 256  # Kernels may read this many bytes past the last page.
_ALIASING_BYTES = 32 << 10


@dataclass(frozen=True)
class PageLayout:
    """What one page holds on one rank: a slot for each layer of a layer group."""

    layer_groups: LayerGroups
    slot_bytes: tuple[int, ...]
    """The size of each slot, which is that of the largest layer that uses it."""


def lay_out_page(layers: Sequence[AttentionLayer], kernels: Kernels[Any], page_size: int) -> PageLayout:
    layer_groups = group_layers(tuple(layer.window for layer in layers))
    sizes = [layer.num_kv_heads * kernels.page_bytes(layer.head_size, page_size) for layer in layers]
    slot_bytes = layer_groups.largest_by_slot(sizes)
    if kernels.device != CPU:
        return PageLayout(layer_groups, tuple(slot_bytes))
    # At a stride of a large power of two, one head's pages would all compete for the same sets of the CPU's caches.
    padded = (size + size // 32 if size % _ALIASING_BYTES == 0 else size for size in slot_bytes)
    return PageLayout(layer_groups, tuple(padded))


class PagedCache:
    """The cache is [slot][page][byte], and the kernels define the layout of those bytes.

    After the scheduler's pages comes one spare page, to which the rows that pad a step write.
    """

    def __init__(self, layout: PageLayout, shape: CacheShape, device: torch.device) -> None:
        self.shape = shape
        self.num_bytes = shape.num_pages * sum(layout.slot_bytes)
        self.slots = _allocate(layout, shape.num_pages + 1, device)
        self._swap = SwapSpace(self.slots, shape.num_swap_pages) if shape.num_swap_pages else None
        self._layer_slots = layout.layer_groups.layer_slots

    def view(self, layer: int, batch: Batch) -> CacheView:
        layer_group, slot = self._layer_slots[layer]
        pages, table_starts = self.slots[slot], batch.table_starts[layer_group]
        return CacheView(pages, self.shape.page_size, batch.positions, table_starts, batch.page_tables, batch.sequences)

    def copy(self, moves: Moves) -> None:
        """Copy whole pages within the cache, as a forked sequence needs."""
        if moves:
            old, new = upload(numpy.array(moves).T.copy(), self.slots[0].device)
            for slot in self.slots:
                slot[new] = slot[old]

    def swap_out(self, moves: Moves) -> None:
        if self._swap:
            self._swap.swap_out(moves)

    def swap_in(self, moves: Moves) -> None:
        if self._swap:
            self._swap.swap_in(moves)


def _allocate(layout: PageLayout, num_pages: int, device: torch.device) -> list[Tensor]:
    """On a CPU, memory is taken only as pages are first written."""
    if device != CPU:
        return [torch.zeros(num_pages, size, dtype=torch.uint8, device=device) for size in layout.slot_bytes]
    memory = torch.frombuffer(reserve(num_pages * sum(layout.slot_bytes) + OVERREAD), dtype=torch.uint8)
    slots = memory[:-OVERREAD].split([num_pages * size for size in layout.slot_bytes])
    return [slot.view(num_pages, size) for slot, size in zip(slots, layout.slot_bytes, strict=True)]
