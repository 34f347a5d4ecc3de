"""FP8 as DeepSeek, Qwen, MiniMax, Mistral, AutoFP8 and FBGEMM write it: e4m3 weights, times a scale for each block."""

from dataclasses import replace

from shardstep.engine.formats.settings import Settings, match_parts
from shardstep.engine.formats.tensors import EXPONENTS, FLOATS, StoredTensors
from shardstep.engine.kernels.quantized import Quantized
from shardstep.engine.spec.quantization import Quantization, Scheme


def describe(settings: Settings) -> Quantization:
    settings.choose("fmt", ["e4m3", "float8_e4m3fn"], "e4m3")
    settings.choose("scale_fmt", ["float", "ue8m0"], "float")
    settings.choose("expert_dtype", ["fp8"], "fp8")
    width, size = settings.block("weight_block_size") if "weight_block_size" in settings else (1, None)
    skipped = match_parts(["lm_head", *settings.names("modules_to_not_convert", "ignored_layers")])
    return Quantization("fp8", Scheme("fp8", "e4m3", size, width), skipped=skipped)


def read(tensors: StoredTensors, scheme: Scheme) -> Quantized:
    """Despite its name, `weight_scale_inv` multiplies too."""
    codes, dtypes = tensors.codes(".weight", "F8_E4M3", tensors.depth), (*FLOATS, *EXPONENTS)
    name = ".weight_scale" if ".weight_scale" in tensors else ".weight_scale_inv"
    # Without blocks, the config does not say whether a scale is a column's or the whole matrix's.
    if scheme.group_size is None and tensors.whole(name, dtypes).numel() == 1:
        scheme = replace(scheme, block_width=None)
    return tensors.quantized(scheme, codes, tensors.scales(name, dtypes, scheme))
