"""A rank's LoRA adapters, and the slots through which a step uses them.

An adapted matrix has two small ones for each slot: all of its modules' A, and this rank's columns of their B. The
kernels run those as experts, with one route from each token to its adapter's slot. Slot 0 is all zeros, for tokens
without an adapter. Smaller adapters are padded with zeros too, which changes no bit of their sums.
"""

from collections import OrderedDict
from collections.abc import Collection, Iterator, Sequence
from typing import Generic, NamedTuple

import numpy
import torch
from safetensors.torch import load
from torch import Tensor

from shardstep.engine.core.messages import Segment
from shardstep.engine.kernels.interface import Kernels, Matrix
from shardstep.engine.model.layer_weights import AttentionWeights, DeltaWeights, LayerWeights, Weights
from shardstep.engine.spec.adapters import Adapter, list_adaptable
from shardstep.engine.spec.matrices import MatrixShare, RankMatrices
from shardstep.engine.system import progress
from shardstep.engine.system.device import upload

_RANK_UNIT = 8


class SlotMatrices(NamedTuple, Generic[Matrix]):
    rank: int
    down: list[Matrix]
    up: list[Matrix]
    width: int


class AdapterSlots(Generic[Matrix]):
    def __init__(
        self, weights: Weights[Matrix], rank: int, kernels: Kernels[Matrix], dtype: torch.dtype, max_adapters: int
    ) -> None:
        sharding = weights.sharding
        matrices = RankMatrices(sharding, rank)
        self._shares = {
            id(matrix): share
            for index, layer in enumerate(weights.layers)
            for matrix, share in zip(_list_matrices(layer), list_adaptable(sharding.spec, matrices, index), strict=True)
        }
        self._kernels, self._dtype, self._max_adapters = kernels, dtype, max_adapters
        self._loaded: dict[int, dict[int, tuple[Tensor, Tensor]]] = {}  # By number and then by matrix, on the host.
        self._slots: dict[int, SlotMatrices[Matrix]] = {}
        self._slot_of: OrderedDict[int, int] = OrderedDict()  # The least recently used adapter comes first.
        self.shape: dict[int, int] = {}
        """The rank that each matrix has room for. Ops must be bound again whenever this changes."""

    def change(self, kept: Collection[int], new: Adapter | None) -> None:
        """Drop the adapters whose numbers are not to be kept, and add the new one unless it is there."""
        self._loaded = {number: pairs for number, pairs in self._loaded.items() if number in kept}
        if new and new.number not in self._loaded:
            tensors = load(new.weights)
            pairs = {key: self._cut(tensors, new, share) for key, share in self._shares.items()}
            self._loaded[new.number] = {key: pair for key, pair in pairs.items() if pair}
        for key, share in self._shares.items():
            rank = max((len(own[key][0]) for own in self._loaded.values() if key in own), default=0)
            if rank > self.shape.get(key, 0):
                self._slots[key] = self._make_slots(rank + -rank % _RANK_UNIT, share)
                self.shape = self.shape | {key: self._slots[key].rank}
                self._slot_of.clear()

    def find(self, matrix: Matrix) -> SlotMatrices[Matrix] | None:
        return self._slots.get(id(matrix))

    def stage(self, segments: Sequence[Segment], rows: Tensor) -> None:
        """Put the segments' adapters in slots, and write each token's slot to `rows`."""
        numbers = [segment.rule.adapter_number for segment in segments]
        wanted = [number for number in dict.fromkeys(numbers) if number]
        for number in filter(self._slot_of.__contains__, wanted):
            self._slot_of.move_to_end(number)
        for number in wanted:
            if number not in self._slot_of:
                is_full = len(self._slot_of) == self._max_adapters
                self._slot_of[number] = self._slot_of.popitem(last=False)[1] if is_full else len(self._slot_of) + 1
                self._fill(self._slot_of[number], self._loaded[number])
        slots = numpy.array([self._slot_of.get(number, 0) for number in numbers], numpy.int32)
        of_tokens = slots.repeat([len(segment.token_ids) for segment in segments])
        rows[: len(of_tokens), 0] = upload(of_tokens, rows.device)

    def _cut(self, tensors: dict[str, Tensor], adapter: Adapter, share: MatrixShare) -> tuple[Tensor, Tensor] | None:
        """A for all the share's modules, one after another, and a B that gives each module's columns from its own A."""
        modules = {part.name: adapter.modules[part.name] for part in share.parts if part.name in adapter.modules}
        if not modules:
            return None
        down = torch.cat([tensors[each.a_name][:, share.inputs.start : share.inputs.stop] for each in modules.values()])
        up = torch.zeros(share.width, len(down))
        for (name, module), own in zip(
            modules.items(), up.split([each.rank for each in modules.values()], 1), strict=True
        ):
            whole = tensors[module.b_name].float() * module.scale
            for part, columns in zip(share.parts, own.split([len(part.columns) for part in share.parts]), strict=True):
                if part.name == name:
                    columns.copy_(whole[part.columns.start : part.columns.stop : part.columns.step])
        progress.tick()
        return down.to(self._dtype), up.to(self._dtype)

    def _make_slots(self, rank: int, share: MatrixShare) -> SlotMatrices[Matrix]:
        down, up = (
            [self._kernels.blank(*shape) for _ in range(1 + self._max_adapters)]
            for shape in ((rank, len(share.inputs)), (share.width, rank))
        )
        return SlotMatrices(rank, down, up, share.width)

    def _fill(self, slot: int, pairs: dict[int, tuple[Tensor, Tensor]]) -> None:
        for key, (rank, downs, ups, _) in self._slots.items():
            share = self._shares[key]
            down, up = (
                torch.zeros(shape, dtype=self._dtype) for shape in ((rank, len(share.inputs)), (share.width, rank))
            )
            if key in pairs:
                own_rank = len(pairs[key][0])
                down[:own_rank], up[:, :own_rank] = pairs[key]
            self._kernels.repack(downs[slot], down)
            self._kernels.repack(ups[slot], up)


def _list_matrices(layer: LayerWeights[Matrix]) -> Iterator[Matrix]:
    """In the order of `list_adaptable`."""
    if isinstance(mixer := layer.mixer, AttentionWeights):
        yield from (matrix for _, matrix in mixer.qkv)
    else:
        yield from (mixer.inputs, mixer.rates) if isinstance(mixer, DeltaWeights) else (mixer.down, mixer.queries)
    yield layer.mixer_out
    yield from (layer.mlp.up, layer.mlp.down) if layer.mlp else ()
    yield from (layer.experts.scorer,) if layer.experts else ()
    yield from (layer.embedding_mlp.up, layer.embedding_mlp.down) if layer.embedding_mlp else ()


class Adapting(NamedTuple, Generic[Matrix]):
    """What a forward pass with adapters is bound to."""

    slots: AdapterSlots[Matrix]
    rows: Tensor
    """int32 [token, 1]: each token's slot."""
