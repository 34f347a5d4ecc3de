"""The Qwen families. From Qwen3-Next on, most layers are Gated DeltaNets."""

from dataclasses import replace

from shardstep.cluster.models.families.common import (
    QUERY_KEY_NORMS,
    Config,
    attention_bias,
    base,
    read_activation,
    text_part,
    with_attention,
    with_experts,
)
from shardstep.cluster.models.families.llama import ministral, mistral
from shardstep.engine.spec.layers import DeltaNet, Experts
from shardstep.engine.spec.model import ModelSpec, Mtp
from shardstep.engine.spec.names import WeightNames


def qwen2(config: Config) -> ModelSpec:
    return replace(ministral(config), has_qkv_bias=True)


def qwen3(config: Config) -> ModelSpec:
    return _with_norms(ministral(config), config)


def qwen3_vl(config: Config) -> ModelSpec:
    """For text alone, the three axes of its rotary positions coincide."""
    return text_part(_with_norms(base(config.text_config), config.text_config), config)


def qwen3_moe(config: Config) -> ModelSpec:
    return _with_sparse_layers(_with_norms(mistral(config), config), config, shared_size=0)


def qwen3_next(config: Config) -> ModelSpec:
    spec = _with_sparse_layers(qwen3_5_text(config), config, config.shared_expert_intermediate_size)
    return replace(spec, names=replace(spec.names, interleaves_delta_net=True))


def qwen3_5_text(config: Config) -> ModelSpec:
    if read_activation(config.hidden_act).kind != "silu":
        raise ValueError(f"Its hidden_act is {config.hidden_act}, and a DeltaNet is supported only with silu.")
    spec = with_attention(_with_norms(base(config), config), lambda _: {"has_output_gate": True})
    heads = config.linear_num_value_heads, config.linear_num_key_heads
    delta_net = DeltaNet(
        *heads, config.linear_key_head_dim, config.linear_value_head_dim, config.linear_conv_kernel_dim
    )
    layers = (
        replace(layer, mixer=delta_net) if kind == "linear_attention" else layer
        for layer, kind in zip(spec.layers, config.layer_types, strict=True)
    )
    names = replace(
        spec.names,
        prefixes=("model.language_model.", "model."),
        shared_expert="mlp.shared_expert.",
        shared_expert_gate="mlp.shared_expert_gate",
    )
    norms = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden"
    mtp = Mtp(spec.layers[0], "mtp.layers.0.", *norms, "mtp.fc", "mtp.norm")
    return replace(spec, names=names, layers=tuple(layers), norm_offset=1.0, mtp=mtp)


def qwen3_5_moe_text(config: Config) -> ModelSpec:
    experts = Experts(config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size, normalises=True)
    return with_experts(qwen3_5_text(config), experts, config.shared_expert_intermediate_size)


def qwen3_5(config: Config) -> ModelSpec:
    return text_part(qwen3_5_text(config.text_config), config)


def qwen3_5_moe(config: Config) -> ModelSpec:
    return text_part(qwen3_5_moe_text(config.text_config), config)


def _with_norms(spec: ModelSpec, config: Config) -> ModelSpec:
    return replace(spec, names=WeightNames(query_key_norms=QUERY_KEY_NORMS), **attention_bias(config))


def _with_sparse_layers(spec: ModelSpec, config: Config, shared_size: int) -> ModelSpec:
    def is_sparse(layer: int) -> bool:
        return (
            experts.count > 0 and layer not in config.mlp_only_layers and (layer + 1) % config.decoder_sparse_step == 0
        )

    experts = Experts(
        config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size, config.norm_topk_prob
    )
    return with_experts(spec, experts, shared_size, is_sparse)


FAMILIES = (qwen2, qwen3, qwen3_vl, qwen3_moe, qwen3_next, qwen3_5_text, qwen3_5_moe_text, qwen3_5, qwen3_5_moe)
