"""Mixtral, and the mixtures of experts that route as DeepSeek-V3 does."""

import math
from dataclasses import replace

from shardstep.cluster.models.families.common import (
    QUERY_KEY_NORMS,
    Config,
    attention_bias,
    base,
    text_part,
    with_experts,
)
from shardstep.cluster.models.families.llama import mistral
from shardstep.cluster.models.rotary import read_rotary
from shardstep.engine.spec.layers import Experts, LatentAttention
from shardstep.engine.spec.model import ModelSpec, Mtp
from shardstep.engine.spec.names import WeightNames

_MIXTRAL_NAMES = WeightNames(
    aliases=((".mlp.", ".block_sparse_moe."),),
    router="block_sparse_moe.gate",
    expert_in=("block_sparse_moe.experts.{}.w1", "block_sparse_moe.experts.{}.w3"),
    expert_out="block_sparse_moe.experts.{}.w2",
)
# The models' own code reads these, and transformers takes them for granted.
_ASSUMED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


def mixtral(config: Config) -> ModelSpec:
    experts = Experts(config.num_local_experts, config.num_experts_per_tok, config.intermediate_size, normalises=True)
    return replace(with_experts(mistral(config), experts), names=_MIXTRAL_NAMES)


def minimax_m2(config: Config) -> ModelSpec:
    sizes = config.num_local_experts, config.num_experts_per_tok, config.intermediate_size
    names = replace(
        _MIXTRAL_NAMES, query_key_norms=QUERY_KEY_NORMS, router_bias="block_sparse_moe.e_score_correction_bias"
    )
    spec = with_experts(base(config), Experts(*sizes, normalises=True, uses_sigmoid=True))
    return replace(spec, names=names, normalises_across_heads=True)


def glm4_moe(config: Config) -> ModelSpec:
    spec = _with_grouped_experts(base(config), config)
    names = replace(spec.names, query_key_norms=QUERY_KEY_NORMS if config.use_qk_norm else None)
    return replace(spec, names=names, has_qkv_bias=config.attention_bias)


def deepseek_v3(config: Config) -> ModelSpec:
    rope, scale = config.rope_parameters, (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    if rope.get("rope_type", "default") != "default" and rope.get("mscale_all_dim"):
        scale *= (1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1))) ** 2
    attention = LatentAttention(
        num_heads=config.num_attention_heads,
        query_rank=config.q_lora_rank,
        latent_size=config.kv_lora_rank,
        key_size=config.qk_nope_head_dim,
        value_size=config.v_head_dim,
        scale=scale,
        rotary=read_rotary(config, config.qk_rope_head_dim, "full_attention"),
        is_interleaved=config.rope_interleave,
    )
    spec = base(config)
    spec = replace(spec, layers=tuple(replace(layer, mixer=attention) for layer in spec.layers))
    return replace(_with_grouped_experts(spec, config), **attention_bias(config))


def kimi_k25(config: Config) -> ModelSpec:
    return text_part(deepseek_v3(config.text_config), config)


def _with_grouped_experts(spec: ModelSpec, config: Config) -> ModelSpec:
    for name, assumed in _ASSUMED.items():
        if (stated := getattr(config, name, assumed)) != assumed:
            raise ValueError(f"Its {name} is {stated}, and only {assumed} is supported.")
    experts = Experts(
        count=config.n_routed_experts,
        per_token=config.num_experts_per_tok,
        size=config.moe_intermediate_size,
        normalises=config.norm_topk_prob,
        uses_sigmoid=True,
        num_groups=config.n_group or 1,
        groups_per_token=config.topk_group or 1,
        scale=config.routed_scaling_factor,
    )
    shared_size, first = experts.size * (config.n_shared_experts or 0), config.first_k_dense_replace or 0
    after = f"layers.{len(spec.layers)}."
    mtp = Mtp(spec.layers[0], after, *(after + name for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm")))
    spec = with_experts(replace(spec, mtp=mtp), experts, shared_size, lambda layer: layer >= first)
    return replace(spec, names=WeightNames(router_bias="mlp.gate.e_score_correction_bias"))


FAMILIES = (mixtral, minimax_m2, glm4_moe, deepseek_v3, kimi_k25)
