"""The size of a draft model's or an MTP layer's weights, before any have loaded. It needs no torch."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from safetensors import SafetensorError, safe_open

from shardstep.engine.spec.model import ModelSpec
from shardstep.engine.spec.sharding import Sharding
from shardstep.engine.spec.speculation import mtp_spec, shard_draft_model
from shardstep.engine.spec.weight_bytes import count_mtp_bytes, count_weight_bytes
from shardstep.worker.config import GroupConfig


def count_drafting_bytes(config: GroupConfig) -> list[int]:
    """For each rank."""
    ranks = range(config.tp)
    if config.draft:
        sharding = shard_draft_model(config.draft.spec, config.tp)
        return [count_weight_bytes(sharding, rank % sharding.tp, config.dtype) for rank in ranks]
    spec = _find_mtp(config)
    return [count_mtp_bytes(Sharding(spec, config.tp), rank, config.dtype) if spec else 0 for rank in ranks]


def _find_mtp(config: GroupConfig) -> ModelSpec | None:
    """It goes by the tensors' names: a quantised copy of a model may lack the layer, or have left it in floats."""
    spec = mtp_spec(config.spec) if isinstance(config.spec, ModelSpec) else None
    if not spec or not spec.mtp or config.speculate not in ("auto", "mtp"):
        return None
    names = _list_tensors(config)
    if not any(f"{spec.mtp.projection}." in name for name in names):
        return None
    is_quantized = any(spec.mtp.layer in name and "scale" in name for name in names)
    return spec if is_quantized else replace(spec, quantization=None)


def _list_tensors(config: GroupConfig) -> Collection[str]:
    """Empty for a checkpoint of one file that has not been fetched. The load reports a file that is damaged."""
    if config.weight_index:
        return config.weight_index
    try:
        file: Any = safe_open(config.weight_paths[0], framework="numpy")
        return list(file.keys())
    except (OSError, SafetensorError):
        return ()
