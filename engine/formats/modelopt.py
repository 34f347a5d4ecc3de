"""NVIDIA's ModelOpt. Its settings are in config.json, or under `quantization` in hf_quant_config.json."""

from shardstep.engine.formats.settings import Settings, match_parts
from shardstep.engine.formats.tensors import StoredTensors, ceil_divide
from shardstep.engine.kernels.quantized import Quantized
from shardstep.engine.spec.quantization import Quantization, Scheme

_NVFP4 = Scheme("modelopt_nvfp4", "e2m1", 16)
_SCHEMES = {
    "FP8": Scheme("bytes", "e4m3", block_width=None),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("bytes", "e4m3"),
    "FP8_PB_WO": Scheme("bytes", "e4m3", 128, 128),
    "MXFP8": Scheme("bytes", "e4m3", 32),
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
}


def describe(settings: Settings) -> Quantization | None:
    """None if only the cache is quantised."""
    settings = settings.section("quantization") if "quantization" in settings else settings
    if "quant_algo" not in settings and "kv_cache_quant_algo" in settings:
        return None
    skipped = match_parts(settings.names("exclude_modules", "ignore"))
    if settings.choose("quant_algo", [*_SCHEMES, "MIXED_PRECISION"]) in _SCHEMES:
        return Quantization("modelopt", _describe_scheme(settings), skipped=skipped)
    named = {name: _describe_scheme(layer) for name, layer in settings.sections("quantized_layers").items()}
    return Quantization("modelopt", named=named, skipped=skipped)


def _describe_scheme(settings: Settings) -> Scheme:
    settings.forbid("pre_quant_scale", "has_zero_point")
    scheme = _SCHEMES[settings.choose("quant_algo", _SCHEMES)]
    if scheme.group_size:
        settings.choose("group_size", [scheme.group_size], scheme.group_size)
    return scheme


def read_nvfp4(tensors: StoredTensors, scheme: Scheme) -> Quantized:
    codes = tensors.codes(".weight", "U8", ceil_divide(tensors.depth, 2))
    scales = tensors.scales(".weight_scale", ["F8_E4M3"], scheme)
    return tensors.quantized(scheme, codes, scales, factors=tensors.factors(".weight_scale_2"))
