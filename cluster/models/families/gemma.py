"""Gemma 2, 3 and 4, which have a norm after each block as well as before it."""

from dataclasses import replace

from shardstep.cluster.models.families.common import (
    QUERY_KEY_NORMS,
    Config,
    attention_bias,
    base,
    text_part,
    with_attention,
)
from shardstep.engine.spec.layers import Experts
from shardstep.engine.spec.model import ModelSpec
from shardstep.engine.spec.names import WeightNames

_NAMES = WeightNames(
    after_attention_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    after_mlp_norm="post_feedforward_layernorm",
)


def gemma2(config: Config) -> ModelSpec:
    spec = base(config, config.sliding_window, config.layer_types, config.hidden_activation)
    return replace(
        with_attention(spec, lambda _: {"scale": config.query_pre_attn_scalar**-0.5}),
        names=_NAMES,
        norm_offset=1.0,
        embedding_scale=config.hidden_size**0.5,
        attention_soft_cap=config.attn_logit_softcapping,
        logit_soft_cap=config.final_logit_softcapping,
        **attention_bias(config),
    )


def gemma3_text(config: Config) -> ModelSpec:
    # transformers' Gemma 3 never applies attn_logit_softcapping, and no released one sets it.
    return replace(gemma2(config), names=replace(_NAMES, query_key_norms=QUERY_KEY_NORMS), attention_soft_cap=None)


def gemma3(config: Config) -> ModelSpec:
    """In transformers, the model with a vision tower caps no logits."""
    return replace(text_part(gemma3_text(config.text_config), config), logit_soft_cap=None)


def gemma4_unified_text(config: Config) -> ModelSpec:
    """Gemma 4 without experts or an embedding for each layer."""
    kinds, num_paged = config.layer_types, config.num_hidden_layers - config.num_kv_shared_layers
    last_paged = {kind: layer for layer, kind in enumerate(kinds[:num_paged])}
    if set(last_paged) != set(kinds):
        raise ValueError("Its num_kv_shared_layers leaves a type of layer with no keys and values to reuse.")
    spec = with_attention(
        base(config, config.sliding_window, kinds, config.hidden_activation, config.per_layer_config),
        lambda layer: {
            "scale": 1.0,
            "normalises_values": True,
            "values_are_keys": config.attention_k_eq_v and "sliding" not in kinds[layer],
            "cache_layer": None if layer < num_paged else last_paged[kinds[layer]],
        },
    )
    layers = (
        replace(layer, mlp_size=2 * layer.mlp_size) if config.use_double_wide_mlp and index >= num_paged else layer
        for index, layer in enumerate(spec.layers)
    )
    return replace(
        spec,
        names=replace(_NAMES, query_key_norms=QUERY_KEY_NORMS),
        layers=tuple(layers),
        embedding_scale=config.hidden_size**0.5,
        has_layer_scales=True,
        logit_soft_cap=config.final_logit_softcapping,
        **attention_bias(config),
    )


def gemma4_text(config: Config) -> ModelSpec:
    spec, embedding_size = gemma4_unified_text(config), config.hidden_size_per_layer_input or 0
    if embedding_size and config.vocab_size_per_layer_input < config.vocab_size:
        raise ValueError("Its vocab_size_per_layer_input is less than its vocab_size.")
    experts = Experts(config.num_experts, config.top_k_experts, config.moe_intermediate_size, normalises=True)
    layers = tuple(replace(layer, experts=experts) for layer in spec.layers) if config.enable_moe_block else spec.layers
    names = replace(
        spec.names,
        aliases=((".moe.experts.", ".experts."),),
        router="router.proj",
        expert_in=("experts.{}.gate_proj", "experts.{}.up_proj"),
        expert_out="experts.{}.down_proj",
        shared_expert="mlp.",
        layer_embedding_rows=config.vocab_size_per_layer_input,
    )
    return replace(spec, names=names, layers=layers, layer_embedding_size=embedding_size, has_expert_norms=True)


def gemma4_unified(config: Config) -> ModelSpec:
    return text_part(gemma4_unified_text(config.text_config), config)


def gemma4(config: Config) -> ModelSpec:
    return text_part(gemma4_text(config.text_config), config)


FAMILIES = (gemma2, gemma3_text, gemma3, gemma4_text, gemma4, gemma4_unified_text, gemma4_unified)
