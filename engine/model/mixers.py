"""The kinds of layer that carry information between tokens. Each writes this rank's heads to `out`."""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Generic

import torch
from torch import Tensor

from shardstep.engine.cache.paged import PagedCache
from shardstep.engine.kernels.interface import AttentionLayer, Batch, Latent, Matrix, Norm, Op, Routes
from shardstep.engine.model.layer_weights import AttentionWeights, DeltaWeights, LatentWeights, LayerWeights
from shardstep.engine.model.workspace import Workspace
from shardstep.engine.spec.layers import Attention, LatentAttention
from shardstep.engine.spec.model import Activation


class AttentionMixer(Generic[Matrix]):
    def __init__(
        self, space: Workspace[Matrix], index: int, spec: Attention, weights: AttentionWeights[Matrix]
    ) -> None:
        self._space, self._index, self._spec, self._weights = space, index, spec, weights
        heads = space.sharding.heads(index)[space.rank]
        self.layer = AttentionLayer(
            num_heads=len(heads.queries),
            num_kv_heads=len(heads.kv),
            head_size=spec.head_size,
            scale=spec.scale,
            window=spec.window,
            soft_cap=space.spec.attention_soft_cap,
            sinks=weights.sinks,
            query_key_norms=None if space.spec.normalises_across_heads else weights.query_key_norms,
            rotation=space.rotation(spec.rotary) if spec.rotary else None,
            value_norm=weights.value_norm,
            writes_cache=spec.cache_layer is None,
        )

    def mix(self, hidden: Tensor, norm: Norm | None, batch: Batch, cache: PagedCache, out: Tensor) -> Iterator[Op]:
        space, kernels, width = self._space, self._space.kernels, out.shape[1]
        widths = [width for width, _ in self._weights.qkv]
        projected = space.buffer("qkv", sum(widths), is_operand=True)
        for columns, (_, matrix) in zip(projected.split(widths, 1), self._weights.qkv, strict=True):
            yield from space.linear(hidden, matrix, columns, norm)
        gates, qkv = projected.tensor_split([width if self._spec.has_output_gate else 0], dim=1)
        if space.spec.normalises_across_heads:
            yield from self._normalise_across_heads(qkv)
        if space.spec.query_boost:
            yield kernels.multiply(qkv[:, :width], qkv[:, :width], gate=space.buffer("query_boost", 1))
        yield kernels.attention(qkv, self.layer, cache.view(space.sharding.cache_index(self._index), batch), out)
        if self._spec.has_output_gate:
            yield kernels.multiply(out, out, gate=gates, activation=Activation("sigmoid"))

    def _normalise_across_heads(self, qkv: Tensor) -> Iterator[Op]:
        """The ranks exchange each head's sum of squares, and add those up in one order at any `tp`."""
        space, size, norms = self._space, self._spec.head_size, self._weights.query_key_norms
        assert norms
        ranks = space.sharding.heads(self._index)
        edges = accumulate((len(heads.queries) + len(heads.kv) for heads in ranks), initial=0)
        split = [range(start, stop) for start, stop in pairwise(edges)]
        squares = space.buffer("squares", split[-1].stop, is_gathered=True)
        own, gather = space.collectives.gather_columns(squares, split)
        yield from [space.kernels.sum_squares(qkv[:, : own.shape[1] * size], own), *gather]
        query_columns, key_columns = dict[int, int](), dict[int, int]()  # Several ranks may have one KV head.
        for heads, columns in zip(ranks, split, strict=True):
            query_columns |= zip(heads.queries, columns, strict=False)
            key_columns |= zip(heads.kv, columns[len(heads.queries) :], strict=True)
        parts = qkv[:, : own.shape[1] * size].tensor_split([self.layer.num_heads * size], dim=1)
        for part, of_heads, norm in zip(parts, (query_columns, key_columns), norms, strict=True):
            listed = torch.tensor([*of_heads.values()], dtype=torch.int32, device=qkv.device)
            yield space.kernels.normalise_share(part, squares, listed, len(listed) * size, norm)


