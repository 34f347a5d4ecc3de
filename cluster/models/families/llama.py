"""Llama, and the dense families that differ from it in a few details."""

from dataclasses import replace

from shardstep.cluster.api.errors import ShardstepError
from shardstep.cluster.models.families.common import (
    QUERY_KEY_NORMS,
    Config,
    attention_bias,
    base,
    text_part,
    with_attention,
)
from shardstep.engine.spec.model import ModelSpec
from shardstep.engine.spec.names import WeightNames


def llama(config: Config) -> ModelSpec:
    return replace(base(config), has_mlp_bias=config.mlp_bias, **attention_bias(config))


def mistral(config: Config) -> ModelSpec:
    return base(config, config.sliding_window)


def ministral(config: Config) -> ModelSpec:
    return base(config, config.sliding_window, config.layer_types)


def ministral3(config: Config) -> ModelSpec:
    rope = config.rope_parameters
    slope = rope.get("llama_4_scaling_beta")
    return replace(mistral(config), query_boost=(slope, rope["original_max_position_embeddings"]) if slope else None)


def mistral3(config: Config) -> ModelSpec:
    text, families = config.text_config, {family.__name__: family for family in (mistral, ministral, ministral3)}
    if text.model_type not in families:
        raise ShardstepError(f"A mistral3 whose text part is a {text.model_type} is not supported.")
    return text_part(families[text.model_type](text), config)


def smollm3(config: Config) -> ModelSpec:
    # Despite its name, no_rope_layers has a 1 for each layer that does have rotary positions.
    spec = with_attention(ministral(config), lambda layer: {} if config.no_rope_layers[layer] else {"rotary": None})
    return replace(spec, has_mlp_bias=config.mlp_bias, **attention_bias(config))


def phi3(config: Config) -> ModelSpec:
    return replace(mistral(config), names=WeightNames(qkv=("self_attn.qkv_proj",), mlp_in=("mlp.gate_up_proj",)))


def olmo3(config: Config) -> ModelSpec:
    names = WeightNames(
        attention_norm=None,
        query_key_norms=QUERY_KEY_NORMS,
        after_attention_norm="post_attention_layernorm",
        mlp_norm=None,
        after_mlp_norm="post_feedforward_layernorm",
    )
    return replace(ministral(config), names=names, normalises_across_heads=True, **attention_bias(config))


def granite(config: Config) -> ModelSpec:
    return replace(
        with_attention(llama(config), lambda _: {"scale": config.attention_multiplier}),
        embedding_scale=config.embedding_multiplier,
        update_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )


FAMILIES = (llama, mistral, ministral, ministral3, mistral3, smollm3, phi3, olmo3, granite)
