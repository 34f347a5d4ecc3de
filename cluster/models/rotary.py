"""Rotary frequencies from a config."""

from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from shardstep.cluster.api.errors import ShardstepError
from shardstep.engine.spec.layers import Rotary

_SCALED = ("linear", "llama3", "yarn", "dynamic", "longrope", "proportional")
_PARTIAL_FAMILIES = ("phi3", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "glm4_moe", "minimax_m2")


def read_rotary(config: Any, head_size: int, layer_type: str) -> Rotary:
    is_per_type = layer_type in config.rope_parameters
    parameters = config.rope_parameters[layer_type] if is_per_type else config.rope_parameters
    kind, share = parameters.get("rope_type", "default"), parameters.get("partial_rotary_factor", 1.0)
    if share != 1 and kind != "proportional" and config.model_type not in _PARTIAL_FAMILIES:
        raise ShardstepError(f"partial_rotary_factor={share} is not supported for {config.model_type}.")
    layer_name, long_frequencies = layer_type if is_per_type else None, torch.empty(0)
    if kind == "longrope":
        past = parameters["original_max_position_embeddings"] + 1
        long_frequencies, _ = ROPE_INIT_FUNCTIONS[kind](config, seq_len=past, layer_type=layer_name)
    if kind == "default":
        size = int(head_size * share)
        # In fp32, as the model was trained: exact frequencies would give other angles at far positions.
        frequencies, scale = 1.0 / parameters["rope_theta"] ** (torch.arange(0, size, 2).float() / size), 1.0
    elif kind in _SCALED:
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_name)
    else:
        raise ShardstepError(f"rope_type={kind} is not supported. These are: default, {', '.join(_SCALED)}.")
    if 2 * len(frequencies) > head_size:
        raise ShardstepError(f"Rotary positions need an even head size, and this model's is {head_size}.")
    return Rotary(tuple(frequencies.tolist()), scale, tuple(long_frequencies.tolist()))


def merge_rope_scaling(config: Any, stored: dict[str, Any]) -> bool:
    """Restores what `rope_scaling` displaced, and returns whether there was any. `stored` is the config's JSON.

    Model cards say to add `rope_scaling` to config.json. In a file that transformers 5 saved, that would replace the
    whole of `rope_parameters`, and the model's `rope_theta` with a default.
    """
    stored = stored.get("text_config") or stored
    scaling, parameters = stored.get("rope_scaling"), stored.get("rope_parameters") or {}
    names = [name for name in ("rope_theta", "partial_rotary_factor") if scaling and name not in scaling]
    lost = {name: parameters[name] for name in names if name in parameters}
    if lost:
        config.get_text_config().rope_parameters.update(lost)
    return bool(lost)


def read_context(config: Any) -> int:
    """The model's context.

    With `dynamic` it ends at the config's own. Past that, the frequencies would change with every token.
    """
    by_type = _parameters_by_layer_type(config)
    # A sliding layer sees no further than its window, so its frequencies serve any context.
    reaches = [_scaled_positions(config, each) for kind, each in by_type.items() if "sliding" not in kind]
    return int(min(reaches or [config.max_position_embeddings]))


def read_short_context(config: Any) -> int | None:
    """The length past which `longrope` gives a whole sequence other frequencies."""
    by_type = _parameters_by_layer_type(config).values()
    limits = (each["original_max_position_embeddings"] for each in by_type if each.get("rope_type") == "longrope")
    return min(limits, default=None)


def may_be_stretched_twice(config: Any) -> bool:
    """Whether `linear` scaling leaves open if max_position_embeddings is the length before it or after it."""
    return read_context(config) > config.max_position_embeddings and any(
        each.get("rope_type") == "linear" and not each.get("original_max_position_embeddings")
        for each in _parameters_by_layer_type(config).values()
    )


def _parameters_by_layer_type(config: Any) -> dict[str, dict[str, Any]]:
    parameters = getattr(config, "rope_parameters", None) or {}
    return {kind: each for kind, each in parameters.items() if isinstance(each, dict)} or {"": parameters}


def _scaled_positions(config: Any, parameters: dict[str, Any]) -> float:
    """A config may state its context before or after `yarn` or `linear` stretches it by a factor."""
    stated: int = config.max_position_embeddings
    kind, factor = parameters.get("rope_type"), parameters.get("factor") or 1
    # Gemma 3 states the stretched context, and not the original one.
    if kind == "yarn" or (kind == "linear" and not config.model_type.startswith("gemma3")):
        return max(stated, (parameters.get("original_max_position_embeddings") or stated) * float(factor))
    return stated
