"""One rank's slices of a checkpoint, in the form its kernels want."""

from dataclasses import dataclass
from typing import Generic

import torch
from torch import Tensor

from shardstep.engine.formats.regroup import to_floats
from shardstep.engine.kernels.interface import Kernels, Matrix, Norm
from shardstep.engine.model.checkpoint import Checkpoint
from shardstep.engine.model.gathers import add_gathers
from shardstep.engine.model.stored import StoredMatrices
from shardstep.engine.quantize.quantizer import Quantizer
from shardstep.engine.spec.matrices import MatrixShare, RankMatrices
from shardstep.engine.spec.precision import choose_code, split_values
from shardstep.engine.spec.sharding import Sharding

_COMPARED_AT_ONCE = 4096  # Rows of the embedding and the head, which would be large in memory if read whole.


@dataclass(frozen=True)
class AttentionWeights(Generic[Matrix]):
    norm: Norm
    qkv: list[tuple[int, Matrix]]
    """The width of each matrix, and the matrix. There is just one, unless the values have more bits."""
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
    def __init__(
        self,
        checkpoint: Checkpoint,
        sharding: Sharding,
        rank: int,
        kernels: Kernels[Matrix],
        quantizer: Quantizer | None = None,
    ) -> None:
        self._spec = sharding.spec
        self._checkpoint = checkpoint
        self._sharding = sharding
        self._rank = rank
        self._kernels = add_gathers(kernels, sharding.spec)
        self._stored = StoredMatrices(checkpoint, sharding.spec, kernels.device)
        self._quantizer = quantizer or Quantizer(kernels.device)
        self._matrices = RankMatrices(sharding, rank)

    def load(self) -> Weights[Matrix]:
        spec, names, matrices = self._spec, self._spec.names, self._matrices
        is_kept_as_head = spec.has_tied_head and names.embedding not in self._stored
        is_tied, table_name = self._is_head_tied(), names.head if is_kept_as_head else names.embedding
        embedding = self._pack(matrices.vocabulary("head" if is_tied else "embedding", table_name))
        position_name = names.position_embedding
        weights = Weights(
            sharding=self._sharding,
            embedding=embedding,
            position_embedding=self._pack(matrices.positions(position_name)) if position_name else None,
            head=embedding if is_tied else self._pack(matrices.vocabulary("head", names.head)),
            layers=[(self._attention(layer), self._mlp(layer)) for layer in range(len(spec.layers))],
            final_norm=self._norm(names.final_norm),
        )
        self._stored.check_format()
        return weights

    def _pack(self, share: MatrixShare) -> Matrix:
        """Every matrix goes this way. A table that is both the embedding and the head has the role of the head."""
        bias = self._bias(share) if share.has_bias else None
        code = choose_code(self._spec, share)
        weight = self._quantizer.quantize(share, code, self._read_floats) if code else self._stored.read(share)
        return self._kernels.pack(weight, bias, share.is_gated)

    def _read_floats(self, share: MatrixShare) -> Tensor:
        return to_floats(self._stored.read(share))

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
        spec, names = self._spec, (self._spec.names.embedding, self._spec.names.head)
        if not spec.has_tied_head or not all(name in self._stored for name in names):
            return spec.has_tied_head
        if any(map(self._stored.is_quantized, names)):
            return False
        # All of the rows decide, so that every rank gives its table the same role.
        shape, rows = (spec.vocab_size, spec.hidden_size), range(spec.vocab_size)
        runs = (rows[at : at + _COMPARED_AT_ONCE] for at in rows[::_COMPARED_AT_ONCE])
        read = self._checkpoint.read
        return all(torch.equal(*(read(f"{name}.weight", shape, run) for name in names)) for run in runs)

    def _attention(self, layer: int) -> AttentionWeights[Matrix]:
        spec, names, heads = self._spec, self._spec.names, self._sharding.heads(layer)[self._rank]
        prefix = names.layer.format(layer)
        norms = [self._norm(prefix + name, spec.head_size) for name in names.query_key_norms or ()]
        return AttentionWeights(
            norm=self._norm(prefix + names.attention_norm),
            qkv=[(share.width, self._pack(share)) for share in split_values(spec, self._matrices.qkv(layer))],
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
