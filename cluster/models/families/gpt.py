"""OpenAI's two open families."""

from dataclasses import replace

from shardstep.cluster.models.families.common import (
    Config,
    attention_bias,
    read_activation,
    with_experts,
)
from shardstep.cluster.models.families.llama import ministral
from shardstep.engine.spec.layers import Attention, Experts, LayerSpec
from shardstep.engine.spec.model import Activation, ModelSpec
from shardstep.engine.spec.names import WeightNames


def gpt_oss(config: Config) -> ModelSpec:
    experts = Experts(config.num_local_experts, config.num_experts_per_tok, config.intermediate_size, normalises=True)
    return replace(
        with_experts(ministral(config), experts),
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
        **attention_bias(config),
    )


def gpt2(config: Config) -> ModelSpec:
    head_size = config.n_embd // config.n_head
    scale = head_size**-0.5 if config.scale_attn_weights else 1.0
    scales = [scale / (i + 1) if config.scale_attn_by_inverse_layer_idx else scale for i in range(config.n_layer)]
    mixers = [Attention(config.n_head, config.n_head, head_size, scale, rotary=None) for scale in scales]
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
        layers=tuple(LayerSpec(mixer, config.n_inner or 4 * config.n_embd) for mixer in mixers),
        activation=read_activation(config.activation_function),
        norm_epsilon=config.layer_norm_epsilon,
        has_tied_head=config.tie_word_embeddings,
        is_gated=False,
        has_layer_norms=True,
        has_qkv_bias=True,
        has_attention_out_bias=True,
        has_mlp_bias=True,
    )


FAMILIES = (gpt_oss, gpt2)
