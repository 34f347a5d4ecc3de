"""The families that our own decoder runs. Each is Llama with a few differences, but for GPT-2."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from shardstep.cluster.api.errors import ShardstepError
from shardstep.cluster.models.rotary import read_rotary, stable_positions
from shardstep.engine.spec.model import Activation, ActivationKind, Experts, LayerSpec, ModelSpec, WeightNames

Config = Any
"""A transformers config of the family's own class, which has filled in the family's defaults."""

_ACTIVATIONS: dict[str, ActivationKind] = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    "gelu": "gelu",
    "relu": "relu",
}
_QUERY_KEY_NORMS = ("self_attn.q_norm", "self_attn.k_norm")


def llama(config: Config) -> ModelSpec:
    return replace(_base(config), has_mlp_bias=config.mlp_bias, **_attention_bias(config))


def mistral(config: Config) -> ModelSpec:
    return _base(config, config.sliding_window)


def ministral(config: Config) -> ModelSpec:
    return _base(config, config.sliding_window, config.layer_types)


def qwen2(config: Config) -> ModelSpec:
    return replace(ministral(config), has_qkv_bias=True)


def qwen3(config: Config) -> ModelSpec:
    return replace(qwen2(config), names=WeightNames(query_key_norms=_QUERY_KEY_NORMS), **_attention_bias(config))


def smollm3(config: Config) -> ModelSpec:
    spec = ministral(config)
    # Despite its name, no_rope_layers has a 1 for each layer that does have rotary positions.
    layers = [each if config.no_rope_layers[i] else replace(each, rotary=None) for i, each in enumerate(spec.layers)]
    return replace(spec, layers=tuple(layers), has_mlp_bias=config.mlp_bias, **_attention_bias(config))


def phi3(config: Config) -> ModelSpec:
    return replace(mistral(config), names=WeightNames(qkv=("self_attn.qkv_proj",), mlp_in=("mlp.gate_up_proj",)))


def gemma2(config: Config) -> ModelSpec:
    spec = _base(config, config.sliding_window, config.layer_types, config.hidden_activation)
    return replace(
        spec,
        names=WeightNames(
            after_attention_norm="post_attention_layernorm",
            mlp_norm="pre_feedforward_layernorm",
            after_mlp_norm="post_feedforward_layernorm",
        ),
        layers=tuple(replace(layer, attention_scale=config.query_pre_attn_scalar**-0.5) for layer in spec.layers),
        norm_offset=1.0,
        embedding_scale=config.hidden_size**0.5,
        attention_soft_cap=config.attn_logit_softcapping,
        logit_soft_cap=config.final_logit_softcapping,
        **_attention_bias(config),
    )


def gemma3_text(config: Config) -> ModelSpec:
    spec = gemma2(config)
    # transformers' Gemma 3 never applies attn_logit_softcapping, and no released one sets it.
    return replace(spec, names=replace(spec.names, query_key_norms=_QUERY_KEY_NORMS), attention_soft_cap=None)


def gemma3(config: Config) -> ModelSpec:
    """The text part of a checkpoint that also has a vision tower. In transformers, that model caps no logits."""
    spec = gemma3_text(config.text_config)
    prefixes = ("language_model.model.", "model.language_model.", "language_model.")
    return replace(
        spec,
        names=replace(spec.names, prefixes=prefixes),
        has_tied_head=config.tie_word_embeddings,
        logit_soft_cap=None,
    )


def mixtral(config: Config) -> ModelSpec:
    expert = "block_sparse_moe.experts.{}."
    names = WeightNames(
        router="block_sparse_moe.gate", expert_in=(expert + "w1", expert + "w3"), expert_out=expert + "w2"
    )
    return replace(_with_experts(mistral(config), config), names=names)


def qwen3_moe(config: Config) -> ModelSpec:
    spec, experts = mistral(config), Experts(config.num_experts, config.num_experts_per_tok, config.norm_topk_prob)
    layers = tuple(
        replace(layer, mlp_size=config.moe_intermediate_size, experts=experts)
        if experts.count and index not in config.mlp_only_layers and (index + 1) % config.decoder_sparse_step == 0
        else layer
        for index, layer in enumerate(spec.layers)
    )
    return replace(spec, names=WeightNames(query_key_norms=_QUERY_KEY_NORMS), layers=layers, **_attention_bias(config))


def gpt_oss(config: Config) -> ModelSpec:
    return replace(
        _with_experts(ministral(config), config),
        names=WeightNames(
            sinks="self_attn.sinks",
            router="mlp.router",
            expert_in=("mlp.experts.gate_up_proj",),
            expert_out="mlp.experts.down_proj",
        ),
        activation=Activation(
            "clamped_silu", getattr(config, "swiglu_limit", 7.0), getattr(config, "swiglu_alpha", 1.702)
        ),
        has_mlp_bias=True,
        **_attention_bias(config),
    )


def gpt2(config: Config) -> ModelSpec:
    head_size = config.n_embd // config.n_head
    scale = head_size**-0.5 if config.scale_attn_weights else 1.0
    scales = [scale / (i + 1) if config.scale_attn_by_inverse_layer_idx else scale for i in range(config.n_layer)]
    return ModelSpec(
        names=WeightNames(
            prefixes=("transformer.",),
            embedding="wte",
            position_embedding="wpe",
            final_norm="ln_f",
            layer="h.{}.",
            attention_norm="ln_1",
            qkv=("attn.c_attn",),
            attention_out="attn.c_proj",
            mlp_norm="ln_2",
            mlp_in=("mlp.c_fc",),
            mlp_out="mlp.c_proj",
            is_transposed=True,
        ),
        vocab_size=config.vocab_size,
        max_positions=config.n_positions,
        hidden_size=config.n_embd,
        num_heads=config.n_head,
        num_kv_heads=config.n_head,
        head_size=head_size,
        layers=tuple(LayerSpec(None, None, scale, config.n_inner or 4 * config.n_embd) for scale in scales),
        activation=_activation(config.activation_function),
        norm_epsilon=config.layer_norm_epsilon,
        has_tied_head=config.tie_word_embeddings,
        is_gated=False,
        has_layer_norms=True,
        has_qkv_bias=True,
        has_attention_out_bias=True,
        has_mlp_bias=True,
    )


_DENSE = (llama, mistral, ministral, qwen2, qwen3, smollm3, phi3, gemma2, gemma3_text, gemma3, gpt2)
FAMILIES: dict[str, Callable[[Config], ModelSpec]] = {
    family.__name__: family for family in (*_DENSE, mixtral, qwen3_moe, gpt_oss)
}
"""By `model_type`."""


def _base(
    config: Config, window: int | None = None, layer_types: list[str] | None = None, activation: str | None = None
) -> ModelSpec:
    """The window is for the layers that `layer_types` calls sliding or, without that list, for all.

    A family passes only what its model uses: configs often name a window that nothing reads.
    """
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    kinds = layer_types or ["sliding_attention"] * config.num_hidden_layers
    rotaries = {kind: read_rotary(config, head_size, kind) for kind in set(kinds)}
    return ModelSpec(
        names=WeightNames(),
        vocab_size=config.vocab_size,
        max_positions=stable_positions(config),
        hidden_size=config.hidden_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_size=head_size,
        layers=tuple(
            LayerSpec(window if "sliding" in kind else None, rotaries[kind], head_size**-0.5, config.intermediate_size)
            for kind in kinds
        ),
        activation=_activation(activation or config.hidden_act),
        norm_epsilon=config.rms_norm_eps,
        has_tied_head=config.tie_word_embeddings,
    )


def _with_experts(spec: ModelSpec, config: Config) -> ModelSpec:
    experts = Experts(config.num_local_experts, config.num_experts_per_tok, normalises=True)
    return replace(spec, layers=tuple(replace(layer, experts=experts) for layer in spec.layers))


def _attention_bias(config: Config) -> dict[str, Any]:
    return {"has_qkv_bias": config.attention_bias, "has_attention_out_bias": config.attention_bias}


def _activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise ShardstepError(f"The activation {name} is not supported. These are: {', '.join(_ACTIVATIONS)}.")
    return Activation(_ACTIVATIONS[name])
