"""The decoder: one rank's forward pass, as a list of ops over buffers that are allocated once."""

import math
from collections.abc import Iterator
from typing import Generic

import torch
from torch import Tensor

from shardstep.engine.cache import PagedCache
from shardstep.engine.collectives.interface import Collectives
from shardstep.engine.kernels.interface import AttentionLayer, Batch, CacheView, Kernels, Matrix, Norm, Op, Routes
from shardstep.engine.model.sharding import Sharding, Split, scaled
from shardstep.engine.model.spec import IDENTITY, Activation, Experts
from shardstep.engine.model.weights import AttentionWeights, MlpWeights, Weights


class Decoder(Generic[Matrix]):
    """A rank computes its own columns of each activation, and a gather then gives it the others'."""

    def __init__(
        self, weights: Weights[Matrix], sharding: Sharding, kernels: Kernels[Matrix], group: Collectives, rows: int
    ) -> None:
        self._weights = weights
        self._sharding = sharding
        self._kernels = kernels
        self._group = group
        self._spec = spec = sharding.spec
        self._rows = rows
        self._hidden = group.allocate(rows, spec.hidden_size)
        self._buffers: dict[object, Tensor] = {}
        rotaries = [layer.rotary for layer in spec.layers if layer.rotary]
        self._rotations = {rotary: self._buffer(rotary, 2 * len(rotary.frequencies)) for rotary in rotaries}
        self.layers = [self._describe_attention(index, pair[0]) for index, pair in enumerate(weights.layers)]

    def body(self, batch: Batch, cache: PagedCache) -> Iterator[Op]:
        """From the batch's tokens to their last hidden states."""
        yield from self._embed(batch)
        for rotary, rotation in self._rotations.items():
            yield self._kernels.rotary(batch.positions, rotary, rotation)
        for index, (attention, mlp) in enumerate(self._weights.layers):
            experts = self._spec.layers[index].experts
            yield from self._attention(index, attention, cache.view(index, batch))
            yield from self._experts(index, mlp, experts) if experts else self._mlp(index, mlp)

    def head(self, indices: Tensor, logits: Tensor) -> Iterator[Op]:
        """From the hidden states at `indices` to their logits."""
        kernels, weights, vocabulary = self._kernels, self._weights, self._sharding.vocabulary
        chosen = torch.empty(len(indices), self._spec.hidden_size)
        cap = Activation("soft_cap", self._spec.logit_soft_cap) if self._spec.logit_soft_cap else IDENTITY
        yield kernels.take_rows(self._hidden, indices, chosen)
        yield kernels.linear(chosen, weights.head, self._mine(logits, vocabulary), weights.final_norm, cap)
        yield from self._group.gather_columns(logits, vocabulary)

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

    def _attention(self, index: int, weights: AttentionWeights[Matrix], cache: CacheView) -> Iterator[Op]:
        spec, size, layer = self._spec, self._spec.head_size, self.layers[index]
        qkv = self._buffer("qkv", (layer.num_heads + 2 * layer.num_kv_heads) * size)
        attended = self._buffer("attended", spec.num_heads * size, is_gathered=True)
        columns = [scaled(share.queries, size) for share in self._sharding.heads(index)]
        yield self._kernels.linear(self._hidden, weights.qkv, qkv, weights.norm)
        yield self._kernels.attention(qkv, layer, cache, self._mine(attended, columns))
        yield from self._group.gather_columns(attended, columns)
        yield from self._add_to_hidden(attended, weights.out, weights.after_norm)

    def _mlp(self, index: int, weights: MlpWeights[Matrix]) -> Iterator[Op]:
        spec, columns = self._spec, self._sharding.mlp(index)
        expanded = self._buffer("expanded", spec.layers[index].mlp_size, is_gathered=True)
        mine = self._mine(expanded, columns)
        yield self._kernels.linear(self._hidden, weights.ins[0], mine, weights.norm, spec.activation)
        yield from self._group.gather_columns(expanded, columns)
        yield from self._add_to_hidden(expanded, weights.outs[0], weights.after_norm)

    def _experts(self, index: int, weights: MlpWeights[Matrix], experts: Experts) -> Iterator[Op]:
        """Every rank has its columns of every expert, so the load is even whichever experts a batch favours."""
        assert weights.router is not None
        kernels, spec, columns, count = self._kernels, self._spec, self._sharding.mlp(index), experts.per_token
        hidden = self._mine(self._hidden, self._sharding.hidden)
        scores = self._buffer("scores", experts.count)
        routes = Routes(self._buffer("experts", count).view(torch.int32), self._buffer("weights", count))
        expanded = self._buffer("expanded", count, spec.layers[index].mlp_size, is_gathered=True)
        reduced = self._buffer("reduced", count, hidden.shape[1])
        yield kernels.linear(self._hidden, weights.router, scores, weights.norm)
        yield kernels.route(scores, routes, experts.normalises)
        mine = self._mine(expanded, columns)
        yield kernels.expert_linear(self._hidden, weights.ins, routes, mine, weights.norm, spec.activation)
        yield from self._group.gather_columns(expanded, columns)
        yield kernels.expert_linear(expanded, weights.outs, routes, reduced)
        yield kernels.mix_routes(reduced, routes, hidden)
        yield from self._group.gather_columns(self._hidden, self._sharding.hidden)

    def _add_to_hidden(self, x: Tensor, matrix: Matrix, norm: Norm | None) -> Iterator[Op]:
        columns = self._sharding.hidden
        hidden = self._mine(self._hidden, columns)
        if norm is None:
            yield self._kernels.linear(x, matrix, hidden, accumulate=True)
        else:
            update = self._buffer("update", self._spec.hidden_size, is_gathered=True)
            yield self._kernels.linear(x, matrix, self._mine(update, columns))
            yield from self._group.gather_columns(update, columns)
            yield self._kernels.add_normalised(update, norm, columns[self._group.rank], hidden)
        yield from self._group.gather_columns(self._hidden, columns)

    def _buffer(self, role: object, *shape: int, is_gathered: bool = False) -> Tensor:
        """A row of `shape` for each token. All layers use the same memory for one role."""
        if (role, shape) not in self._buffers:
            allocate = self._group.allocate if is_gathered else torch.empty
            self._buffers[role, shape] = allocate(self._rows, math.prod(shape)).view(self._rows, *shape)
        return self._buffers[role, shape]

    def _mine(self, buffer: Tensor, split: Split) -> Tensor:
        columns = split[self._group.rank]
        return buffer[..., columns.start : columns.stop]
