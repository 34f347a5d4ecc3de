"""Llama's layers, and the changes to them that several families share."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from shardstep.cluster.api.errors import ShardstepError
from shardstep.cluster.models.rotary import read_context, read_rotary, read_short_context
from shardstep.engine.spec.layers import Attention, Experts, LayerSpec
from shardstep.engine.spec.model import Activation, ActivationKind, ModelSpec
from shardstep.engine.spec.names import WeightNames

Config = Any
"""A transformers config of the family's own class, which has filled in the family's defaults."""

QUERY_KEY_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
_ACTIVATIONS: dict[str, ActivationKind] = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    "gelu": "gelu",
    "relu": "relu",
}


def base(
    config: Config,
    window: int | None = None,
    layer_types: list[str] | None = None,
    activation: str | None = None,
    by_layer: Any = None,
) -> ModelSpec:
    """The window is for the layers that `layer_types` calls sliding or, without that list, for all.

    A family passes only what its model uses: configs often name a window that nothing reads. `by_layer` gives each
    layer's own config, where they differ.
    """
    layers = []
    for index, kind in enumerate(layer_types or ["sliding_attention"] * config.num_hidden_layers):
        own = config if by_layer is None else by_layer[index]
        size = getattr(own, "head_dim", None) or own.hidden_size // own.num_attention_heads
        heads, rotary = (own.num_attention_heads, own.num_key_value_heads), read_rotary(own, size, kind)
        attention = Attention(*heads, size, size**-0.5, rotary, window if "sliding" in kind else None)
        layers.append(LayerSpec(attention, getattr(own, "intermediate_size", 0)))
    return ModelSpec(
        names=WeightNames(),
        vocab_size=config.vocab_size,
        max_positions=read_context(config),
        short_context=read_short_context(config),
        hidden_size=config.hidden_size,
        layers=tuple(layers),
        activation=read_activation(activation or config.hidden_act),
        norm_epsilon=config.rms_norm_eps,
        has_tied_head=getattr(config, "tie_word_embeddings", False),
    )


def with_attention(spec: ModelSpec, changes: Callable[[int], dict[str, Any]]) -> ModelSpec:
    """`changes` gives the fields to replace in each layer's attention."""
    layers = (replace(layer, mixer=replace(layer.mixer, **changes(index))) for index, layer in enumerate(spec.layers))
    return replace(spec, layers=tuple(layers))


def with_experts(
    spec: ModelSpec, experts: Experts, shared_size: int = 0, is_sparse: Callable[[int], bool] = lambda _: True
) -> ModelSpec:
    layers = (
        replace(layer, mlp_size=shared_size, experts=experts) if is_sparse(index) else layer
        for index, layer in enumerate(spec.layers)
    )
    mtp = spec.mtp and replace(spec.mtp, spec=replace(spec.mtp.spec, mlp_size=shared_size, experts=experts))
    return replace(spec, layers=tuple(layers), mtp=mtp if experts.count else spec.mtp)


def text_part(spec: ModelSpec, config: Config) -> ModelSpec:
    """The spec of a model's text part, as it lies in a checkpoint that also has towers for images or sound."""
    prefixes = ("language_model.model.", "model.language_model.", "language_model.", "model.")
    return replace(spec, names=replace(spec.names, prefixes=prefixes), has_tied_head=config.tie_word_embeddings)


def attention_bias(config: Config) -> dict[str, Any]:
    return {"has_qkv_bias": config.attention_bias, "has_attention_out_bias": config.attention_bias}


def read_activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise ShardstepError(f"The activation {name} is not supported. These are: {', '.join(_ACTIVATIONS)}.")
    return Activation(_ACTIVATIONS[name])
