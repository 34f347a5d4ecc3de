"""The decoder: one rank's forward pass, as a list of ops over buffers that are allocated once."""

from collections.abc import Iterator
from typing import Generic

import torch
from torch import Tensor

from shardstep.engine.cache.paged import PagedCache
from shardstep.engine.collectives.interface import Collectives
from shardstep.engine.kernels.interface import Batch, Kernels, Matrix, Norm, Op
from shardstep.engine.model.adapters import Adapting
from shardstep.engine.model.gathers import add_gathers
from shardstep.engine.model.layer_weights import MlpWeights, MtpInput, Weights
from shardstep.engine.model.mixers import make_mixer
from shardstep.engine.model.mlps import feed_forward
from shardstep.engine.model.workspace import Operand, Workspace
from shardstep.engine.spec.model import IDENTITY, Activation


class Decoder(Generic[Matrix]):
    def __init__(
        self,
        weights: Weights[Matrix],
        kernels: Kernels[Matrix],
        collectives: Collectives,
        rows: int,
        is_exact: bool,
        keeps_output: bool = False,
    ) -> None:
        """With `keeps_output`, `output` gets every token's normalised last state, as an MTP layer needs."""
        self._weights, self.spec = weights, weights.sharding.spec
        self._kernels = add_gathers(kernels, self.spec)
        self._space = Workspace(weights.sharding, self._kernels, collectives, rows, is_exact)
        self._hidden = collectives.allocate(rows, self.spec.hidden_size)
        self._last_hidden: dict[int, Tensor] = {}  # For the rows whose logits are wanted, by their number.
        self._mixers = [make_mixer(self._space, index, layer) for index, layer in enumerate(weights.layers)]
        self.output = self._space.buffer("output", self.spec.hidden_size) if keeps_output else None
        self.mtp_input = self._space.buffer("mtp_input", self.spec.hidden_size) if weights.mtp_input else None
        self.layers = [mixer.layer for mixer in self._mixers]
        self.vocabulary = weights.sharding.vocabulary

    def body(self, batch: Batch, cache: PagedCache, adapting: Adapting[Matrix] | None = None) -> Iterator[Op]:
        """The ops from the embedding up to the last layer's mixer, which every token needs."""
        self._space.adapting = adapting
        yield from self._embed(batch)
        yield from self._prepare_positions(batch)
        for index, (mixer, weights) in enumerate(zip(self._mixers, self._weights.layers, strict=True)):
            mixed = self._mixed(index)
            yield from mixer.mix(self._hidden, weights.mixer_norm, batch, cache, mixed.own)
            yield from mixed.gather
            if index < len(self.layers) - 1 or self.output is not None:
                yield from self._finish_layer(index, self._hidden, mixed.read, *self._layer_embedding(index))
        if self.output is not None:
            yield from self._normalise(self._hidden, self._weights.final_norm, self.output)

    def head(self, indices: Tensor, logits: Tensor, adapting: Adapting[Matrix] | None = None) -> Iterator[Op]:
        """The rest of the last layer and the LM head, only for the tokens at `indices`. Nothing reads the others."""
        kernels, space, spec, last = self._kernels, self._space, self.spec, len(self.layers) - 1
        if self.output is None:
            if len(indices) not in self._last_hidden:
                self._last_hidden[len(indices)] = space.collectives.allocate(len(indices), spec.hidden_size)
            hidden, inputs = self._last_hidden[len(indices)], []
            space.adapting = adapting and adapting._replace(rows=adapting.rows.new_zeros(len(indices), 1))
            if adapting and space.adapting:
                yield kernels.take_rows(adapting.rows, indices, space.adapting.rows)
            yield kernels.take_rows(space.updated_part(self._hidden), indices, space.updated_part(hidden))
            for of_all_tokens in (self._mixed(last).read, *self._layer_embedding(last)):
                inputs.append(of_all_tokens.new_empty(len(indices), of_all_tokens.shape[1]))
                yield kernels.take_rows(of_all_tokens, indices, inputs[-1])
            yield from self._finish_layer(last, hidden, *inputs)
        else:
            hidden = self._hidden.new_empty(len(indices), spec.hidden_size)
            yield kernels.take_rows(self._hidden, indices, hidden)
        activation = IDENTITY if spec.logit_scale == 1 else Activation("scaled", slope=spec.logit_scale)
        activation = Activation("soft_cap", spec.logit_soft_cap) if spec.logit_soft_cap else activation
        yield kernels.linear(hidden, self._weights.head, logits, self._weights.final_norm, activation)

    def _embed(self, batch: Batch) -> Iterator[Op]:
        kernels, space, weights, hidden = self._kernels, self._space, self._weights, self._hidden
        collectives, token_ids = space.collectives, self.vocabulary[space.rank]
        hidden = space.buffer("embedded", self.spec.hidden_size, is_gathered=True) if weights.mtp_input else hidden
        yield kernels.lookup(weights.embedding, batch.token_ids, token_ids.start, hidden, self.spec.embedding_scale)
        yield from collectives.gather_rows(hidden, batch.token_ids, token_ids)
        if weights.mtp_input:
            yield from self._join_mtp_input(weights.mtp_input, hidden)
        if weights.position_embedding is not None:
            positions = space.sharding.positions[space.rank]
            yield kernels.lookup(weights.position_embedding, batch.positions, positions.start, hidden, accumulate=True)
            yield from collectives.gather_rows(hidden, batch.positions, positions)
        if further := weights.layer_embeddings:
            (looked_up, projected), scale = self._layer_embeddings(), self.spec.layer_embedding_size**0.5
            yield kernels.linear(hidden, further.projection, projected)
            yield kernels.lookup(further.table, batch.token_ids, token_ids.start, looked_up, scale)
            yield from collectives.gather_rows(looked_up, batch.token_ids, token_ids)

    def _join_mtp_input(self, weights: MtpInput[Matrix], embedded: Tensor) -> Iterator[Op]:
        assert self.mtp_input is not None
        space, split = self._space, self._space.sharding.hidden
        joined = space.buffer("joined", 2 * self.spec.hidden_size)
        for x, norm, half in zip(
            (embedded, self.mtp_input), (weights.embedding_norm, weights.hidden_norm), joined.chunk(2, 1), strict=True
        ):
            yield from self._normalise(x, norm, half)
        own = self._hidden[:, split[space.rank].start : split[space.rank].stop]
        yield self._kernels.linear(joined, weights.projection, own)
        yield from space.collectives.gather_columns(self._hidden, split, own).ops

    def _normalise(self, x: Tensor, norm: Norm, out: Tensor) -> list[Op]:
        return [self._space.clear(out), self._kernels.add_normalised(x, norm, range(x.shape[1]), out)]

    def _prepare_positions(self, batch: Batch) -> Iterator[Op]:
        for rotary, rotation in self._space.rotations.items():
            yield self._kernels.rotary(batch.positions, rotary, rotation, batch.is_long)
        if self.spec.query_boost:
            (slope, period), positions = self.spec.query_boost, torch.arange(self.spec.max_positions)
            factors = (1 + slope * (1 + positions // period).log())[:, None].to(self._kernels.device)
            yield self._kernels.take_rows(factors, batch.positions, self._space.buffer("query_boost", 1))

    def _mixed(self, index: int) -> Operand:
        return self._space.operand("mixed", self._space.sharding.mixer_out(index))

    def _finish_layer(self, index: int, hidden: Tensor, mixed: Tensor, *embedding: Tensor) -> Iterator[Op]:
        space, weights = self._space, self._weights.layers[index]
        yield from space.add(space.project(mixed, weights.mixer_out), weights.after_mixer_norm, hidden)
        yield from feed_forward(space, index, weights, hidden)
        if weights.embedding_mlp:
            yield from self._add_layer_embedding(index, weights.embedding_mlp, hidden, *embedding)
        if weights.scale is not None:
            yield from space.scale(hidden, weights.scale)

    def _layer_embeddings(self) -> tuple[Tensor, Tensor]:
        """Two vectors for each token and layer: one from a table, and one projected from the token's embedding."""
        width = len(self.layers) * self.spec.layer_embedding_size
        return self._space.buffer("looked_up", width, is_gathered=True), self._space.buffer("projected", width)

    def _layer_embedding(self, index: int) -> list[Tensor]:
        size = self.spec.layer_embedding_size
        return [whole[:, index * size : (index + 1) * size] for whole in self._layer_embeddings()] if size else []

    def _add_layer_embedding(
        self, index: int, weights: MlpWeights[Matrix], hidden: Tensor, looked_up: Tensor, projected: Tensor
    ) -> Iterator[Op]:
        """An MLP whose gate comes from the residual stream, and whose other half is the sum of the two vectors."""
        assert self._weights.layer_embeddings
        kernels, space, norm = self._kernels, self._space, self._weights.layer_embeddings.norm
        split = space.sharding.intermediate(self.spec.layer_embedding_size, index)
        own, gated = split[space.rank], space.operand("intermediate", split)
        both = space.buffer("layer_embedding", len(own))
        yield kernels.multiply(looked_up[:, own.start : own.stop], both)
        yield kernels.add_normalised(projected, norm, own, both)
        yield from space.linear(hidden, weights.up, gated.own, None, self.spec.activation)
        yield from [kernels.multiply(gated.own, gated.own, 0.5**0.5, both), *gated.gather]
        yield from space.add(space.project(gated.read, weights.down), weights.after_norm, hidden)
