"""From a config to a spec, or to a refusal that names what we cannot run."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import transformers

from shardstep.cluster.api.errors import ShardstepError, describe
from shardstep.cluster.models.families import FAMILIES
from shardstep.cluster.models.files import ModelFiles
from shardstep.cluster.models.layout import read_json
from shardstep.cluster.models.overrides import check_overrides
from shardstep.cluster.models.quantization import describe_quantization
from shardstep.cluster.models.rotary import merge_rope_scaling, read_context, read_short_context
from shardstep.engine.model.fallback import SAME_ARCHITECTURE, outline_modules, read_config
from shardstep.engine.spec.model import FallbackSpec, ModelSpec

_LAYER_TYPES = ("full_attention", "sliding_attention")
_RECURRENT_LAYER_TYPES = ("full_attention", "linear_attention")
# The check at load sees only short prompts, and some of these take effect only after thousands of tokens.
_UNSUPPORTED = (
    "is_encoder_decoder",
    "add_cross_attention",
    "use_bidirectional_attention",
    "attention_chunk_size",
    "attn_temperature_tuning",
    "alibi",
)


def describe_model(files: ModelFiles, trust_remote_code: bool) -> tuple[ModelSpec | FallbackSpec, Any]:
    """Returns the spec, and transformers' config."""
    stored = files.read_json("config.json")
    model_type = str(stored.get("model_type"))
    model_type = SAME_ARCHITECTURE.get(model_type, model_type)
    if model_type not in transformers.CONFIG_MAPPING and not (trust_remote_code and "auto_map" in stored):
        hint = " It comes with its own code, which runs only with trust_remote_code." if "auto_map" in stored else ""
        raise ShardstepError(f"{files.name} has the model type {model_type}, which transformers does not know.{hint}")
    has_family = model_type in FAMILIES
    try:
        read = partial(read_config, str(files.folder), trust_remote_code and not has_family)
        if files.config_overrides:
            check_overrides(files.config_overrides, read_json(files.folder / "config.json"), read(None))
        config = read(files.config_overrides)
        is_mended = merge_rope_scaling(config, stored)
        _refuse_unsupported(config, files.name)
        quantization = describe_quantization(files, config)
        # transformers may have chosen another type than the stored one.
        if family := FAMILIES.get(config.model_type):
            unit = math.lcm(*(scheme.group_size or 1 for scheme in quantization.schemes)) if quantization else 1
            return replace(family(config).checked(), quantization=quantization, mlp_unit=unit), config
        if quantization:
            raise ShardstepError(
                f"{files.name} is not supported, because of its quantization_config ({quantization.name}): "
                f"{config.model_type} runs on transformers' own modules, which take only unquantised checkpoints."
            )
        return _describe_fallback(config, files, trust_remote_code, is_mended), config
    except ShardstepError:
        raise
    except Exception as error:
        raise ShardstepError(f"Cannot use the config of {files.name}: {describe(error)}") from error


def _refuse_unsupported(config: Any, name: str) -> None:
    text = config.get_text_config()
    # Attention in both directions among the tokens of an image leaves text alone.
    stated = {feature: getattr(config, feature, None) or getattr(text, feature, None) for feature in _UNSUPPORTED}
    found = [feature for feature, value in stated.items() if value and value != "vision"]
    kinds = (
        _RECURRENT_LAYER_TYPES
        if config.model_type in FAMILIES and hasattr(text, "linear_key_head_dim")
        else _LAYER_TYPES
    )
    found += sorted({f"{kind} layers" for kind in getattr(text, "layer_types", None) or () if kind not in kinds})
    found += ["is_causal=False"] if getattr(text, "is_causal", True) is False else []
    if found:
        raise ShardstepError(f"{name} ({config.model_type}) is not supported, because of its {', '.join(found)}.")
    # Such a checkpoint would load, and its embeddings would be taken for an output layer.
    for architecture in config.architectures or ():
        if any(task in architecture for task in ("Classification", "QuestionAnswering", "MaskedLM")):
            raise ShardstepError(f"{name} is not supported: a {architecture} does not generate text.")


def _describe_fallback(config: Any, files: ModelFiles, trust_remote_code: bool, has_mended_rope: bool) -> FallbackSpec:
    is_remote = trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    text = config.get_text_config()
    # transformers has a causal class for BERT and its kin too, which attends both ways unless is_decoder is set.
    is_masked = config.model_type == "bert-generation" or type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if is_masked and not is_remote and not getattr(text, "is_decoder", False):
        raise ShardstepError(
            f"{files.name} ({config.model_type}) is not supported: it is an encoder, and generates no text."
        )
    if not is_remote and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        cause = "it is not a causal language model"
        if text is not config:
            cause = f"its text model, {text.model_type}, is neither one of our families nor a causal model of its own"
        raise ShardstepError(f"{files.name} ({config.model_type}) is not supported: {cause}.")
    if not getattr(text, "max_position_embeddings", None):
        raise ShardstepError(
            f"{files.name} ({config.model_type}) is not supported: it states no max_position_embeddings, as with ALiBi "
            "or a recurrent state."
        )
    model = outline_modules(config, trust_remote_code)
    _refuse_own_attention(model, files.name)
    # transformers' modules would take longrope's frequencies from the longest sequence of a batch, for all of them.
    sizes = (
        text.vocab_size,
        min(read_context(text), read_short_context(text) or read_context(text)),
        model.num_parameters(),
    )
    rope_parameters = text.rope_parameters if has_mended_rope else None
    return FallbackSpec(str(files.folder), trust_remote_code, *sizes, rope_parameters, files.config_overrides or None)


def _refuse_own_attention(model: Any, name: str) -> None:
    """A rank would refuse such a model too, but only after it had loaded the weights."""
    parts = [module for module in model.modules() if isinstance(module, transformers.PreTrainedModel)]
    if not any(getattr(part, "_can_set_attn_implementation", lambda: True)() for part in parts):
        raise ShardstepError(
            f"{name} ({model.config.model_type}) is not supported: its layers do not use transformers' attention "
            "registry."
        )
