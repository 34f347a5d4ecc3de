"""What a PEFT adapter's config and tensors mean for a model, or why they cannot be served as PEFT would."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import regex

from shardstep.cluster.api.errors import InvalidRequest, brief
from shardstep.engine.spec.adapters import LowRank, list_adaptable
from shardstep.engine.spec.layers import Attention
from shardstep.engine.spec.matrices import RankMatrices
from shardstep.engine.spec.model import ModelSpec
from shardstep.engine.spec.sharding import Sharding

MAX_RANK = 512
# Any other setting that is switched on changes what the adapter computes, or may in a later PEFT.
_UNDERSTOOD = {
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "fan_in_fan_out"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "ensure_weight_tying"),
    *("peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision", "inference_mode"),
    *("lora_dropout", "runtime_config", "megatron_config", "megatron_core", "qalora_group_size"),
    *("eva_config", "loftq_config", "corda_config", "merge_weights"),
}
_NOTES = "unsloth_"  # Unsloth adds how it trained the adapter. PEFT does not read that.
# PEFT's other ways to initialise an adapter change the model's own weights when it is loaded.
_ALLOWED: dict[str, list[object]] = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],
}
_TENSOR = regex.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_TOWERS = ("vision_tower.", "visual.", "audio_tower.", "multi_modal_projector.", "embed_vision.", "embed_audio.")
_PATTERN_SECONDS = 1.0


def read_modules(config: Mapping[str, Any], shapes: Mapping[str, Sequence[int]], spec: ModelSpec) -> dict[str, LowRank]:
    """`config` is adapter_config.json, and `shapes` has those of its tensors. Raises InvalidRequest."""
    _check_settings(config)
    matrices = RankMatrices(Sharding(spec, 1), 0)
    shares = (share for layer in range(len(spec.layers)) for share in list_adaptable(spec, matrices, layer))
    sizes = {part.name: (part.width, share.depth) for share in shares for part in share.parts}
    pairs: dict[str, dict[str, str]] = {}
    for name in sorted(shapes):  # safetensors lists them in another order each time, and a refusal names the first.
        if not (match := _TENSOR.fullmatch(name)):
            raise _refusal(f"has the tensor {brief(name, 200)}, which is no LoRA matrix of a linear layer")
        if not any(tower in name for tower in _TOWERS):  # Those never run.
            pairs.setdefault(match[1], {})[match[2]] = name
    modules, unused = {}, _list_unused(spec)
    for module, pair in pairs.items():
        if (own := spec.names.respell(module)) in unused:
            continue
        if own not in sizes:
            raise _refusal(
                f"has {brief(module, 200)} among its target_modules. The model has no such module, or it is one that "
                "cannot be adapted: an embedding, the head, a routed expert or kv_b_proj"
            )
        if setting := _find_excluding(config, module):
            raise _refusal(f"has tensors for {module}, which its {setting} leaves out")
        rank, (width, depth) = _find_setting(config, "r", "rank_pattern", module), sizes[own]
        if rank > MAX_RANK:
            raise _refusal(f"has r={rank:g}, and the most is {MAX_RANK}")
        for side, shape in (("A", [rank, depth]), ("B", [width, rank])):
            if (found := list(shapes[pair[side]]) if side in pair else "missing") != shape:
                raise _refusal(f"has {module}.lora_{side} as {found}; its r and this model call for {shape}")
        scale = _find_setting(config, "lora_alpha", "alpha_pattern", module)
        modules[own] = LowRank(
            pair["A"], pair["B"], int(rank), scale / (math.sqrt(rank) if config.get("use_rslora") else rank)
        )
    if not modules:
        raise _refusal("changes none of the model's text layers")
    return modules


def _list_unused(spec: ModelSpec) -> set[str]:
    """A layer that reads another's keys and values never runs its own k_proj and v_proj, which Gemma 4's files have."""
    return {
        spec.names.layer.format(index) + name
        for index, layer in enumerate(spec.layers)
        if isinstance(layer.mixer, Attention) and layer.mixer.cache_layer is not None
        for name in spec.names.qkv[1:]
    }


def _check_settings(config: Mapping[str, Any]) -> None:
    if "peft_type" not in config:
        raise _refusal("has no peft_type in its adapter_config.json")
    for name, value in sorted(config.items(), key=lambda item: item[0] != "peft_type"):
        if value and name not in _UNDERSTOOD and not name.startswith(_NOTES) and value not in _ALLOWED.get(name, []):
            raise _refusal(
                f"has {brief(name)}={brief(value)}, which is not supported. Merge it into the model with "
                "merge_and_unload(), and serve that. If it is only a note and no setting of PEFT's, remove it"
            )


def _find_excluding(config: Mapping[str, Any], module: str) -> str | None:
    """The setting for which PEFT would ignore the module's tensors, if there is one."""

    def names_it(setting: str) -> bool:
        try:
            if isinstance(names := config.get(setting) or (), str):
                return names == "all-linear" or bool(regex.fullmatch(names, module, timeout=_PATTERN_SECONDS))
            return any(f".{module}".endswith(f".{name}") for name in names)
        except (TypeError, TimeoutError, regex.error) as error:
            raise _refusal(f"has {setting} that are neither a list of names nor a regular expression") from error

    if config.get("target_modules") and not names_it("target_modules"):
        return "target_modules"
    if names_it("exclude_modules"):
        return "exclude_modules"
    layers, layer = config.get("layers_to_transform"), next(int(part) for part in module.split(".") if part.isdigit())
    if layers not in (None, []) and layer not in (layers if isinstance(layers, list) else [layers]):
        return "layers_to_transform"
    return None


def _find_setting(config: Mapping[str, Any], name: str, patterns_name: str, module: str) -> float:
    """The first pattern that matches the end of the module's name gives it a value of its own."""
    try:
        patterns = (config.get(patterns_name) or {}).items()
        own = (value for key, value in patterns if regex.match(rf"(.*\.)?({key})$", module, timeout=_PATTERN_SECONDS))
        value = next(own, config.get(name, 8))
    except (AttributeError, TimeoutError, regex.error) as error:
        raise _refusal(f"has a {patterns_name} that is no object from regular expressions to numbers") from error
    if not isinstance(value, int | float) or not math.isfinite(value) or (name == "r" and value < 1):
        raise _refusal(f"has {name}={brief(value)} for {module}, which is not a usable number")
    return value


def _refusal(what: str) -> InvalidRequest:
    return InvalidRequest(f"The adapter {what}.", "path")
