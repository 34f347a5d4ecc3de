"""GPTQ: unsigned codes, packed into int32 along the inputs, and zeros that are packed along the outputs."""

from shardstep.engine.formats.bits import to_bytes, to_codes, to_signed
from shardstep.engine.formats.regroup import reorder
from shardstep.engine.formats.settings import Settings, match_parts
from shardstep.engine.formats.tensors import FLOATS, StoredTensors, ceil_divide
from shardstep.engine.kernels.quantized import Quantized
from shardstep.engine.spec.quantization import Quantization, Scheme

_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}


def describe(settings: Settings) -> Quantization:
    settings.forbid("is_marlin_format", "adapter", "rotation")
    settings.choose("pack_dtype", ["int32"], "int32")
    key = "checkpoint_format" if "checkpoint_format" in settings else "format"
    layout = settings.choose(key, ["gptq", "gptq_v2"], "gptq")
    skipped = [] if settings.get("lm_head", bool, False) else [*match_parts(["lm_head"])]
    usual, patterns = describe_scheme(settings, layout), []
    for rule, changes in settings.sections("dynamic").items():
        pattern = settings.pattern("dynamic", rule.removeprefix("-:").removeprefix("+:"))
        if rule.startswith("-:"):
            skipped.append(pattern)
        else:
            changes.forbid("adapter")
            patterns.append((pattern, describe_scheme(changes.over(settings), layout)))
    return Quantization("gptq", usual, patterns=tuple(patterns), skipped=tuple(skipped))


def describe_scheme(settings: Settings, layout: str) -> Scheme:
    bits, size = settings.choose("bits", [4, 8]), settings.group_size(128)
    return Scheme(
        layout,
        "int4" if bits == 4 else "int8",
        size,
        has_zeros=not settings.get("sym", bool, True),
        is_reordered=size is not None and settings.get("desc_act", bool, False),
    )


def read(tensors: StoredTensors, scheme: Scheme) -> Quantized:
    bits, width, num_groups = scheme.bits, tensors.width, tensors.count_groups(scheme)
    words = tensors.whole(".qweight", ["I32"], (ceil_divide(tensors.depth * bits, 32), width))
    scales = tensors.whole(".scales", FLOATS, (num_groups, width))[:, tensors.own].T
    zeros = tensors.whole(".qzeros", ["I32"], (num_groups, ceil_divide(width * bits, 32)))
    zeros = zeros if len(tensors.columns) else zeros[:, :0]  # A rehearsal reads no values.
    if scheme.layout == "gptq":  # The first version takes one from each zero, by a subtraction of whole words.
        zeros = zeros + _ONE_IN_EACH_FIELD[bits]
    zeros = to_signed(zeros, bits)[:, :width]
    # All the columns decide whether there are zeros, so that the kernels take the same path at every tp.
    own_zeros = zeros[:, tensors.own].T if scheme.has_zeros or zeros.any() else None
    matrix = tensors.quantized(scheme, to_codes(to_bytes(words[:, tensors.own].T), bits), scales, own_zeros)
    return reorder(matrix, tensors.order(".g_idx", scheme))
