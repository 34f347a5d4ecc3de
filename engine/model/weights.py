"""One rank's slices of a checkpoint, in the form its kernels want."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from shardstep.engine.kernels.interface import Kernels, Matrix, Norm
from shardstep.engine.model.checkpoint import Checkpoint
from shardstep.engine.model.sharding import Sharding, scaled, shifted


@dataclass(frozen=True)
class LayerWeights(Generic[Matrix]):
    attention_norm: Norm
    qkv: Matrix
    attention_out: Matrix
    mlp_norm: Norm
    mlp_in: Matrix
    mlp_out: Matrix


@dataclass(frozen=True)
class Weights(Generic[Matrix]):
    embedding: Matrix
    position_embedding: Matrix | None
    layers: list[LayerWeights[Matrix]]
    final_norm: Norm
    head: Matrix


class _Part(NamedTuple):
    """Some of the output columns of a stored matrix."""

    name: str
    width: int
    columns: range


class WeightLoader(Generic[Matrix]):
    def __init__(self, paths: Sequence[str], sharding: Sharding, rank: int, kernels: Kernels[Matrix]) -> None:
        self._spec = sharding.spec
        self._checkpoint = Checkpoint(paths, self._spec.names.prefix)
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
            embedding=embedding,
            position_embedding=self._table(position_name, spec.max_positions, positions) if position_name else None,
            layers=[self._layer(index) for index in range(spec.num_layers)],
            final_norm=self._norm(names.final_norm),
            head=embedding if spec.has_tied_head else self._table(names.head, spec.vocab_size, vocabulary),
        )

    def _layer(self, index: int) -> LayerWeights[Matrix]:
        spec, names = self._spec, self._spec.names
        prefix = names.layer.format(index)
        hidden, mlp = self._sharding.hidden[self._rank], self._sharding.mlp[self._rank]
        attention_out = [_Part(prefix + names.attention_out, spec.hidden_size, hidden)]
        mlp_in = [_Part(prefix + name, spec.mlp_size, mlp) for name in names.mlp_in]
        mlp_out = [_Part(prefix + names.mlp_out, spec.hidden_size, hidden)]
        return LayerWeights(
            attention_norm=self._norm(prefix + names.attention_norm),
            qkv=self._matrix(self._qkv_parts(index, prefix), spec.hidden_size, spec.has_attention_bias),
            attention_out=self._matrix(attention_out, spec.num_heads * spec.head_size, spec.has_attention_bias),
            mlp_norm=self._norm(prefix + names.mlp_norm),
            mlp_in=self._matrix(mlp_in, spec.hidden_size, spec.has_mlp_bias, is_gated=len(mlp_in) == 2),
            mlp_out=self._matrix(mlp_out, spec.mlp_size, spec.has_mlp_bias),
        )

    def _qkv_parts(self, index: int, prefix: str) -> list[_Part]:
        spec, heads = self._spec, self._sharding.heads(index)[self._rank]
        widths = [count * spec.head_size for count in (spec.num_heads, spec.num_kv_heads, spec.num_kv_heads)]
        runs = [scaled(run, spec.head_size) for run in (heads.queries, heads.kv, heads.kv)]
        if len(spec.names.qkv) == 3:
            return [_Part(prefix + name, widths[i], runs[i]) for i, name in enumerate(spec.names.qkv)]
        return [_Part(prefix + spec.names.qkv[0], sum(widths), shifted(runs[i], sum(widths[:i]))) for i in range(3)]

    def _matrix(self, parts: list[_Part], depth: int, has_bias: bool, is_gated: bool = False) -> Matrix:
        weight = torch.cat([self._columns(part, depth) for part in parts])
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

    def _norm(self, name: str) -> Norm:
        spec = self._spec
        bias = self._vector(f"{name}.bias", spec.hidden_size) if spec.norm == "layer" else None
        return Norm(self._vector(f"{name}.weight", spec.hidden_size), bias, spec.norm_epsilon, spec.norm == "layer")

    def _vector(self, name: str, length: int, run: range | None = None) -> Tensor:
        return self._checkpoint.read(name, (length,), run).to(torch.float32, copy=True)
