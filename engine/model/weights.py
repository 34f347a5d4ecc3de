"""Reading one rank's slices of a checkpoint."""

from dataclasses import replace
from typing import Generic

import torch
from torch import Tensor

from shardstep.engine.formats.regroup import to_floats
from shardstep.engine.kernels.interface import DeltaLayer, Kernels, Matrix, Norm, Router
from shardstep.engine.kernels.quantized import Quantized
from shardstep.engine.model.checkpoint import Checkpoint
from shardstep.engine.model.gathers import add_gathers
from shardstep.engine.model.layer_weights import (
    AttentionWeights,
    DeltaWeights,
    ExpertWeights,
    LatentWeights,
    LayerEmbeddings,
    LayerWeights,
    MlpWeights,
    MtpInput,
    Weights,
)
from shardstep.engine.model.stored import StoredMatrices
from shardstep.engine.quantize.quantizer import Quantizer
from shardstep.engine.spec.layers import Attention, DeltaNet, Experts, LatentAttention
from shardstep.engine.spec.matrices import MatrixShare, RankMatrices
from shardstep.engine.spec.precision import choose_code, split_values
from shardstep.engine.spec.sharding import Sharding, scaled

_COMPARED_AT_ONCE = 4096  # Rows of the embedding and the head, which would be large in memory if read whole.
_LATENT_EPSILON = 1e-6  # DeepSeek's inner norms have this one, whatever the config says.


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
        names = sharding.spec.names
        self._matrices = RankMatrices(sharding, rank, names)
        self._fused = RankMatrices(sharding, rank, names.with_fused_experts() if "{}" in names.expert_out else names)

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
            layers=[self._layer(layer) for layer in range(len(spec.layers))],
            final_norm=self._norm(names.final_norm),
            layer_embeddings=self._layer_embeddings() if spec.layer_embedding_size else None,
        )
        self._check_format()
        return weights

    def load_mtp(self, main: Weights[Matrix]) -> Weights[Matrix]:
        """For a loader that has the spec of an MTP layer. It shares the main model's embedding and head."""
        mtp = self._spec.mtp
        assert mtp
        norms = self._norm(mtp.embedding_norm), self._norm(mtp.hidden_norm)
        mtp_input = MtpInput(*norms, self._pack(self._matrices.mtp_projection(mtp.projection)))
        layers, final_norm = [self._layer(0)], self._norm(mtp.final_norm)
        return Weights(self._sharding, main.embedding, None, layers, final_norm, main.head, mtp_input=mtp_input)

    def _check_format(self) -> None:
        self._stored.check_format()

    def _pack(self, share: MatrixShare) -> Matrix:
        """Every matrix goes this way. A table that is both the embedding and the head has the role of the head."""
        bias = self._bias(share) if share.has_bias else None
        code = choose_code(self._spec, share)
        weight = self._quantizer.quantize(share, code, self._read_floats) if code else self._read_stored(share)
        return self._kernels.pack(to_floats(weight).T if share.role == "key_up" else weight, bias, share.is_gated)

    def _read_stored(self, share: MatrixShare) -> Tensor | Quantized:
        return self._stored.read(share)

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

    def _layer_embeddings(self) -> LayerEmbeddings[Matrix]:
        spec, (table, projection) = self._spec, self._matrices.layer_embeddings()
        norm = self._norm("per_layer_projection_norm", spec.layer_embedding_size)
        # The model divides the projection by the root of the hidden size first, which only the epsilon can tell.
        norm = replace(norm, epsilon=norm.epsilon * spec.hidden_size)
        return LayerEmbeddings(self._pack(table), self._pack(projection), norm)

    def _layer(self, index: int) -> LayerWeights[Matrix]:
        spec, names, layer, matrices = self._spec, self._spec.names, self._spec.layers[index], self._matrices
        prefix = names.layer.format(index)

        def norm(name: str | None) -> Norm | None:
            return self._norm(prefix + name) if name else None

        def mlp(pair: tuple[MatrixShare, MatrixShare], after_norm: str | None) -> MlpWeights[Matrix]:
            return MlpWeights(self._pack(pair[0]), self._pack(pair[1]), norm(after_norm))

        has_own_norm, has_embedding = spec.has_expert_norms and layer.experts, spec.layer_embedding_size
        return LayerWeights(
            mixer_norm=norm(names.attention_norm),
            mixer=self._mixer(index, prefix),
            mixer_out=self._pack(matrices.mixer_out(index)),
            after_mixer_norm=norm(names.after_attention_norm),
            mlp_norm=(mlp_norm := norm(names.mlp_norm)),
            mlp=mlp(matrices.mlp(index), "post_feedforward_layernorm_1" if has_own_norm else None)
            if layer.mlp_size
            else None,
            experts=self._experts(index, prefix, layer.experts, mlp_norm) if layer.experts else None,
            after_mlp_norm=norm(names.after_mlp_norm),
            embedding_mlp=mlp(matrices.layer_embedding_mlp(index), "post_per_layer_input_norm")
            if has_embedding
            else None,
            scale=self._vector(prefix + "layer_scalar", 1) if spec.has_layer_scales else None,
        )

    def _mixer(
        self, layer: int, prefix: str
    ) -> AttentionWeights[Matrix] | LatentWeights[Matrix] | DeltaWeights[Matrix]:
        mixer = self._spec.layers[layer].mixer
        if isinstance(mixer, DeltaNet):
            return self._delta_net(layer, prefix + self._spec.names.delta_net, mixer)
        if isinstance(mixer, LatentAttention):
            return self._latent_attention(layer, prefix, mixer)
        return self._attention(layer, prefix, mixer)

    def _attention(self, layer: int, prefix: str, mixer: Attention) -> AttentionWeights[Matrix]:
        spec, names, heads = self._spec, self._spec.names, self._sharding.heads(layer)[self._rank]
        size, norms = mixer.head_size, []
        for name, count, own in zip(
            names.query_key_norms or (), (mixer.num_heads, mixer.num_kv_heads), (heads.queries, heads.kv), strict=False
        ):
            if spec.normalises_across_heads:
                norms.append(self._norm(prefix + name, count * size, scaled(own, size)))
            elif not norms or mixer.cache_layer is None:
                norms.append(self._norm(prefix + name, size))
        ones = torch.ones(size, device=self._kernels.device)
        return AttentionWeights(
            qkv=[(share.width, self._pack(share)) for share in split_values(spec, self._matrices.qkv(layer, mixer))],
            query_key_norms=(norms[0], norms[-1]) if norms else None,
            value_norm=Norm(ones, None, spec.norm_epsilon, is_centred=False) if mixer.normalises_values else None,
            sinks=self._vector(prefix + names.sinks, mixer.num_heads, heads.queries) if names.sinks else None,
        )

    def _latent_attention(self, layer: int, prefix: str, mixer: LatentAttention) -> LatentWeights[Matrix]:
        def norm(name: str, width: int) -> Norm:
            return replace(self._norm(f"{prefix}self_attn.{name}", width), epsilon=_LATENT_EPSILON)

        (down, queries), heads = self._matrices.latent_inputs(layer, mixer), self._matrices.latent_heads(layer, mixer)
        return LatentWeights(
            down=self._pack(down),
            query_norm=norm("q_a_layernorm", mixer.query_rank) if mixer.query_rank else None,
            latent_norm=norm("kv_a_layernorm", mixer.latent_size),
            queries=self._pack(queries),
            absorb_keys=[self._pack(key) for key, _ in heads],
            expand_values=[self._pack(value) for _, value in heads],
        )

    def _delta_net(self, layer: int, prefix: str, mixer: DeltaNet) -> DeltaWeights[Matrix]:
        heads, (inputs, rates) = self._sharding.heads(layer)[self._rank], self._matrices.delta_inputs(layer, mixer)
        taps = [
            self._checkpoint.read(part.name, (part.width, 1, mixer.convolution_width), part.columns)[:, 0]
            for part in self._matrices.convolved(layer, mixer, prefix + "conv1d.weight")
        ]
        norm_weight = self._vector(prefix + "norm.weight", mixer.value_size)  # Unlike the others, it has no offset.
        # All heads' at once, because torch may round the end of a tensor differently from the rest.
        decay_scales = self._vector(prefix + "A_log", mixer.num_value_heads).exp()
        own = DeltaLayer(
            shape=replace(mixer, num_value_heads=len(heads.queries), num_key_heads=len(heads.kv)),
            convolution=torch.cat(taps).to(self._kernels.device, torch.float32).T.contiguous(),
            decay_scales=decay_scales[heads.queries.start : heads.queries.stop].clone(),
            decay_biases=self._vector(prefix + "dt_bias", mixer.num_value_heads, heads.queries),
            norm=Norm(norm_weight, None, self._spec.norm_epsilon, is_centred=False),
        )
        return DeltaWeights(self._pack(inputs), self._pack(rates), own)

    def _experts(self, layer: int, prefix: str, experts: Experts, mlp_norm: Norm | None) -> ExpertWeights[Matrix]:
        spec, bias_name = self._spec, self._spec.names.router_bias
        router = Router(experts, self._vector(prefix + bias_name, experts.count) if bias_name else None)
        router_norm, norm, after_norm = mlp_norm, mlp_norm, None
        if spec.has_expert_norms:
            router = replace(router, scales=self._vector(prefix + "router.per_expert_scale", experts.count))
            weight = self._vector(prefix + "router.scale", spec.hidden_size) * spec.hidden_size**-0.5
            router_norm = Norm(weight, None, spec.norm_epsilon, is_centred=False)
            norm, after_norm = (self._norm(f"{prefix}{side}_feedforward_layernorm_2") for side in ("pre", "post"))
        pairs = [self._find_expert(layer, experts, index) for index in range(experts.count)]
        scorer = self._pack(self._matrices.router(layer, experts.count))
        up, down = [self._pack(up) for up, _ in pairs], [self._pack(down) for _, down in pairs]
        return ExpertWeights(scorer, router, up, down, router_norm, norm, after_norm)

    def _find_expert(self, layer: int, experts: Experts, index: int) -> list[MatrixShare]:
        """Its up and its down matrix. After updates, some may be in a stack of experts while others are not."""
        fused, apart = (matrices.expert(layer, experts, index) for matrices in (self._fused, self._matrices))
        return [one if one.parts[0].name in self._stored else other for one, other in zip(fused, apart, strict=True)]

    def _norm(self, name: str, width: int | None = None, run: range | None = None) -> Norm:
        spec, width = self._spec, width or self._spec.hidden_size
        weight = self._vector(f"{name}.weight", width, run) + spec.norm_offset
        bias = self._vector(f"{name}.bias", width, run) if spec.has_layer_norms else None
        return Norm(weight, bias, spec.norm_epsilon, spec.has_layer_norms)

    def _vector(self, name: str, length: int, run: range | None = None) -> Tensor:
        return self._checkpoint.read(name, (length,), run).to(self._kernels.device, torch.float32, copy=True)
