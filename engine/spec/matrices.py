"""Which matrices a rank holds, and where in a checkpoint each of them lies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Literal, NamedTuple

from shardstep.engine.spec.layers import Attention, DeltaNet, Experts, LatentAttention
from shardstep.engine.spec.model import LAYER_EMBEDDING
from shardstep.engine.spec.names import WeightNames
from shardstep.engine.spec.sharding import Sharding, Split, scaled, shifted

Role = Literal[
    "embedding", "positions", "head", "layer_inputs", "qkv", "values", "latent", "key_up", "value_up", "decay",
    "attention_out", "up", "down", "router",
]  # fmt: skip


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
    def __init__(self, sharding: Sharding, rank: int, names: WeightNames | None = None) -> None:
        self._spec = sharding.spec
        self._names = names or sharding.spec.names
        self._sharding = sharding
        self._rank = rank

    def vocabulary(self, role: Role, name: str) -> MatrixShare:
        """The embedding or the head. A checkpoint may keep a tied pair under either name."""
        return self._table(role, Part(name, self._spec.vocab_size, self._sharding.vocabulary[self._rank]))

    def positions(self, name: str) -> MatrixShare:
        return self._table("positions", Part(name, self._spec.max_positions, self._sharding.positions[self._rank]))

    def layer_embeddings(self) -> tuple[MatrixShare, MatrixShare]:
        """The table of each token's further embeddings, and the matrix that makes as many from its main one."""
        width = len(self._spec.layers) * self._spec.layer_embedding_size
        rows = Part(LAYER_EMBEDDING, self._names.layer_embedding_rows, self._sharding.vocabulary[self._rank])
        table = MatrixShare("embedding", None, (rows,), width, range(width))
        return table, self._table("layer_inputs", Part("per_layer_model_projection", width, range(width)))

    def mtp_projection(self, name: str) -> MatrixShare:
        width = self._spec.hidden_size
        part = Part(name, width, self._sharding.hidden[self._rank])
        return MatrixShare("layer_inputs", None, (part,), 2 * width, range(2 * width))

    def layer_embedding_mlp(self, layer: int) -> tuple[MatrixShare, MatrixShare]:
        size = self._spec.layer_embedding_size
        split = self._sharding.intermediate(size, layer)
        gate = self._from_hidden("layer_inputs", layer, [Part("per_layer_input_gate", size, split[self._rank])], False)
        return gate, self._to_hidden("layer_inputs", layer, "per_layer_projection", split, False)

    def qkv(self, layer: int, mixer: Attention) -> MatrixShare:
        """The columns are [any output gates | queries | keys | values], without the last two if it has no pages."""
        heads, size, names = self._sharding.heads(layer)[self._rank], mixer.head_size, self._names.qkv
        widths = [count * size for count in (mixer.num_heads, mixer.num_kv_heads, mixer.num_kv_heads)]
        runs = [scaled(run, size) for run in (heads.queries, heads.kv, heads.kv)]
        queries, keys, values = _locate(names, widths, runs)
        parts = [queries]
        if mixer.has_output_gate:
            halves = (scaled(range(at := 2 * head + half, at + 1), size) for half in (1, 0) for head in heads.queries)
            parts = [Part(queries.name, 2 * queries.width, run) for run in halves]
        if mixer.cache_layer is None:
            parts += [keys, keys if mixer.values_are_keys else values]
        return self._from_hidden("qkv", layer, parts, self._spec.has_qkv_bias)

    def latent_inputs(self, layer: int, mixer: LatentAttention) -> tuple[MatrixShare, MatrixShare]:
        """Two matrices. Every rank has all of the first: [the queries' short vector, if any | latent | shared key].

        The second gives this rank's queries, head by head, from that short vector or else from the residual stream.
        """

        def with_rotary_part(name: str, width: int, start: int, size: int) -> list[Part]:
            end = start + size + mixer.rotary_size
            if not mixer.is_interleaved:
                return [Part(name, width, range(start, end))]
            pairs = [range(start + size + half, end, 2) for half in (0, 1)]
            return [Part(name, width, run) for run in (range(start, start + size), *pairs)]

        rank, size = mixer.query_rank, mixer.key_size + mixer.rotary_size
        parts = [Part("self_attn.q_a_proj", rank, range(rank))] if rank else []
        width = mixer.latent_size + mixer.rotary_size
        parts += with_rotary_part("self_attn.kv_a_proj_with_mqa", width, 0, mixer.latent_size)
        name, depth = "self_attn.q_b_proj" if rank else "self_attn.q_proj", rank or self._spec.hidden_size
        queries = [
            part
            for head in self._sharding.heads(layer)[self._rank].queries
            for part in with_rotary_part(name, mixer.num_heads * size, head * size, mixer.key_size)
        ]
        latent = self._from_hidden("latent", layer, parts, self._spec.has_qkv_bias)
        return latent, self._in_layer("qkv", layer, queries, depth, range(depth), has_bias=False)

    def latent_heads(self, layer: int, mixer: LatentAttention) -> list[tuple[MatrixShare, MatrixShare]]:
        """For each of this rank's heads, the matrices from the latent to its key and to its value."""
        size, depth = mixer.key_size + mixer.value_size, mixer.latent_size

        def share(role: Role, start: int, count: int) -> MatrixShare:
            part = Part("self_attn.kv_b_proj", mixer.num_heads * size, range(start, start + count))
            return self._in_layer(role, layer, [part], depth, range(depth), has_bias=False)

        return [
            (
                share("key_up", at := head * size, mixer.key_size),
                share("value_up", at + mixer.key_size, mixer.value_size),
            )
            for head in self._sharding.heads(layer)[self._rank].queries
        ]

    def delta_inputs(self, layer: int, mixer: DeltaNet) -> tuple[MatrixShare, MatrixShare]:
        """Two matrices: [queries | keys | values | output gates], and [write strengths | decay rates].

        They are apart because quantised checkpoints keep the second in floats.
        """
        heads, prefix = self._sharding.heads(layer)[self._rank], self._names.delta_net
        count, key_size, value_size = mixer.num_value_heads, mixer.key_size, mixer.value_size
        keys, values, ratio = mixer.num_key_heads * key_size, count * value_size, count // mixer.num_key_heads
        if self._names.interleaves_delta_net:
            block = 2 * key_size + 2 * ratio * value_size  # All that belongs to one key head.
            runs = [shifted(range(key_size), head * block + at) for at in (0, key_size) for head in heads.kv]
            runs += [
                shifted(range(value_size), head // ratio * block + 2 * key_size + (at + head % ratio) * value_size)
                for at in (0, ratio)
                for head in heads.queries
            ]
            places = [head // ratio * 2 * ratio + at + head % ratio for at in (0, ratio) for head in heads.queries]
            main = [Part(prefix + "in_proj_qkvz", 2 * (keys + values), run) for run in runs]
            rates = [Part(prefix + "in_proj_ba", 2 * count, range(place, place + 1)) for place in places]
        else:
            main = self.convolved(layer, mixer, prefix + "in_proj_qkv")
            main.append(Part(prefix + "in_proj_z", values, scaled(heads.queries, value_size)))
            rates = [Part(prefix + name, count, heads.queries) for name in ("in_proj_b", "in_proj_a")]
        return self._from_hidden("qkv", layer, main, False), self._from_hidden("decay", layer, rates, False)

    def convolved(self, layer: int, mixer: DeltaNet, name: str) -> list[Part]:
        """This rank's channels of a tensor that has those of a DeltaNet's queries, keys and values."""
        heads, keys = self._sharding.heads(layer)[self._rank], mixer.num_key_heads * mixer.key_size
        runs = [scaled(heads.kv, mixer.key_size)] * 2 + [scaled(heads.queries, mixer.value_size)]
        return _locate([name], [keys, keys, mixer.num_value_heads * mixer.value_size], runs)

    def mixer_out(self, layer: int) -> MatrixShare:
        spec, names, split = self._spec, self._names, self._sharding.mixer_out(layer)
        if isinstance(spec.layers[layer].mixer, DeltaNet):
            return self._to_hidden("attention_out", layer, names.delta_net + "out_proj", split, False)
        return self._to_hidden("attention_out", layer, names.attention_out, split, spec.has_attention_out_bias)

    def router(self, layer: int, count: int) -> MatrixShare:
        """Every rank has the whole router: it is tiny, and sharding it would cost a gather."""
        names = self._names
        parts = [Part(names.router, count, range(count))]
        parts += [Part(names.shared_expert_gate, 1, range(1))] if names.shared_expert_gate else []
        return self._from_hidden("router", layer, parts, self._spec.has_mlp_bias)

    def mlp(self, layer: int) -> tuple[MatrixShare, MatrixShare]:
        """The up and down projections that every token takes."""
        names, size, shared = self._names, self._spec.layers[layer].mlp_size, self._names.shared_expert
        if self._spec.layers[layer].experts:
            return self._pair(layer, size, [shared + "gate_proj", shared + "up_proj"], shared + "down_proj")
        return self._pair(layer, size, names.mlp_in, names.mlp_out)

    def expert(self, layer: int, experts: Experts, index: int) -> tuple[MatrixShare, MatrixShare]:
        names, size = self._names, experts.size
        up, down = self._pair(layer, size, [n.format(index) for n in names.expert_in], names.expert_out.format(index))
        if "{}" in names.expert_out:
            return up, down
        own, stack = up.parts[0], (index, experts.count)
        parts = tuple(own._replace(columns=range(2 * own.columns.start + at, 2 * own.columns.stop, 2)) for at in (0, 1))
        return replace(up, parts=parts, stack=stack, is_transposed=True), replace(down, stack=stack, is_transposed=True)

    def list_layer(self, layer: int) -> list[tuple[int, MatrixShare]]:
        """The layer's matrices, each with how many it has of that shape."""
        spec, mixer, experts = self._spec, self._spec.layers[layer].mixer, self._spec.layers[layer].experts
        shares, repeated = [self.mixer_out(layer)], []
        if isinstance(mixer, Attention):
            shares.append(self.qkv(layer, mixer))
        elif isinstance(mixer, DeltaNet):
            shares += self.delta_inputs(layer, mixer)
        else:
            shares += self.latent_inputs(layer, mixer)
            heads = self.latent_heads(layer, mixer)
            repeated += [(len(heads), share) for share in heads[0]]
        shares += self.mlp(layer) if spec.layers[layer].mlp_size else ()
        shares += self.layer_embedding_mlp(layer) if spec.layer_embedding_size else ()
        if experts:
            shares.append(self.router(layer, experts.count))
            repeated += [(experts.count, share) for share in self.expert(layer, experts, 0)]
        return [(1, share) for share in shares] + repeated

    def _pair(self, layer: int, size: int, in_names: Sequence[str], out_name: str) -> tuple[MatrixShare, MatrixShare]:
        spec, split, halves = self._spec, self._sharding.intermediate(size, layer), 2 if self._spec.is_gated else 1
        parts = _locate(in_names, [size] * halves, [split[self._rank]] * halves)
        up = replace(self._from_hidden("up", layer, parts, spec.has_mlp_bias), is_gated=spec.is_gated)
        return up, self._to_hidden("down", layer, out_name, split, spec.has_mlp_bias)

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
        names = self._names
        named = tuple(part._replace(name=names.layer.format(layer) + part.name) for part in parts)
        return MatrixShare(role, layer, named, depth, inputs, has_bias, is_transposed=names.is_transposed)


def _locate(names: Sequence[str], widths: list[int], runs: list[range]) -> list[Part]:
    """Locate a range of columns in each of several matrices, which are stored separately or fused under one name."""
    if len(names) == len(widths):
        return [Part(name, width, run) for name, width, run in zip(names, widths, runs, strict=True)]
    starts = accumulate(widths[:-1], initial=0)
    return [Part(names[0], sum(widths), shifted(run, at)) for run, at in zip(runs, starts, strict=True)]
