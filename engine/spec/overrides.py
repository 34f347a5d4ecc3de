"""Merging a user's overrides into a model's config. The driver does so, and so do ranks that read the config."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

_BESIDE_ROPE = ("rope_theta", "partial_rotary_factor")


def merge_overrides(stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Objects merge key by key, except `rope_scaling`: keys that another kind of scaling left could change this one."""
    merged = dict(stored)
    if isinstance(text := stored.get("text_config"), Mapping):
        # The decoder's settings would have no effect at the top of a config that also describes a vision tower.
        own = {key: value for key, value in overrides.items() if key in text or key.startswith("rope_")}
        merged["text_config"] = merge_overrides(text, own)
        overrides = {key: value for key, value in overrides.items() if key in stored or key not in own}
    if "rope_parameters" in overrides:
        merged.pop("rope_scaling", None)  # transformers would prefer it.
    for name in ("rope_parameters", "rope_scaling"):  # transformers prefers a value in these to one beside them.
        if isinstance(rope := merged.get(name), Mapping):
            merged[name] = {**rope, **{key: overrides[key] for key in _BESIDE_ROPE if key in rope and key in overrides}}
    for key, value in overrides.items():
        is_nested = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping) and key != "rope_scaling"
        merged[key] = merge_overrides(merged[key], value) if is_nested else deepcopy(value)  # transformers edits it.
    return merged
