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

    def __init__(self, weights: Weights[Matrix], kernels: Kernels[Matrix], collectives: Collectives, rows: int) -> None:
        self._weights = weights
        self._sharding = weights.sharding
        self._kernels = kernels
        self._collectives = collectives
        self._spec = spec = weights.sharding.spec
        self._rows = rows
        self._hidden = collectives.allocate(rows, spec.hidden_size)
        self._attention_out = collectives.allocate(rows, spec.num_heads * spec.head_size, kernels.operand_dtype)
        self._buffers: dict[object, Tensor] = {}
        rotaries = [layer.rotary for layer in spec.layers if layer.rotary]
        self._rotations = {rotary: self._buffer(rotary, 2 * len(rotary.frequencies)) for rotary in rotaries}
        self.layers = [self._describe_attention(index, pair[0]) for index, pair in enumerate(weights.layers)]

    def body(self, batch: Batch, cache: PagedCache) -> Iterator[Op]:
        """The ops from the embedding up to the last layer's attention, which every token needs."""
        yield from self._embed(batch)
        for rotary, rotation in self._rotations.items():
            yield self._kernels.rotary(batch.positions, rotary, rotation)
        for index in range(len(self.layers)):
            yield from self._attend(index, cache.view(index, batch))
            if index < len(self.layers) - 1:
                yield from self._finish_layer(index, self._attention_out, self._hidden)

    def head(self, indices: Tensor, logits: Tensor) -> Iterator[Op]:
        """The rest of the last layer and the LM head, only for the tokens at `indices`. Nothing reads the others."""
        kernels, weights, sharding = self._kernels, self._weights, self._sharding
        attention_out = self._attention_out.new_empty(len(indices), self._attention_out.shape[1])
        hidden = self._collectives.allocate(len(indices), self._spec.hidden_size)
        cap = Activation("soft_cap", self._spec.logit_soft_cap) if self._spec.logit_soft_cap else IDENTITY
        yield kernels.take_rows(self._attention_out, indices, attention_out)
        yield kernels.take_rows(
            self._own_columns(self._hidden, sharding.hidden), indices, self._own_columns(hidden, sharding.hidden)
        )
        yield from self._finish_layer(len(self.layers) - 1, attention_out, hidden)
        yield kernels.linear(
            hidden, weights.head, self._own_columns(logits, sharding.vocabulary), weights.final_norm, cap
        )
        yield from self._collectives.gather_columns(logits, sharding.vocabulary)

    def _embed(self, batch: Batch) -> Iterator[Op]:
        kernels, collectives, weights, hidden = self._kernels, self._collectives, self._weights, self._hidden
        token_ids = self._sharding.vocabulary[collectives.rank]
        yield kernels.lookup(weights.embedding, batch.token_ids, token_ids.start, hidden, self._spec.embedding_scale)
        yield from collectives.gather_rows(hidden, batch.token_ids, token_ids)
        if weights.position_embedding is not None:
            positions = self._sharding.positions[collectives.rank]
            yield kernels.lookup(weights.position_embedding, batch.positions, positions.start, hidden, accumulate=True)
            yield from collectives.gather_rows(hidden, batch.positions, positions)

    def _describe_attention(self, index: int, weights: AttentionWeights[Matrix]) -> AttentionLayer:
        layer, heads = self._spec.layers[index], self._sharding.heads(index)[self._collectives.rank]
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
        yield self._kernels.attention(qkv, layer, cache, self._own_columns(self._attention_out, columns))
        yield from self._collectives.gather_columns(self._attention_out, columns)

    def _finish_layer(self, index: int, attention_out: Tensor, hidden: Tensor) -> Iterator[Op]:
        (attention, mlp), experts = self._weights.layers[index], self._spec.layers[index].experts
        yield from self._add_residual(attention_out, attention.out, attention.after_norm, hidden)
        yield from self._experts(index, mlp, experts, hidden) if experts else self._mlp(index, mlp, hidden)

    def _mlp(self, index: int, weights: MlpWeights[Matrix], hidden: Tensor) -> Iterator[Op]:
        spec, columns = self._spec, self._sharding.mlp(index)
        intermediate = self._buffer("intermediate", spec.layers[index].mlp_size, is_gathered=True, is_operand=True)
        yield self._kernels.linear(
            hidden, weights.up[0], self._own_columns(intermediate, columns), weights.norm, spec.activation
        )
        yield from self._collectives.gather_columns(intermediate, columns)
        yield from self._add_residual(intermediate, weights.down[0], weights.after_norm, hidden)

    def _experts(self, index: int, weights: MlpWeights[Matrix], experts: Experts, hidden: Tensor) -> Iterator[Op]:
        """Every rank has its columns of every expert, so the load is even whichever experts a batch favours."""
        assert weights.router is not None
        kernels, spec, columns, count = self._kernels, self._spec, self._sharding.mlp(index), experts.per_token
        scores = self._buffer("scores", experts.count)
        routes = Routes(self._buffer("experts", count).view(torch.int32), self._buffer("weights", count))
        intermediate = self._buffer(
            "intermediate", count, spec.layers[index].mlp_size, is_gathered=True, is_operand=True
        )
        expert_out = self._buffer("expert_out", count, len(self._sharding.hidden[self._collectives.rank]))
        yield kernels.linear(hidden, weights.router, scores, weights.norm)
        yield kernels.route(scores, routes, experts.normalises)
        own_intermediate = self._own_columns(intermediate, columns)
        yield kernels.expert_linear(hidden, weights.up, routes, own_intermediate, weights.norm, spec.activation)
        yield from self._collectives.gather_columns(intermediate, columns)
        yield kernels.expert_linear(intermediate, weights.down, routes, expert_out)
        yield kernels.mix_routes(expert_out, routes, self._own_columns(hidden, self._sharding.hidden))
        yield from self._collectives.gather_columns(hidden, self._sharding.hidden)

    def _add_residual(self, x: Tensor, matrix: Matrix, norm: Norm | None, hidden: Tensor) -> Iterator[Op]:
        """hidden += norm(x @ matrix)"""
        columns = self._sharding.hidden
        if norm is None:
            yield self._kernels.linear(x, matrix, self._own_columns(hidden, columns), accumulate=True)
        else:
            update = self._buffer("update", self._spec.hidden_size, is_gathered=True)
            yield self._kernels.linear(x, matrix, self._own_columns(update, columns))
            yield from self._collectives.gather_columns(update, columns)
            yield self._kernels.add_normalised(
                update, norm, columns[self._collectives.rank], self._own_columns(hidden, columns)
            )
        yield from self._collectives.gather_columns(hidden, columns)

    def _buffer(self, role: object, *shape: int, is_gathered: bool = False, is_operand: bool = False) -> Tensor:
        """A buffer of [token, *shape].

        All layers share one buffer for each role and shape. `is_operand` gives it the dtype in which the kernels take a
        matmul's inputs.
        """
        if (role, shape) not in self._buffers:
            allocate = (self._collectives if is_gathered else Solo(self._kernels.device)).allocate
            dtype = self._kernels.operand_dtype if is_operand else torch.float32
            self._buffers[role, shape] = allocate(self._rows, math.prod(shape), dtype).view(self._rows, *shape)
        return self._buffers[role, shape]

    def _own_columns(self, buffer: Tensor, split: Split) -> Tensor:
        columns = split[self._collectives.rank]
        return buffer[..., columns.start : columns.stop]
