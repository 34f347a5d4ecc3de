"""One rank's slices of a checkpoint, in the form its kernels want."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from shardstep.engine.kernels.interface import Kernels, Matrix, Norm
from shardstep.engine.model.checkpoint import Checkpoint
from shardstep.engine.spec.sharding import Sharding, Split, scaled, shifted


@dataclass(frozen=True)
class AttentionWeights(Generic[Matrix]):
    norm: Norm
    qkv: Matrix
    query_key_norms: tuple[Norm, Norm] | None
    sinks: Tensor | None
    out: Matrix
    after_norm: Norm | None


@dataclass(frozen=True)
class MlpWeights(Generic[Matrix]):
    """`up` (with the gate fused in) and `down` have one matrix for each expert, or just one if there is no router."""

    norm: Norm
    router: Matrix | None
    up: list[Matrix]
    down: list[Matrix]
    after_norm: Norm | None


@dataclass(frozen=True)
class Weights(Generic[Matrix]):
    sharding: Sharding
    embedding: Matrix
    position_embedding: Matrix | None
    layers: list[tuple[AttentionWeights[Matrix], MlpWeights[Matrix]]]
    final_norm: Norm
    head: Matrix


class _Part(NamedTuple):
    """Some of the output columns of a stored matrix."""

    name: str
    width: int
    columns: range


class WeightLoader(Generic[Matrix]):
    def __init__(self, checkpoint: Checkpoint, sharding: Sharding, rank: int, kernels: Kernels[Matrix]) -> None:
        self._spec = sharding.spec
        self._checkpoint = checkpoint
        self._sharding = sharding
        self._rank = rank
        self._kernels = kernels

    def load(self) -> Weights[Matrix]:
        spec, names = self._spec, self._spec.names
        vocabulary, positions = self._sharding.vocabulary[self._rank], self._sharding.positions[self._rank]
        # A checkpoint may keep a tied pair under either name.
        is_kept_as_head = spec.has_tied_head and f"{names.embedding}.weight" not in self._checkpoint
        embedding = self._table(names.head if is_kept_as_head else names.embedding, spec.vocab_size, vocabulary)
        position_name = names.position_embedding
        return Weights(
            sharding=self._sharding,
            embedding=embedding,
            position_embedding=self._table(position_name, spec.max_positions, positions) if position_name else None,
            layers=[(self._attention(layer), self._mlp(layer)) for layer in range(len(spec.layers))],
            final_norm=self._norm(names.final_norm),
            head=embedding if self._is_head_tied(vocabulary) else self._table(names.head, spec.vocab_size, vocabulary),
        )

    def _is_head_tied(self, run: range) -> bool:
        """Some fine-tunes train the head but leave the config saying it is tied.

        As in transformers, a stored head that differs from the embedding is then used.
        """
        spec = self._spec
        names = [f"{name}.weight" for name in (spec.names.embedding, spec.names.head)]
        if not spec.has_tied_head or not all(name in self._checkpoint for name in names):
            return spec.has_tied_head
        embedding, head = (self._checkpoint.read(name, (spec.vocab_size, spec.hidden_size), run) for name in names)
        return torch.equal(embedding, head)

    def _attention(self, layer: int) -> AttentionWeights[Matrix]:
        spec, names, heads = self._spec, self._spec.names, self._sharding.heads(layer)[self._rank]
        prefix, size = names.layer.format(layer), spec.head_size
        widths = [count * size for count in (spec.num_heads, spec.num_kv_heads, spec.num_kv_heads)]
        qkv = _parts(prefix, names.qkv, widths, [scaled(run, size) for run in (heads.queries, heads.kv, heads.kv)])
        has_out_bias = spec.has_attention_out_bias
        norms = [self._norm(prefix + name, size) for name in names.query_key_norms or ()]
        return AttentionWeights(
            norm=self._norm(prefix + names.attention_norm),
            qkv=self._matrix(qkv, spec.hidden_size, spec.has_qkv_bias),
            query_key_norms=(norms[0], norms[1]) if norms else None,
            sinks=self._vector(prefix + names.sinks, spec.num_heads, heads.queries) if names.sinks else None,
            out=self._projection(prefix + names.attention_out, self._sharding.attention(layer), has_out_bias),
            after_norm=self._norm(prefix + names.after_attention_norm) if names.after_attention_norm else None,
        )

    def _mlp(self, layer: int) -> MlpWeights[Matrix]:
        spec, names, experts = self._spec, self._spec.names, self._spec.layers[layer].experts
        prefix, router = names.layer.format(layer), None
        if experts is None:
            pairs = [self._dense(layer, names.mlp_in, names.mlp_out)]
        else:
            # Every rank has the whole router: it is tiny, and sharding it would cost a gather.
            whole = _Part(prefix + names.router, experts.count, range(experts.count))
            router = self._matrix([whole], spec.hidden_size, spec.has_mlp_bias)
            pairs = [self._expert(layer, expert, experts.count) for expert in range(experts.count)]
        return MlpWeights(
            norm=self._norm(prefix + names.mlp_norm),
            router=router,
            up=[pair[0] for pair in pairs],
            down=[pair[1] for pair in pairs],
            after_norm=self._norm(prefix + names.after_mlp_norm) if names.after_mlp_norm else None,
        )

    def _dense(self, layer: int, in_names: Sequence[str], out_name: str) -> tuple[Matrix, Matrix]:
        spec, halves = self._spec, 2 if self._spec.is_gated else 1
        prefix, size = spec.names.layer.format(layer), spec.layers[layer].mlp_size
        up = _parts(prefix, in_names, [size] * halves, [self._sharding.mlp(layer)[self._rank]] * halves)
        return (
            self._matrix(up, spec.hidden_size, spec.has_mlp_bias, spec.is_gated),
            self._projection(prefix + out_name, self._sharding.mlp(layer), spec.has_mlp_bias),
        )

    def _expert(self, layer: int, expert: int, count: int) -> tuple[Matrix, Matrix]:
        spec, names = self._spec, self._spec.names
        if "{}" in names.expert_out:
            return self._dense(
                layer, [name.format(expert) for name in names.expert_in], names.expert_out.format(expert)
            )

        def read(name: str, depth: int, width: int, columns: range, halves: int) -> tuple[Tensor, Tensor]:
            name, columns = names.layer.format(layer) + name, scaled(columns, halves)
            weight = self._checkpoint.read(name, (count, depth, width * halves), columns, axis=2)[expert].T
            bias = self._checkpoint.read(f"{name}_bias", (count, width * halves), columns, axis=1)[expert].float()
            weight, bias = (torch.cat([both[half::halves] for half in range(halves)]) for both in (weight, bias))
            return weight, bias

        size, split = spec.layers[layer].mlp_size, self._sharding.mlp(layer)
        up = read(names.expert_in[0], spec.hidden_size, size, split[self._rank], halves=2)
        columns, inputs, adds_bias = self._share_of_projection(split)
        weight, bias = read(names.expert_out, size, spec.hidden_size, columns, halves=1)
        down = self._kernels.pack(weight[:, inputs.start : inputs.stop], bias if adds_bias else None)
        return self._kernels.pack(*up, is_gated=True), down

    def _projection(self, name: str, split: Split, has_bias: bool) -> Matrix:
        """A matrix that writes to the residual stream. `split` is how the ranks divide the computing of its input."""
        columns, inputs, adds_bias = self._share_of_projection(split)
        part = _Part(name, self._spec.hidden_size, columns)
        return self._matrix([part], split[-1].stop, has_bias and adds_bias, inputs=inputs)

    def _share_of_projection(self, split: Split) -> tuple[range, range, bool]:
        """This rank's output columns and inputs, and whether it adds the bias, which must enter a sum only once."""
        if self._sharding.splits_rows:
            return range(self._spec.hidden_size), split[self._rank], self._rank == 0
        return self._sharding.hidden[self._rank], range(split[-1].stop), True

    def _matrix(
        self, parts: list[_Part], depth: int, has_bias: bool, is_gated: bool = False, inputs: range | None = None
    ) -> Matrix:
        own = slice(None) if inputs is None else slice(inputs.start, inputs.stop)
        weight = torch.cat([self._columns(part, depth)[:, own].to(self._kernels.device) for part in parts])
        bias = None
        if has_bias:
            bias = torch.cat([self._vector(f"{part.name}.bias", part.width, part.columns) for part in parts])
        return self._kernels.pack(weight, bias, is_gated)

    def _columns(self, part: _Part, depth: int) -> Tensor:
        if self._spec.names.is_transposed:
            return self._checkpoint.read(f"{part.name}.weight", (depth, part.width), part.columns, axis=1).T
        return self._checkpoint.read(f"{part.name}.weight", (part.width, depth), part.columns)

    def _table(self, name: str, length: int, run: range) -> Matrix:
        return self._kernels.pack(self._checkpoint.read(f"{name}.weight", (length, self._spec.hidden_size), run))

    def _norm(self, name: str, width: int | None = None) -> Norm:
        spec, width = self._spec, width or self._spec.hidden_size
        weight = self._vector(f"{name}.weight", width) + spec.norm_offset
        bias = self._vector(f"{name}.bias", width) if spec.has_layer_norms else None
        return Norm(weight, bias, spec.norm_epsilon, spec.has_layer_norms)

    def _vector(self, name: str, length: int, run: range | None = None) -> Tensor:
        return self._checkpoint.read(name, (length,), run).to(self._kernels.device, torch.float32, copy=True)


def _parts(prefix: str, names: Sequence[str], widths: list[int], runs: list[range]) -> list[_Part]:
    """Locate a range of columns in each of several matrices, which are stored separately or fused under one name."""
    if len(names) == len(widths):
        return [_Part(prefix + name, width, run) for name, width, run in zip(names, widths, runs, strict=True)]
    starts = accumulate(widths[:-1], initial=0)
    return [_Part(prefix + names[0], sum(widths), shifted(run, at)) for run, at in zip(runs, starts, strict=True)]
