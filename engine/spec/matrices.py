"""Which matrices a rank holds, and where in a checkpoint each of them lies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Literal, NamedTuple

from shardstep.engine.spec.sharding import Sharding, Split, scaled, shifted

Role = Literal["embedding", "positions", "head", "qkv", "values", "attention_out", "up", "down", "router"]


class Part(NamedTuple):
    """Some of the output columns of a stored matrix."""

    name: str
    width: int
    """That of the whole stored matrix."""
    columns: range

    def cut(self, most: int) -> list["Part"]:
        """The same columns in one or more parts, each with at most that many."""
        return [self._replace(columns=self.columns[at : at + most]) for at in range(0, len(self.columns) or 1, most)]


@dataclass(frozen=True)
class MatrixShare:
    """One rank's share of a matrix: the columns of its parts, one after another, and the same inputs of each."""

    role: Role
    layer: int | None
    parts: tuple[Part, ...]
    depth: int
    """The number of inputs of the whole matrix."""
    inputs: range
    has_bias: bool = False
    is_gated: bool = False
    is_transposed: bool = False
    """Whether its float tensors are stored as [input, output]."""
    stack: tuple[int, int] | None = None
    """If one tensor holds all of a layer's experts, this expert's number and their count."""

    @property
    def width(self) -> int:
        return sum(len(part.columns) for part in self.parts)


class RankMatrices:
    def __init__(self, sharding: Sharding, rank: int) -> None:
        self._spec = sharding.spec
        self._sharding = sharding
        self._rank = rank

    def vocabulary(self, role: Role, name: str) -> MatrixShare:
        """The embedding or the head. A checkpoint may keep a tied pair under either name."""
        return self._table(role, Part(name, self._spec.vocab_size, self._sharding.vocabulary[self._rank]))

    def positions(self, name: str) -> MatrixShare:
        return self._table("positions", Part(name, self._spec.max_positions, self._sharding.positions[self._rank]))

    def qkv(self, layer: int) -> MatrixShare:
        spec, heads = self._spec, self._sharding.heads(layer)[self._rank]
        widths = [count * spec.head_size for count in (spec.num_heads, spec.num_kv_heads, spec.num_kv_heads)]
        runs = [scaled(run, spec.head_size) for run in (heads.queries, heads.kv, heads.kv)]
        return self._from_hidden("qkv", layer, _locate(spec.names.qkv, widths, runs), spec.has_qkv_bias)

    def attention_out(self, layer: int) -> MatrixShare:
        spec, split = self._spec, self._sharding.attention(layer)
        return self._to_hidden("attention_out", layer, spec.names.attention_out, split, spec.has_attention_out_bias)

    def router(self, layer: int, count: int) -> MatrixShare:
        """Every rank has the whole router: it is tiny, and sharding it would cost a gather."""
        whole = Part(self._spec.names.router, count, range(count))
        return self._from_hidden("router", layer, [whole], self._spec.has_mlp_bias)

    def mlp(self, layer: int, expert: int = 0) -> tuple[MatrixShare, MatrixShare]:
        """The up and down projections of the layer's MLP or, if it has experts, of that expert."""
        spec, names, experts = self._spec, self._spec.names, self._spec.layers[layer].experts
        size, split, halves = spec.layers[layer].mlp_size, self._sharding.mlp(layer), 2 if spec.is_gated else 1
        in_names = [name.format(expert) for name in names.expert_in] if experts else names.mlp_in
        out_name, own = names.expert_out.format(expert) if experts else names.mlp_out, split[self._rank]
        stack = (expert, experts.count) if experts and "{}" not in names.expert_out else None
        if stack:
            parts = [Part(in_names[0], 2 * size, range(2 * own.start + half, 2 * own.stop, 2)) for half in (0, 1)]
        else:
            parts = _locate(in_names, [size] * halves, [own] * halves)
        up = replace(self._from_hidden("up", layer, parts, spec.has_mlp_bias), is_gated=spec.is_gated)
        down = self._to_hidden("down", layer, out_name, split, spec.has_mlp_bias)
        if stack:
            return replace(up, stack=stack, is_transposed=True), replace(down, stack=stack, is_transposed=True)
        return up, down

    def _table(self, role: Role, part: Part) -> MatrixShare:
        return MatrixShare(role, None, (part,), self._spec.hidden_size, range(self._spec.hidden_size))

    def _from_hidden(self, role: Role, layer: int, parts: Sequence[Part], has_bias: bool) -> MatrixShare:
        return self._in_layer(role, layer, parts, self._spec.hidden_size, range(self._spec.hidden_size), has_bias)

    def _to_hidden(self, role: Role, layer: int, name: str, split: Split, has_bias: bool) -> MatrixShare:
        """A matrix that writes to the residual stream. `split` is how the ranks divide the computing of its input."""
        width, depth, rank = self._spec.hidden_size, split[-1].stop, self._rank
        if self._sharding.splits_rows:  # The bias must then enter the sum only once.
            part = Part(name, width, range(width))
            return self._in_layer(role, layer, [part], depth, split[rank], has_bias and rank == 0)
        part = Part(name, width, self._sharding.hidden[rank])
        return self._in_layer(role, layer, [part], depth, range(depth), has_bias)

    def _in_layer(
        self, role: Role, layer: int, parts: Sequence[Part], depth: int, inputs: range, has_bias: bool
    ) -> MatrixShare:
        names = self._spec.names
        named = tuple(part._replace(name=names.layer.format(layer) + part.name) for part in parts)
        return MatrixShare(role, layer, named, depth, inputs, has_bias, is_transposed=names.is_transposed)


def _locate(names: Sequence[str], widths: list[int], runs: list[range]) -> list[Part]:
    """Locate a range of columns in each of several matrices, which are stored separately or fused under one name."""
    if len(names) == len(widths):
        return [Part(name, width, run) for name, width, run in zip(names, widths, runs, strict=True)]
    starts = accumulate(widths[:-1], initial=0)
    return [Part(names[0], sum(widths), shifted(run, at)) for run, at in zip(runs, starts, strict=True)]
