"""Which part of the model each rank holds.

A layer has two pairs of matrices: QKV and the attention's output, and the MLP's up and down. The first of a pair is
always split by output columns. For the second there are two styles, and in both the shares need not be equal.

By columns, its input is gathered first, and its output after it. No sum ever crosses ranks, so the result has the same
bits at every `tp`. By rows, each rank multiplies the inputs that it has computed itself, and one all-reduce adds the
results up. That halves the collectives, and the bits then depend on `tp`.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

from shardstep.engine.errors import EngineError
from shardstep.engine.spec.layer_groups import LayerGroups, group_layers
from shardstep.engine.spec.layers import Attention, DeltaNet, count_heads
from shardstep.engine.spec.model import ModelSpec

Split = list[range]
"""The range of some axis that each rank holds, in rank order."""

_COLUMN_UNIT = 16  # A cache line of fp32, so that two ranks do not write to the same line.
_MAX_IMBALANCE = 1.1  # The largest share of an MLP, as a multiple of the mean.


@dataclass(frozen=True)
class HeadRanges:
    """In a DeltaNet these are its value heads and its key heads."""

    queries: range
    kv: range


@dataclass(frozen=True)
class Sharding:
    spec: ModelSpec
    tp: int
    splits_rows: bool = False

    def __post_init__(self) -> None:
        if not 1 <= self.tp <= self.spec.max_tp:
            narrowest = min((layer.mixer for layer in self.spec.layers), key=lambda mixer: count_heads(mixer)[0])
            kind = "linear_num_value_heads" if isinstance(narrowest, DeltaNet) else "attention heads"
            raise EngineError(
                f"tp={self.tp} cannot split this model: every rank needs one of its {self.spec.max_tp} {kind}. "
                f"Any tp from 1 to {self.spec.max_tp} works."
            )

    @cached_property
    def hidden(self) -> Split:
        return self._columns(self.spec.hidden_size)

    @cached_property
    def layer_groups(self) -> LayerGroups:
        return group_layers(self.spec.windows)

    @cached_property
    def vocabulary(self) -> Split:
        return self._columns(self.spec.vocab_size)

    @cached_property
    def positions(self) -> Split:
        return self._columns(self.spec.max_positions)

    def intermediate(self, size: int, layer: int) -> Split:
        """Each rank's columns between the two matrices of an MLP.

        If whole groups would give uneven shares, halves of groups are tried, and so on. Those cost more scales.
        The ranks with larger shares change from layer to layer.
        """
        unit = self.spec.mlp_unit if self.splits_rows else 1
        while unit >= _COLUMN_UNIT:
            split = _split_in_units(size, unit, self.tp, layer)
            if all(split) and max(map(len, split)) <= _MAX_IMBALANCE * size / self.tp:
                return split
            unit //= 2
        return self._columns(size, layer)

    def mixer_out(self, layer: int) -> Split:
        """Each rank's columns of the output of the layer's heads."""
        mixer = self.spec.layers[layer].mixer
        size = mixer.head_size if isinstance(mixer, Attention) else mixer.value_size
        return [scaled(share.queries, size) for share in self.heads(layer)]

    def cache_index(self, layer: int) -> int:
        """The place of the layer's pages among the paged layers, or that of its state among the recurrent ones."""
        layers, mixer = self.spec.layers, self.spec.layers[layer].mixer
        if isinstance(mixer, DeltaNet):
            return sum(isinstance(each.mixer, DeltaNet) for each in layers[:layer])
        source = mixer.cache_layer if isinstance(mixer, Attention) else None
        return self._paged_layers.index(layer if source is None else source)

    @cached_property
    def _paged_layers(self) -> list[int]:
        return self.spec.paged_layers

    def heads(self, layer: int) -> list[HeadRanges]:
        """Each rank's attention heads in that layer.

        A rank gets whole KV heads with all their query heads. With more ranks than KV heads, it gets a copy of one KV
        head and some of its query heads. When heads do not divide evenly, the ranks with an extra head change from
        layer to layer, which evens out the weights and the cache.
        """
        mixer, slot = self.spec.layers[layer].mixer, self.cache_index(layer)
        if not isinstance(mixer, DeltaNet):
            slot = self.layer_groups.layer_slots[slot].slot
        num_heads, num_kv_heads = count_heads(mixer)
        queries_per_kv = num_heads // num_kv_heads
        if self.tp <= num_kv_heads:
            return [HeadRanges(scaled(kv, queries_per_kv), kv) for kv in _split(num_kv_heads, self.tp, slot)]
        return [
            HeadRanges(shifted(queries, kv_head * queries_per_kv), range(kv_head, kv_head + 1))
            for kv_head, ranks in enumerate(_split(self.tp, num_kv_heads, slot))
            for queries in _split(queries_per_kv, len(ranks), slot)
        ]

    def _columns(self, width: int, rotation: int = 0) -> Split:
        return _split_in_units(width, _COLUMN_UNIT if width >= 4 * _COLUMN_UNIT * self.tp else 1, self.tp, rotation)


def scaled(run: range, factor: int) -> range:
    return range(run.start * factor, run.stop * factor)


def shifted(run: range, offset: int) -> range:
    return range(run.start + offset, run.stop + offset)


def _split_in_units(width: int, unit: int, parts: int, rotation: int) -> Split:
    runs = _split(-(-width // unit), parts, rotation)
    return [range(run.start * unit, min(run.stop * unit, width)) for run in runs]


def _split(count: int, parts: int, rotation: int = 0) -> Split:
    """Split `count` into ranges whose lengths differ by at most one. `rotation` chooses which are longer."""
    base, spare = divmod(count, parts)
    lengths = [base + ((part - rotation * spare) % parts < spare) for part in range(parts)]
    return [range(start, stop) for start, stop in pairwise(accumulate(lengths, initial=0))]
