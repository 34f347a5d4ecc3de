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
from shardstep.engine.spec.model import ModelSpec

Split = list[range]
"""The range of some axis that each rank holds, in rank order."""

_COLUMN_UNIT = 16  # A cache line of fp32, so that two ranks do not write to the same line.
_MAX_IMBALANCE = 1.1  # The largest share of an MLP, as a multiple of the mean.


@dataclass(frozen=True)
class HeadRanges:
    queries: range
    kv: range


@dataclass(frozen=True)
class Sharding:
    spec: ModelSpec
    tp: int
    splits_rows: bool = False

    def __post_init__(self) -> None:
        if not 1 <= self.tp <= self.spec.num_heads:
            raise EngineError(
                f"tp={self.tp} cannot split this model: every rank needs one of its {self.spec.num_heads} attention "
                f"heads. Any tp from 1 to {self.spec.num_heads} works."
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

    def mlp(self, layer: int) -> Split:
        """If whole groups would give uneven shares, halves of groups are tried, and so on. Those cost more scales."""
        size, unit = self.spec.layers[layer].mlp_size, self.spec.mlp_unit if self.splits_rows else 1
        while unit >= _COLUMN_UNIT:
            split = _split_in_units(size, unit, self.tp)
            if all(split) and max(map(len, split)) <= _MAX_IMBALANCE * size / self.tp:
                return split
            unit //= 2
        return self._columns(size)

    def attention(self, layer: int) -> Split:
        """Each rank's columns of the attention's output."""
        return [scaled(share.queries, self.spec.head_size) for share in self.heads(layer)]

    def heads(self, layer: int) -> list[HeadRanges]:
        """Each rank's attention heads in that layer.

        A rank gets whole KV heads with all their query heads. With more ranks than KV heads, it gets a copy of one KV
        head and some of its query heads. When heads do not divide evenly, the ranks with an extra head change from
        layer to layer, which evens out the weights and the cache.
        """
        num_kv_heads, slot = self.spec.num_kv_heads, self.layer_groups.layer_slots[layer].slot
        queries_per_kv = self.spec.num_heads // num_kv_heads
        if self.tp <= num_kv_heads:
            return [HeadRanges(scaled(kv, queries_per_kv), kv) for kv in _split(num_kv_heads, self.tp, slot)]
        return [
            HeadRanges(shifted(queries, kv_head * queries_per_kv), range(kv_head, kv_head + 1))
            for kv_head, ranks in enumerate(_split(self.tp, num_kv_heads, slot))
            for queries in _split(queries_per_kv, len(ranks), slot)
        ]

    def _columns(self, width: int) -> Split:
        return _split_in_units(width, _COLUMN_UNIT if width >= 4 * _COLUMN_UNIT * self.tp else 1, self.tp)


def scaled(run: range, factor: int) -> range:
    return range(run.start * factor, run.stop * factor)


def shifted(run: range, offset: int) -> range:
    return range(run.start + offset, run.stop + offset)


def _split_in_units(width: int, unit: int, parts: int) -> Split:
    return [range(run.start * unit, min(run.stop * unit, width)) for run in _split(-(-width // unit), parts)]


def _split(count: int, parts: int, rotation: int = 0) -> Split:
    """Split `count` into ranges whose lengths differ by at most one. `rotation` chooses which are longer."""
    base, spare = divmod(count, parts)
    lengths = [base + ((part - rotation * spare) % parts < spare) for part in range(parts)]
    return [range(start, stop) for start, stop in pairwise(accumulate(lengths, initial=0))]
