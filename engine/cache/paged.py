"""The memory of one rank's shard of the paged cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor

from shardstep.engine.cache.swap import Moves, SwapSpace
from shardstep.engine.core.limits import CacheShape
from shardstep.engine.core.messages import Plan
from shardstep.engine.kernels.interface import AttentionLayer, Batch, CacheView, DeltaLayer, Kernels, StateView
from shardstep.engine.spec.layer_groups import LayerGroups, group_layers
from shardstep.engine.spec.memory import UnitBytes
from shardstep.engine.system.device import CPU, upload
from shardstep.engine.system.host import reserve

OVERREAD = 256  # Kernels may read this many bytes past the last page.
_ALIASING_BYTES = 32 << 10


@dataclass(frozen=True)
class PageLayout:
    """What one page holds on one rank: a slot for each layer of a layer group. And what one recurrent state holds."""

    layer_groups: LayerGroups
    slot_bytes: tuple[int, ...]
    """The size of each slot, which is that of the largest layer that uses it."""
    state_bytes: tuple[int, ...] = ()
    """For each recurrent layer."""

    @property
    def unit_bytes(self) -> UnitBytes:
        return UnitBytes(sum(self.slot_bytes), sum(self.state_bytes))


def lay_out_page(layers: Sequence[AttentionLayer | DeltaLayer], kernels: Kernels[Any], page_size: int) -> PageLayout:
    paged = [layer for layer in layers if isinstance(layer, AttentionLayer) and layer.writes_cache]
    layer_groups = group_layers(tuple(layer.window for layer in paged))
    sizes = [each.num_kv_heads * kernels.page_bytes(each.head_size, page_size, bool(each.latent)) for each in paged]
    slot_bytes = layer_groups.largest_by_slot(sizes)
    if kernels.device == CPU:
        # At a stride of a large power of two, one head's pages would all compete for the same sets of the CPU's caches.
        slot_bytes = [size + size // 32 if size % _ALIASING_BYTES == 0 else size for size in slot_bytes]
    state_bytes = tuple(layer.state_bytes for layer in layers if isinstance(layer, DeltaLayer))
    return PageLayout(layer_groups, tuple(slot_bytes), state_bytes)


class PagedCache:
    """The cache is [slot][page][byte], and the kernels define the layout of those bytes.

    After the scheduler's pages comes one spare page, to which the rows that pad a step write. Recurrent states lie
    apart, as [layer][state][byte].
    """

    def __init__(self, layout: PageLayout, shape: CacheShape, device: torch.device) -> None:
        self.shape = shape
        self.num_bytes = shape.num_pages * layout.unit_bytes.page + shape.num_states * layout.unit_bytes.state
        self.slots = _allocate(layout.slot_bytes, shape.num_pages + 1, device)
        self.states = _allocate(layout.state_bytes, shape.num_states, device)
        self._swap = SwapSpace(self.slots, shape.num_swap_pages) if shape.num_swap_pages else None
        self._state_swap = SwapSpace(self.states, shape.num_swap_states) if shape.num_swap_states else None
        self._layer_slots = layout.layer_groups.layer_slots

    def view(self, layer: int, batch: Batch) -> CacheView:
        """`layer` counts only the layers that have pages."""
        layer_group, slot = self._layer_slots[layer]
        pages, table_starts = self.slots[slot], batch.table_starts[layer_group]
        return CacheView(pages, self.shape.page_size, batch.positions, table_starts, batch.page_tables, batch.sequences)

    def view_state(self, layer: int, batch: Batch) -> StateView:
        """`layer` counts only the recurrent layers."""
        assert batch.state_slots is not None
        sources, targets = batch.state_slots
        return StateView(self.states[layer].view(torch.float32), batch.positions, sources, targets, batch.sequences)

    def copy(self, moves: Moves) -> None:
        """Copy whole pages within the cache, as a forked sequence needs."""
        if moves:
            old, new = upload(numpy.array(moves).T.copy(), self.slots[0].device)
            for slot in self.slots:
                slot[new] = slot[old]

    def swap(self, plan: Plan) -> None:
        for space, outward, inward in (
            (self._swap, plan.swaps_out, plan.swaps_in),
            (self._state_swap, plan.state_swaps_out, plan.state_swaps_in),
        ):
            if space:
                space.swap_out(outward)
                space.swap_in(inward)


def _allocate(sizes: Sequence[int], count: int, device: torch.device) -> list[Tensor]:
    """A tensor of [count, size] for each size. On a CPU, memory is taken only as it is first written."""
    if device != CPU or not sizes:
        return [torch.zeros(count, size, dtype=torch.uint8, device=device) for size in sizes]
    memory = torch.frombuffer(reserve(count * sum(sizes) + OVERREAD), dtype=torch.uint8)
    parts = memory[:-OVERREAD].split([count * size for size in sizes])
    return [part.view(count, size) for part, size in zip(parts, sizes, strict=True)]