class LatentMixer(Generic[Matrix]):
    """Attention runs on the latents themselves, for prompts too, so that a token gets the same bits in any step.

    Each query is first carried into the latent's space, and only the weighted sum of latents is expanded to a value.
    Both are matmuls with a matrix for each head, which the kernels run as experts that every token is routed to.
    """

    def __init__(
        self, space: Workspace[Matrix], index: int, spec: LatentAttention, weights: LatentWeights[Matrix]
    ) -> None:
        self._space, self._index, self._spec, self._weights = space, index, spec, weights
        rank, size = spec.query_rank or 0, spec.latent_size + spec.rotary_size
        self._compressed = space.buffer("compressed", rank + size)
        self.layer = AttentionLayer(
            num_heads=len(weights.absorb_keys),
            num_kv_heads=1,
            head_size=size,
            scale=spec.scale,
            rotation=space.rotation(spec.rotary),
            latent=Latent(self._compressed[:, rank:], weights.latent_norm),
        )

    def mix(self, hidden: Tensor, norm: Norm | None, batch: Batch, cache: PagedCache, out: Tensor) -> Iterator[Op]:
        space, kernels, spec, weights = self._space, self._space.kernels, self._spec, self._weights
        count = self.layer.num_heads
        heads = space.buffer("heads", count).view(torch.int32).copy_(torch.arange(count))
        to_heads = Routes(heads, heads.view(torch.float32))  # A matmul does not read the weights of routes.
        queries = space.buffer("queries", count, spec.key_size + spec.rotary_size, is_operand=True)
        absorbed = space.buffer("absorbed", count, self.layer.head_size, is_operand=True)
        attended = space.buffer("attended", count, spec.latent_size, is_operand=True)
        values = space.buffer("values", count, spec.value_size, is_operand=True)
        yield from space.linear(hidden, weights.down, self._compressed, norm)
        if spec.query_rank:
            short = self._compressed[:, : spec.query_rank]
            yield from space.linear(short, weights.queries, queries.flatten(1), weights.query_norm)
        else:
            yield from space.linear(hidden, weights.queries, queries.flatten(1), norm)
        yield kernels.expert_linear(
            queries[:, :, : spec.key_size], weights.absorb_keys, to_heads, absorbed[:, :, : spec.latent_size]
        )
        yield kernels.multiply(queries[:, :, spec.key_size :], absorbed[:, :, spec.latent_size :])
        view = cache.view(space.sharding.cache_index(self._index), batch)
        yield kernels.attention(absorbed.flatten(1), self.layer, view, attended.flatten(1))
        if out.is_contiguous():
            yield kernels.expert_linear(attended, weights.expand_values, to_heads, out.view(values.shape))
        else:  # The heads of all tokens must be evenly spaced.
            yield kernels.expert_linear(attended, weights.expand_values, to_heads, values)
            yield kernels.multiply(values.flatten(1), out)


class DeltaMixer(Generic[Matrix]):
    def __init__(self, space: Workspace[Matrix], index: int, weights: DeltaWeights[Matrix]) -> None:
        self._space, self._index, self._weights = space, index, weights
        self.layer = weights.layer

    def mix(self, hidden: Tensor, norm: Norm | None, batch: Batch, cache: PagedCache, out: Tensor) -> Iterator[Op]:
        space, kernels, shape = self._space, self._space.kernels, self.layer.shape
        width = 2 * (shape.num_key_heads * shape.key_size + out.shape[1])
        inputs, rates = space.buffer("qkv", width, is_operand=True), space.buffer("rates", 2 * shape.num_value_heads)
        yield from space.linear(hidden, self._weights.inputs, inputs, norm)
        yield from space.linear(hidden, self._weights.rates, rates, norm)
        state = cache.view_state(space.sharding.cache_index(self._index), batch)
        yield kernels.delta_net(inputs, rates, self.layer, state, out)


def make_mixer(
    space: Workspace[Matrix], index: int, layer: LayerWeights[Matrix]
) -> AttentionMixer[Matrix] | LatentMixer[Matrix] | DeltaMixer[Matrix]:
    spec, weights = space.spec.layers[index].mixer, layer.mixer
    if isinstance(spec, Attention) and isinstance(weights, AttentionWeights):
        return AttentionMixer(space, index, spec, weights)
    if isinstance(spec, LatentAttention) and isinstance(weights, LatentWeights):
        return LatentMixer(space, index, spec, weights)
    assert isinstance(weights, DeltaWeights)
    return DeltaMixer(space, index, weights)
