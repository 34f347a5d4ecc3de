"""The decoder: one rank's forward pass, as a list of ops over buffers that are allocated once."""

import math
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from shardstep.engine.cache.paged import PagedCache
from shardstep.engine.collectives.distributed import Distributed
from shardstep.engine.collectives.interface import Collectives, Solo
from shardstep.engine.kernels.interface import AttentionLayer, Batch, CacheView, Kernels, Matrix, Norm, Op, Routes
from shardstep.engine.model.gathers import add_gathers
from shardstep.engine.model.weights import AttentionWeights, MlpWeights, Weights
from shardstep.engine.spec.model import IDENTITY, Activation, Experts
from shardstep.engine.spec.sharding import Split


class _Operand(NamedTuple):
    """The activation between a pair of matrices."""

    own: Tensor
    """Where this rank writes its columns."""
    gather: list[Op]
    read: Tensor
    """What the second matrix reads: all the columns or, if that matrix is split by rows, this rank's own."""


class Decoder(Generic[Matrix]):
    """One decoder serves both styles of spec/sharding.py.

    They differ in `_operand`, and in how a projection reaches the residual stream. Either each rank adds to its own
    columns of the stream, which are then gathered. Or the ranks put the whole update together, by an all-reduce or a
    gather, and each adds it to its own copy of the stream. An update can travel in 16 bits, and the stream cannot.
    """

    def __init__(
        self, weights: Weights[Matrix], kernels: Kernels[Matrix], collectives: Collectives, rows: int, is_exact: bool
    ) -> None:
        self._weights = weights
        self._sharding = weights.sharding
        self._kernels = add_gathers(kernels, weights.sharding.spec)
        self._collectives = collectives
        self._spec = spec = weights.sharding.spec
        self._rows = rows
        # Exact results must round an update in the same way at every tp, and so also at tp=1.
        self._sends_updates = self._sharding.splits_rows or (is_exact and kernels.operand_dtype != torch.float32)
        self._hidden = collectives.allocate(rows, spec.hidden_size)
        self._buffers: dict[object, Tensor] = {}
        rotaries = [layer.rotary for layer in spec.layers if layer.rotary]
        self._rotations = {rotary: self._buffer(rotary, 2 * len(rotary.frequencies)) for rotary in rotaries}
        self.layers = [self._describe_attention(index, pair[0]) for index, pair in enumerate(weights.layers)]
        self.vocabulary = self._sharding.vocabulary

    def body(self, batch: Batch, cache: PagedCache) -> Iterator[Op]:
        """The ops from the embedding up to the last layer's attention, which every token needs."""
        yield from self._embed(batch)
        for rotary, rotation in self._rotations.items():
            yield self._kernels.rotary(batch.positions, rotary, rotation)
        for index in range(len(self.layers)):
            yield from self._attend(index, cache.view(index, batch))
            if index < len(self.layers) - 1:
                yield from self._finish_layer(index, self._attention_out(index).read, self._hidden)

    def head(self, indices: Tensor, logits: Tensor) -> Iterator[Op]:
        """The rest of the last layer and the LM head, only for the tokens at `indices`. Nothing reads the others."""
        kernels, weights, last = self._kernels, self._weights, len(self.layers) - 1
        of_all_tokens = self._attention_out(last).read
        attention_out = of_all_tokens.new_empty(len(indices), of_all_tokens.shape[1])
        hidden = self._collectives.allocate(len(indices), self._spec.hidden_size)
        cap = Activation("soft_cap", self._spec.logit_soft_cap) if self._spec.logit_soft_cap else IDENTITY
        yield kernels.take_rows(of_all_tokens, indices, attention_out)
        yield kernels.take_rows(self._updated_part(self._hidden), indices, self._updated_part(hidden))
        yield from self._finish_layer(last, attention_out, hidden)
        yield kernels.linear(hidden, weights.head, logits, weights.final_norm, cap)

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
        out = self._attention_out(index)
        for columns, (_, matrix) in zip(qkv.split([width for width, _ in weights.qkv], 1), weights.qkv, strict=True):
            yield self._kernels.linear(self._hidden, matrix, columns, weights.norm)
        yield self._kernels.attention(qkv, layer, cache, out.own)
        yield from out.gather

    def _attention_out(self, index: int) -> _Operand:
        return self._operand("attention", self._sharding.attention(index))

    def _finish_layer(self, index: int, attention_out: Tensor, hidden: Tensor) -> Iterator[Op]:
        (attention, mlp), experts = self._weights.layers[index], self._spec.layers[index].experts
        yield from self._add_residual(attention_out, attention.out, attention.after_norm, hidden)
        yield from self._experts(index, mlp, experts, hidden) if experts else self._mlp(index, mlp, hidden)

    def _mlp(self, index: int, weights: MlpWeights[Matrix], hidden: Tensor) -> Iterator[Op]:
        intermediate = self._operand("intermediate", self._sharding.mlp(index))
        yield self._kernels.linear(hidden, weights.up[0], intermediate.own, weights.norm, self._spec.activation)
        yield from intermediate.gather
        yield from self._add_residual(intermediate.read, weights.down[0], weights.after_norm, hidden)

    def _experts(self, index: int, weights: MlpWeights[Matrix], experts: Experts, hidden: Tensor) -> Iterator[Op]:
        """Every rank has a share of every expert, so the load is even whichever experts a batch favours."""
        assert weights.router is not None
        kernels, sharding, count = self._kernels, self._sharding, experts.per_token
        scores = self._buffer("scores", experts.count)
        routes = Routes(self._buffer("experts", count).view(torch.int32), self._buffer("weights", count))
        intermediate = self._operand("intermediate", sharding.mlp(index), count)
        width = self._spec.hidden_size if sharding.splits_rows else len(sharding.hidden[self._collectives.rank])
        expert_out = self._buffer("expert_out", count, width, is_operand=sharding.splits_rows)
        yield kernels.linear(hidden, weights.router, scores, weights.norm)
        yield kernels.route(scores, routes, experts.normalises)
        yield kernels.expert_linear(hidden, weights.up, routes, intermediate.own, weights.norm, self._spec.activation)
        yield from intermediate.gather
        yield kernels.expert_linear(intermediate.read, weights.down, routes, expert_out)
        if self._sends_updates:
            yield from self._add_update(lambda out: [_clear(out), kernels.mix_routes(expert_out, routes, out)], hidden)
        else:
            yield kernels.mix_routes(expert_out, routes, self._updated_part(hidden))
            yield from self._gather_hidden(hidden)

    def _add_residual(self, x: Tensor, matrix: Matrix, norm: Norm | None, hidden: Tensor) -> Iterator[Op]:
        """hidden += norm(x @ matrix)"""
        if self._sends_updates or norm:
            yield from self._add_update(lambda out: [self._kernels.linear(x, matrix, out)], hidden, norm)
        else:
            yield self._kernels.linear(x, matrix, self._updated_part(hidden), accumulate=True)
            yield from self._gather_hidden(hidden)

    def _add_update(
        self, write: Callable[[Tensor], list[Op]], hidden: Tensor, norm: Norm | None = None
    ) -> Iterator[Op]:
        """hidden += norm(update), where `write` gives the ops that write this rank's part of the update."""
        collectives, split = self._collectives, self._sharding.hidden
        update = self._buffer("update", self._spec.hidden_size, is_gathered=True, is_operand=self._sends_updates)
        if self._sharding.splits_rows:
            assert isinstance(collectives, Distributed)
            yield from [*write(update), collectives.all_reduce(update)]
        else:
            own, gather = collectives.gather_columns(update, split)
            yield from [*write(own), *gather]
        columns = range(self._spec.hidden_size) if self._sends_updates else split[collectives.rank]
        part = self._updated_part(hidden)
        yield self._kernels.add_normalised(update, norm, columns, part) if norm else _add(update, part)
        if not self._sends_updates:
            yield from self._gather_hidden(hidden)

    def _operand(self, role: str, split: Split, *leading: int) -> _Operand:
        if self._sharding.splits_rows:
            own = self._buffer(role, *leading, len(split[self._collectives.rank]), is_operand=True)
            return _Operand(own, [], own)
        whole = self._buffer(role, *leading, split[-1].stop, is_gathered=True, is_operand=True)
        return _Operand(*self._collectives.gather_columns(whole, split), whole)

    def _updated_part(self, hidden: Tensor) -> Tensor:
        """The columns of the residual stream that this rank adds to."""
        columns = self._sharding.hidden[self._collectives.rank]
        return hidden if self._sends_updates else hidden[:, columns.start : columns.stop]

    def _gather_hidden(self, hidden: Tensor) -> list[Op]:
        return self._collectives.gather_columns(hidden, self._sharding.hidden, self._updated_part(hidden)).ops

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


def _add(x: Tensor, out: Tensor) -> Op:
    def run(rows: int) -> None:
        out[:rows].add_(x[:rows])

    return run


def _clear(out: Tensor) -> Op:
    def run(rows: int) -> None:
        out[:rows].zero_()

    return run
