"""Merging a user's overrides into a model's config. The driver does so, and so do ranks that read the config."""

from collections.abc import Mapping
from typing import Any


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
    for key, value in overrides.items():
        is_nested = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping) and key != "rope_scaling"
        merged[key] = merge_overrides(merged[key], value) if is_nested else value
    return merged
