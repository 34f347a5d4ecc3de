"""One rank's slices of a checkpoint, in the form its kernels want."""

from dataclasses import dataclass
from typing import Generic

import torch
from torch import Tensor

from shardstep.engine.kernels.interface import Kernels, Matrix, Norm
from shardstep.engine.kernels.quantized import Quantized
from shardstep.engine.model.checkpoint import Checkpoint
from shardstep.engine.spec.matrices import MatrixShare, Part, RankMatrices
from shardstep.engine.spec.sharding import Sharding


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


class WeightLoader(Generic[Matrix]):
    def __init__(self, checkpoint: Checkpoint, sharding: Sharding, rank: int, kernels: Kernels[Matrix]) -> None:
        self._spec = sharding.spec
        self._checkpoint = checkpoint
        self._sharding = sharding
        self._rank = rank
        self._kernels = kernels
        self._matrices = RankMatrices(sharding, rank)

    def load(self) -> Weights[Matrix]:
        spec, names, matrices = self._spec, self._spec.names, self._matrices
        is_kept_as_head = spec.has_tied_head and f"{names.embedding}.weight" not in self._checkpoint
        is_tied, table_name = self._is_head_tied(), names.head if is_kept_as_head else names.embedding
        embedding = self._pack(matrices.vocabulary("head" if is_tied else "embedding", table_name))
        position_name = names.position_embedding
        return Weights(
            sharding=self._sharding,
            embedding=embedding,
            position_embedding=self._pack(matrices.positions(position_name)) if position_name else None,
            head=embedding if is_tied else self._pack(matrices.vocabulary("head", names.head)),
            layers=[(self._attention(layer), self._mlp(layer)) for layer in range(len(spec.layers))],
            final_norm=self._norm(names.final_norm),
        )

    def _pack(self, share: MatrixShare) -> Matrix:
        """Every matrix goes this way. A table that is both the embedding and the head has the role of the head."""
        return self._kernels.pack(self._read(share), self._bias(share) if share.has_bias else None, share.is_gated)

    def _read(self, share: MatrixShare) -> Tensor | Quantized:
        """The values of any share, as [width, inputs]. They may be a view of the checkpoint's files."""
        parts = [self._columns(share, part)[:, share.inputs.start : share.inputs.stop] for part in share.parts]
        return parts[0] if len(parts) == 1 else torch.cat([part.to(self._kernels.device) for part in parts])

    def _columns(self, share: MatrixShare, part: Part) -> Tensor:
        read = self._checkpoint.read
        if share.stack:
            return read(part.name, (share.stack[1], share.depth, part.width), part.columns, axis=2)[share.stack[0]].T
        if share.is_transposed:
            return read(f"{part.name}.weight", (share.depth, part.width), part.columns, axis=1).T
        return read(f"{part.name}.weight", (part.width, share.depth), part.columns)

    def _bias(self, share: MatrixShare) -> Tensor:
        if not share.stack:
            return torch.cat([self._vector(f"{part.name}.bias", part.width, part.columns) for part in share.parts])
        (expert, count), read = share.stack, self._checkpoint.read
        parts = [read(f"{part.name}_bias", (count, part.width), part.columns, axis=1)[expert] for part in share.parts]
        return torch.cat(parts).to(self._kernels.device, torch.float32)

    def _is_head_tied(self) -> bool:
        """Some fine-tunes train the head but leave the config saying it is tied.

        As in transformers, a stored head that differs from the embedding is then used.
        """
        spec, run = self._spec, self._sharding.vocabulary[self._rank]
        names = [f"{name}.weight" for name in (spec.names.embedding, spec.names.head)]
        if not spec.has_tied_head or not all(name in self._checkpoint for name in names):
            return spec.has_tied_head
        embedding, head = (self._checkpoint.read(name, (spec.vocab_size, spec.hidden_size), run) for name in names)
        return torch.equal(embedding, head)

    def _attention(self, layer: int) -> AttentionWeights[Matrix]:
        spec, names, heads = self._spec, self._spec.names, self._sharding.heads(layer)[self._rank]
        prefix = names.layer.format(layer)
        norms = [self._norm(prefix + name, spec.head_size) for name in names.query_key_norms or ()]
        return AttentionWeights(
            norm=self._norm(prefix + names.attention_norm),
            qkv=self._pack(self._matrices.qkv(layer)),
            query_key_norms=(norms[0], norms[1]) if norms else None,
            sinks=self._vector(prefix + names.sinks, spec.num_heads, heads.queries) if names.sinks else None,
            out=self._pack(self._matrices.attention_out(layer)),
            after_norm=self._norm(prefix + names.after_attention_norm) if names.after_attention_norm else None,
        )

    def _mlp(self, layer: int) -> MlpWeights[Matrix]:
        names, experts = self._spec.names, self._spec.layers[layer].experts
        prefix = names.layer.format(layer)
        pairs = [self._matrices.mlp(layer, expert) for expert in range(experts.count if experts else 1)]
        return MlpWeights(
            norm=self._norm(prefix + names.mlp_norm),
            router=self._pack(self._matrices.router(layer, experts.count)) if experts else None,
            up=[self._pack(up) for up, _ in pairs],
            down=[self._pack(down) for _, down in pairs],
            after_norm=self._norm(prefix + names.after_mlp_norm) if names.after_mlp_norm else None,
        )

    def _norm(self, name: str, width: int | None = None) -> Norm:
        spec, width = self._spec, width or self._spec.hidden_size
        weight = self._vector(f"{name}.weight", width) + spec.norm_offset
        bias = self._vector(f"{name}.bias", width) if spec.has_layer_norms else None
        return Norm(weight, bias, spec.norm_epsilon, spec.has_layer_norms)

    def _vector(self, name: str, length: int, run: range | None = None) -> Tensor:
        return self._checkpoint.read(name, (length,), run).to(self._kernels.device, torch.float32, copy=True)
