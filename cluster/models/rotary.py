"""Rotary frequencies from a config."""

from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from shardstep.cluster.api.errors import ShardstepError
from shardstep.engine.model.spec import Rotary

_SCALED = ("linear", "llama3", "yarn", "dynamic", "longrope")
_PARTIAL_FAMILIES = ("phi3",)


def read_rotary(config: Any, head_size: int, layer_type: str) -> Rotary:
    is_per_type = layer_type in config.rope_parameters
    parameters = config.rope_parameters[layer_type] if is_per_type else config.rope_parameters
    kind, share = parameters.get("rope_type", "default"), parameters.get("partial_rotary_factor", 1.0)
    if share != 1 and config.model_type not in _PARTIAL_FAMILIES:
        raise ShardstepError(f"partial_rotary_factor={share} is not supported for {config.model_type}.")
    if kind == "default":
        size = int(head_size * share)
        # In fp32, as the model was trained: exact frequencies would give other angles at far positions.
        frequencies, scale = 1.0 / parameters["rope_theta"] ** (torch.arange(0, size, 2).float() / size), 1.0
    elif kind in _SCALED:
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type if is_per_type else None)
    else:
        raise ShardstepError(f"rope_type={kind} is not supported. These are: default, {', '.join(_SCALED)}.")
    if 2 * len(frequencies) > head_size:
        raise ShardstepError(f"Rotary positions need an even head size, and this model's is {head_size}.")
    return Rotary(tuple(frequencies.tolist()), scale)


def stable_positions(config: Any) -> int:
    """The context within which the frequencies are constant.

    Past it, `longrope` and `dynamic` change them with the longest sequence of a batch, so that one request would change
    another's output. For `dynamic`, that limit is the config's own.
    """
    parameters = getattr(config, "rope_parameters", None) or {}
    limits = [
        each["original_max_position_embeddings"]
        for each in (parameters, *parameters.values())
        if isinstance(each, dict) and each.get("rope_type") == "longrope"
    ]
    return int(min([config.max_position_embeddings, *limits]))
