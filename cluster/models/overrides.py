"""Refusing a key of `config_overrides` that nothing would read. transformers keeps any key without a word."""

from collections.abc import Mapping
from typing import Any

from transformers.modeling_rope_utils import RopeParameters

from shardstep.cluster.api.errors import InvalidOption, brief
from shardstep.cluster.api.options import suggestion

# These are read although a config may neither store nor declare them.
_OPTIONAL = ("head_dim", "partial_rotary_factor", "quantization_config", "rope_scaling", "torch_dtype")
_ROPE_KEYS = ("type", *RopeParameters.__annotations__)


def check_overrides(overrides: Mapping[str, Any], stored: Mapping[str, Any], config: Any) -> None:
    """`stored` is config.json, and `config` is what transformers makes of it. Neither has the overrides."""
    text = config.get_text_config()
    decoder = _settings(stored.get("text_config") or {}, text)
    known = decoder | _settings(stored, config) | ({} if text is config else {"text_config": decoder})
    _check(overrides, known, "config_overrides")


def _settings(stored: Mapping[str, Any], config: Any) -> dict[str, Any]:
    parsed = config.to_dict()
    theta = {"rope_theta"} & (parsed.get("rope_parameters") or {}).keys()  # Not if each layer type has its own.
    return {**dict.fromkeys((*_OPTIONAL, *theta, *config.attribute_map)), **stored, **parsed}


def _check(overrides: Mapping[str, Any], known: Mapping[str, Any], place: str) -> None:
    for key, value in overrides.items():
        if key not in known:
            raise InvalidOption(f"{place} has {brief(key)}, which is no setting of this model.{suggestion(key, known)}")
        if isinstance(value, Mapping) and key == "text_config":
            _check(value, known[key], f"{place}.{key}")
        elif isinstance(value, Mapping) and key in ("rope_scaling", "rope_parameters"):
            _check(value, dict.fromkeys((*_ROPE_KEYS, *(known.get("rope_parameters") or ()))), f"{place}.{key}")
