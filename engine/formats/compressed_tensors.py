"""compressed-tensors, which llm-compressor writes. Each of its config groups has a scheme and the modules it is for."""

import re

import torch
from torch import Tensor

from shardstep.engine.errors import EngineError
from shardstep.engine.formats.bits import to_codes, to_signed
from shardstep.engine.formats.regroup import reorder
from shardstep.engine.formats.settings import Settings
from shardstep.engine.formats.tensors import EXPONENTS, FLOATS, StoredTensors, ceil_divide
from shardstep.engine.kernels.quantized import Quantized
from shardstep.engine.spec.quantization import Code, Quantization, Scheme

# For each `format`: our layout, and the code for each `type` and `num_bits`. Unpacked int4 takes a byte a weight.
_FORMATS: dict[str, tuple[str, dict[tuple[str, int], Code]]] = {
    "float-quantized": ("bytes", {("float", 8): "e4m3"}),
    "int-quantized": ("bytes", {("int", 8): "int8", ("int", 4): "int8"}),
    "naive-quantized": ("bytes", {("float", 8): "e4m3", ("int", 8): "int8", ("int", 4): "int8"}),
    "mxfp8-quantized": ("bytes", {("float", 8): "e4m3"}),
    "pack-quantized": ("words", {("int", 4): "int4", ("int", 8): "int8"}),
    "nvfp4-pack-quantized": ("nvfp4", {("float", 4): "e2m1"}),
    "mxfp4-pack-quantized": ("mxfp4_rows", {("float", 4): "e2m1"}),
}


def describe(settings: Settings) -> Quantization | None:
    """None if only activations or the cache are quantised."""
    settings.section("transform_config").forbid("config_groups")
    settings.section("sparsity_config").choose("format", ["dense"], "dense")  # Dense storage has its zeros written out.
    settings.forbid("moe_sparsity_config", "quantization_config")
    targets = {
        target: _describe_scheme(group, settings)
        for group in settings.sections("config_groups").values()
        if "weights" in group
        for target in group.names("targets")
    }
    if not targets:
        return None
    patterns = [(target, scheme) for target, scheme in sorted(targets.items()) if target.startswith("re:")]
    ignored = settings.names("ignore")
    skipped = [settings.pattern("ignore", each[3:]) for each in ignored if each.startswith("re:")]
    skipped.append(f"({'|'.join(re.escape(each) for each in ignored)})$")
    return Quantization(
        "compressed-tensors",
        linear=targets.get("Linear"),
        embedding=targets.get("Embedding"),
        named=targets,
        patterns=tuple((settings.pattern("config_groups", target[3:]), scheme) for target, scheme in patterns),
        skipped=tuple(skipped),
    )


def _describe_scheme(group: Settings, settings: Settings) -> Scheme:
    layout, codes = _FORMATS[(group if "format" in group else settings).choose("format", _FORMATS)]
    weights = group.section("weights")
    weights.forbid("dynamic")
    kind = weights.choose("type", sorted({kind for kind, _ in codes}), "int")
    code = codes[kind, weights.choose("num_bits", [bits for each, bits in codes if each == kind], 8)]
    has_zeros = not weights.choose("symmetric", [True, False] if kind == "int" else [True], True)
    if code == "e2m1":
        return Scheme(layout, code, weights.choose("group_size", [16 if layout == "nvfp4" else 32]))
    implied = "group" if weights.group_size() else "channel" if "group_size" in weights else "tensor"
    strategy = weights.choose("strategy", ["tensor", "channel", "group", "block"], implied)
    width, size = (None if strategy == "tensor" else 1), (weights.group_size(0) if strategy == "group" else None)
    if strategy == "block":
        width, size = weights.block("block_structure")
    order = weights.choose("actorder", [False, "weight", "static", True, "group", "dynamic"], False)
    return Scheme(layout, code, size, width, has_zeros, strategy == "group" and order in (True, "group", "dynamic"))


def read_bytes(tensors: StoredTensors, scheme: Scheme) -> Quantized:
    codes = tensors.codes(".weight", "I8" if scheme.code == "int8" else "F8_E4M3", tensors.depth)
    zeros = tensors.grid(".weight_zero_point", ["I8"], scheme) if scheme.has_zeros else None
    return _finish(tensors, scheme, codes, zeros)


def read_words(tensors: StoredTensors, scheme: Scheme) -> Quantized:
    """Codes are packed into int32 along the inputs. Zeros are packed along the outputs, except in old files."""
    fields = tensors.codes(".weight_packed", "I32", ceil_divide(tensors.depth * scheme.bits, 32))
    if ".weight_shape" in tensors:
        stated, sizes = tensors.whole(".weight_shape", ["I64", "I32"], (2,)).tolist(), [tensors.width, tensors.depth]
        if stated != sizes:
            raise EngineError(f"{tensors.name}.weight_shape is {stated}; the config calls for {sizes}.")
    name, zeros = ".weight_zero_point", None
    if scheme.has_zeros and scheme.block_width == 1 and tensors.whole(name, ["I32", "I8"]).dtype == torch.int32:
        shape = (ceil_divide(tensors.width * scheme.bits, 32), tensors.count_groups(scheme))
        zeros = to_signed(tensors.whole(name, ["I32"], shape).T, scheme.bits)[:, tensors.own].T
    elif scheme.has_zeros:
        zeros = tensors.grid(name, ["I8"], scheme)
    return _finish(tensors, scheme, to_codes(fields, scheme.bits), zeros)


def read_fp4(tensors: StoredTensors, scheme: Scheme) -> Quantized:
    """The global scale of NVFP4 divides here, where ModelOpt's multiplies."""
    codes, is_nvfp4 = tensors.codes(".weight_packed", "U8", ceil_divide(tensors.depth, 2)), scheme.layout == "nvfp4"
    scales = tensors.scales(".weight_scale", ["F8_E4M3"] if is_nvfp4 else EXPONENTS, scheme)
    factors = 1 / tensors.factors(".weight_global_scale") if is_nvfp4 else None
    return tensors.quantized(scheme, codes, scales, factors=factors)


def _finish(tensors: StoredTensors, scheme: Scheme, codes: Tensor, zeros: Tensor | None) -> Quantized:
    # Some releases store the zeros of a symmetric scheme too.
    if not scheme.has_zeros and ".weight_zero_point" in tensors:
        stored = tensors.whole(".weight_zero_point", ["I8", "F8_E4M3", *FLOATS])
        if stored.float().any():
            raise EngineError(f"{tensors.name}.weight_zero_point is not zero, though the config says symmetric.")
    is_mxfp8 = scheme.code == "e4m3" and scheme.group_size == 32
    scales = tensors.scales(".weight_scale", (*FLOATS, *EXPONENTS) if is_mxfp8 else FLOATS, scheme)
    return reorder(tensors.quantized(scheme, codes, scales, zeros), tensors.order(".weight_g_idx", scheme))
