"""The decoder: one rank's forward pass, as a list of ops over buffers that are allocated once."""

from collections.abc import Iterator
from typing import Generic

import torch
from torch import Tensor

from shardstep.engine.collectives.interface import Collectives
from shardstep.engine.kernels.interface import Batch, HeadLayout, Kernels, Matrix, Op
from shardstep.engine.model.sharding import Sharding, Split, scaled
from shardstep.engine.model.weights import LayerWeights, Weights


class Decoder(Generic[Matrix]):
    """A rank computes its own columns of each activation, and a gather then gives it the others'."""

    def __init__(
        self, weights: Weights[Matrix], sharding: Sharding, kernels: Kernels[Matrix], group: Collectives, batch: Batch
    ) -> None:
        self._weights = weights
        self._sharding = sharding
        self._kernels = kernels
        self._group = group
        self._batch = batch
        self._spec = spec = sharding.spec
        rows = len(batch.token_ids)
        self._hidden = group.allocate(rows, spec.hidden_size)
        self._attended = group.allocate(rows, spec.num_heads * spec.head_size)
        self._expanded = group.allocate(rows, spec.mlp_size)
        self._qkv = torch.empty(rows, (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_size)
        self._rotation = torch.empty(rows, 2 * len(spec.rotary.frequencies)) if spec.rotary else None

    def body(self, caches: list[Tensor], page_size: int) -> Iterator[Op]:
        """From the batch's tokens to their last hidden states."""
        yield from self._embed()
        for index, (layer, cache) in enumerate(zip(self._weights.layers, caches, strict=True)):
            yield from self._attention(index, layer, cache, page_size)
            yield from self._mlp(layer)

    def head(self, indices: Tensor, logits: Tensor) -> Iterator[Op]:
        """From the hidden states at `indices` to their logits."""
        kernels, weights, vocabulary = self._kernels, self._weights, self._sharding.vocabulary
        chosen = torch.empty(len(indices), self._spec.hidden_size)
        yield kernels.take_rows(self._hidden, indices, chosen)
        yield kernels.linear(chosen, weights.head, self._mine(logits, vocabulary), norm=weights.final_norm)
        yield from self._group.gather_columns(logits, vocabulary)

    def _embed(self) -> Iterator[Op]:
        kernels, group, batch, hidden = self._kernels, self._group, self._batch, self._hidden
        token_ids = self._sharding.vocabulary[group.rank]
        yield kernels.lookup(self._weights.embedding, batch.token_ids, token_ids.start, hidden)
        yield from group.gather_rows(hidden, batch.token_ids, token_ids)
        if (table := self._weights.position_embedding) is not None:
            positions = self._sharding.positions[group.rank]
            yield kernels.lookup(table, batch.positions, positions.start, hidden, accumulate=True)
            yield from group.gather_rows(hidden, batch.positions, positions)
        if self._spec.rotary and self._rotation is not None:
            yield kernels.rotary(batch.positions, self._spec.rotary, self._rotation)

    def _attention(self, index: int, layer: LayerWeights[Matrix], cache: Tensor, page_size: int) -> Iterator[Op]:
        kernels, size, heads = self._kernels, self._spec.head_size, self._sharding.heads(index)
        mine = heads[self._group.rank]
        layout = HeadLayout(len(mine.queries), len(mine.kv), size, page_size, self._spec.attention_scales[index])
        qkv = self._qkv[:, : (layout.num_heads + 2 * layout.num_kv_heads) * size]
        columns = [scaled(share.queries, size) for share in heads]
        yield kernels.linear(self._hidden, layer.qkv, qkv, norm=layer.attention_norm)
        yield kernels.attention(qkv, self._rotation, cache, self._batch, layout, self._mine(self._attended, columns))
        yield from self._group.gather_columns(self._attended, columns)
        yield from self._add_to_hidden(self._attended, layer.attention_out)

    def _mlp(self, layer: LayerWeights[Matrix]) -> Iterator[Op]:
        out = self._mine(self._expanded, self._sharding.mlp)
        yield self._kernels.linear(self._hidden, layer.mlp_in, out, layer.mlp_norm, self._spec.activation)
        yield from self._group.gather_columns(self._expanded, self._sharding.mlp)
        yield from self._add_to_hidden(self._expanded, layer.mlp_out)

    def _add_to_hidden(self, x: Tensor, matrix: Matrix) -> Iterator[Op]:
        yield self._kernels.linear(x, matrix, self._mine(self._hidden, self._sharding.hidden), accumulate=True)
        yield from self._group.gather_columns(self._hidden, self._sharding.hidden)

    def _mine(self, buffer: Tensor, split: Split) -> Tensor:
        columns = split[self._group.rank]
        return buffer[:, columns.start : columns.stop]
