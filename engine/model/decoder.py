"""The decoder: one rank's forward pass, as a list of ops over buffers that are allocated once."""

import math
from collections.abc import Iterator
from typing import Generic

import torch
from torch import Tensor

from shardstep.engine.cache.paged import PagedCache
from shardstep.engine.collectives.interface import Collectives, Solo
from shardstep.engine.kernels.interface import AttentionLayer, Batch, CacheView, Kernels, Matrix, Norm, Op, Routes
from shardstep.engine.model.weights import AttentionWeights, MlpWeights, Weights
from shardstep.engine.spec.model import IDENTITY, Activation, Experts
from shardstep.engine.spec.sharding import Split, scaled


class Decoder(Generic[Matrix]):
    """A rank computes its own columns of each activation, and a gather then gives it the others'."""

    def __init__(self, weights: Weights[Matrix], kernels: Kernels[Matrix], group: Collectives, rows: int) -> None:
        self._weights = weights
        self._sharding = weights.sharding
        self._kernels = kernels
        self._group = group
        self._spec = spec = weights.sharding.spec
        self._rows = rows
        self._hidden = group.allocate(rows, spec.hidden_size)
        self._attended = group.allocate(rows, spec.num_heads * spec.head_size, kernels.operand_dtype)
        self._buffers: dict[object, Tensor] = {}
        rotaries = [layer.rotary for layer in spec.layers if layer.rotary]
        self._rotations = {rotary: self._buffer(rotary, 2 * len(rotary.frequencies)) for rotary in rotaries}
        self.layers = [self._describe_attention(index, pair[0]) for index, pair in enumerate(weights.layers)]

    def body(self, batch: Batch, cache: PagedCache) -> Iterator[Op]:
        """From the batch's tokens up to the last layer's attention."""
        yield from self._embed(batch)
        for rotary, rotation in self._rotations.items():
            yield self._kernels.rotary(batch.positions, rotary, rotation)
        for index in range(len(self.layers)):
            yield from self._attend(index, cache.view(index, batch))
            if index < len(self.layers) - 1:
                yield from self._finish_layer(index, self._attended, self._hidden)

    def head(self, indices: Tensor, logits: Tensor) -> Iterator[Op]:
        """The rest, for the tokens at `indices` alone: no later layer reads the others."""
        kernels, weights, sharding = self._kernels, self._weights, self._sharding
        attended = self._attended.new_empty(len(indices), self._attended.shape[1])
        hidden = self._group.allocate(len(indices), self._spec.hidden_size)
        cap = Activation("soft_cap", self._spec.logit_soft_cap) if self._spec.logit_soft_cap else IDENTITY
        yield kernels.take_rows(self._attended, indices, attended)
        yield kernels.take_rows(self._mine(self._hidden, sharding.hidden), indices, self._mine(hidden, sharding.hidden))
        yield from self._finish_layer(len(self.layers) - 1, attended, hidden)
        yield kernels.linear(hidden, weights.head, self._mine(logits, sharding.vocabulary), weights.final_norm, cap)
        yield from self._group.gather_columns(logits, sharding.vocabulary)

    def _embed(self, batch: Batch) -> Iterator[Op]:
        kernels, group, weights, hidden = self._kernels, self._group, self._weights, self._hidden
        token_ids = self._sharding.vocabulary[group.rank]
        yield kernels.lookup(weights.embedding, batch.token_ids, token_ids.start, hidden, self._spec.embedding_scale)
        yield from group.gather_rows(hidden, batch.token_ids, token_ids)
        if weights.position_embedding is not None:
            positions = self._sharding.positions[group.rank]
            yield kernels.lookup(weights.position_embedding, batch.positions, positions.start, hidden, accumulate=True)
            yield from group.gather_rows(hidden, batch.positions, positions)

    def _describe_attention(self, index: int, weights: AttentionWeights[Matrix]) -> AttentionLayer:
        layer, heads = self._spec.layers[index], self._sharding.heads(index)[self._group.rank]
        return AttentionLayer(
            num_heads=len(heads.queries),
            num_kv_heads=len(heads.kv),
            head_size=self._spec.head_size,
            scale=layer.attention_scale,
            window=layer.window,
            soft_cap=self._spec.attention_soft_cap,
            sinks=weights.sinks,
            query_key_norms=weights.query_key_norms,
            rotation=self._rotations[layer.rotary] if layer.rotary else None,
        )

    def _attend(self, index: int, cache: CacheView) -> Iterator[Op]:
        layer, (weights, _) = self.layers[index], self._weights.layers[index]
        qkv = self._buffer("qkv", (layer.num_heads + 2 * layer.num_kv_heads) * layer.head_size, is_operand=True)
        columns = [scaled(share.queries, layer.head_size) for share in self._sharding.heads(index)]
        yield self._kernels.linear(self._hidden, weights.qkv, qkv, weights.norm)
        yield self._kernels.attention(qkv, layer, cache, self._mine(self._attended, columns))
        yield from self._group.gather_columns(self._attended, columns)

    def _finish_layer(self, index: int, attended: Tensor, hidden: Tensor) -> Iterator[Op]:
        (attention, mlp), experts = self._weights.layers[index], self._spec.layers[index].experts
        yield from self._add(attended, attention.out, attention.after_norm, hidden)
        yield from self._experts(index, mlp, experts, hidden) if experts else self._mlp(index, mlp, hidden)

    def _mlp(self, index: int, weights: MlpWeights[Matrix], hidden: Tensor) -> Iterator[Op]:
        spec, columns = self._spec, self._sharding.mlp(index)
        expanded = self._buffer("expanded", spec.layers[index].mlp_size, is_gathered=True, is_operand=True)
        yield self._kernels.linear(hidden, weights.ins[0], self._mine(expanded, columns), weights.norm, spec.activation)
        yield from self._group.gather_columns(expanded, columns)
        yield from self._add(expanded, weights.outs[0], weights.after_norm, hidden)

    def _experts(self, index: int, weights: MlpWeights[Matrix], experts: Experts, hidden: Tensor) -> Iterator[Op]:
        """Every rank has its columns of every expert, so the load is even whichever experts a batch favours."""
        assert weights.router is not None
        kernels, spec, columns, count = self._kernels, self._spec, self._sharding.mlp(index), experts.per_token
        scores = self._buffer("scores", experts.count)
        routes = Routes(self._buffer("experts", count).view(torch.int32), self._buffer("weights", count))
        expanded = self._buffer("expanded", count, spec.layers[index].mlp_size, is_gathered=True, is_operand=True)
        reduced = self._buffer("reduced", count, len(self._sharding.hidden[self._group.rank]))
        yield kernels.linear(hidden, weights.router, scores, weights.norm)
        yield kernels.route(scores, routes, experts.normalises)
        mine = self._mine(expanded, columns)
        yield kernels.expert_linear(hidden, weights.ins, routes, mine, weights.norm, spec.activation)
        yield from self._group.gather_columns(expanded, columns)
        yield kernels.expert_linear(expanded, weights.outs, routes, reduced)
        yield kernels.mix_routes(reduced, routes, self._mine(hidden, self._sharding.hidden))
        yield from self._group.gather_columns(hidden, self._sharding.hidden)

    def _add(self, x: Tensor, matrix: Matrix, norm: Norm | None, hidden: Tensor) -> Iterator[Op]:
        """hidden += norm(x @ matrix)"""
        columns = self._sharding.hidden
        if norm is None:
            yield self._kernels.linear(x, matrix, self._mine(hidden, columns), accumulate=True)
        else:
            update = self._buffer("update", self._spec.hidden_size, is_gathered=True)
            yield self._kernels.linear(x, matrix, self._mine(update, columns))
            yield from self._group.gather_columns(update, columns)
            yield self._kernels.add_normalised(update, norm, columns[self._group.rank], self._mine(hidden, columns))
        yield from self._group.gather_columns(hidden, columns)

    def _buffer(self, role: object, *shape: int, is_gathered: bool = False, is_operand: bool = False) -> Tensor:
        """A row of `shape` for each token. All layers use the same memory for one role."""
        if (role, shape) not in self._buffers:
            allocate = (self._group if is_gathered else Solo(self._kernels.device)).allocate
            dtype = self._kernels.operand_dtype if is_operand else torch.float32
            self._buffers[role, shape] = allocate(self._rows, math.prod(shape), dtype).view(self._rows, *shape)
        return self._buffers[role, shape]

    def _mine(self, buffer: Tensor, split: Split) -> Tensor:
        columns = split[self._group.rank]
        return buffer[..., columns.start : columns.stop]
