"""Reading transformers' generation settings as a `Sampling`, without importing transformers."""

import math
from collections.abc import Mapping
from typing import Any

from shardstep.cluster.api.errors import InvalidRequest, brief
from shardstep.engine.core.sampling import Sampling

SAMPLING_NAMES = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "num_return_sequences": "n",
    "stop_strings": "stop",
    **{name: name for name in ("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")},
}
"""From transformers' name for a setting to the name of the sampling field."""
# These say how transformers computes, or describe its tensors; they do not change which tokens come out.
_WITHOUT_EFFECT = {
    *("bos_token_id", "pad_token_id", "decoder_start_token_id", "transformers_version", "return_dict_in_generate"),
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "continuous_batching_config"),
    *("compile_config", "disable_compile", "prefill_chunk_size", "low_memory", "renormalize_logits"),
}
# A setting that Shardstep lacks is harmless at the value that switches it off: the one here, or a false or empty one.
_OFF = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "typical_p", "length_penalty", "guidance_scale"), 1),
    "encoder_repetition_penalty": 1,
}
_INSTEAD = {"max_length": "max_new_tokens", "min_length": "min_new_tokens", "max_time": "timeout= of submit"}


def convert_generation_config(config: Any) -> Sampling:
    settings = config.to_dict()
    if settings.get("max_new_tokens"):
        settings.pop("max_length", None)  # transformers lets the one override the other.
    sampling, unsupported = read_settings(settings)
    if unsupported:
        named = [
            f"{name}={brief(settings[name])}" + (f" (use {_INSTEAD[name]})" if name in _INSTEAD else "")
            for name in unsupported
        ]
        raise InvalidRequest(f"These GenerationConfig fields are not supported: {', '.join(named)}.", unsupported[0])
    return sampling


def read_settings(settings: Mapping[str, Any]) -> tuple[Sampling, list[str]]:
    """The settings that Shardstep supports, and the names of the others."""
    fields: dict[str, Any] = {"logit_bias": {}}
    unsupported, eos = [], settings.get("eos_token_id")
    eos_ids = eos if isinstance(eos, list | tuple) else [eos]
    for name, value in settings.items():
        if value is None or name in _WITHOUT_EFFECT or name.startswith("_"):
            continue
        if name in SAMPLING_NAMES:
            fields[SAMPLING_NAMES[name]] = value
        elif name == "eos_token_id":  # It replaces the model's own, and -1 stands for none.
            fields |= {"stop_token_ids": [token_id for token_id in eos_ids if token_id != -1], "ignore_eos": True}
        elif (biases := _as_biases(name, value)) is not None:
            for token_id, bias in biases:
                if name != "bad_words_ids" or token_id not in eos_ids:  # transformers never bans EOS here.
                    fields["logit_bias"][token_id] = fields["logit_bias"].get(token_id, 0) + bias
        elif (value or name.endswith("_token_id")) and value != _OFF.get(name):
            unsupported.append(name)
    if fields.get("do_sample") is False:
        fields.pop("temperature", None)  # transformers' greedy search ignores it.
    return Sampling(**fields), unsupported


def _as_biases(name: str, value: Any) -> list[tuple[int, float]] | None:
    """The setting as logit biases, or None unless all that it does is raise, lower or ban single tokens."""
    try:
        if name == "suppress_tokens":
            return [(int(token_id), -math.inf) for token_id in value]
        if name == "bad_words_ids":
            return [(int(token_id), -math.inf) for (token_id,) in value]
        if name == "sequence_bias":
            pairs = value.items() if isinstance(value, dict) else value
            return [(int(token_id), float(bias)) for (token_id,), bias in pairs]
    except (TypeError, ValueError):
        pass
    return None
