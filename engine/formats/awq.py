"""AWQ in its GEMM layout: unsigned nibbles and their zeros, both packed into int32 along the outputs."""

import torch
from torch import Tensor
from torch.nn import functional

from shardstep.engine.formats.bits import to_bytes, unpack_nibbles
from shardstep.engine.formats.settings import Settings, match_parts
from shardstep.engine.formats.tensors import FLOATS, StoredTensors, ceil_divide
from shardstep.engine.kernels.quantized import Quantized
from shardstep.engine.spec.quantization import Quantization, Scheme

_NIBBLE_OF_COLUMN = (0, 4, 1, 5, 2, 6, 3, 7)


def describe(settings: Settings) -> Quantization:
    for name in ("version", "format", "checkpoint_format"):
        settings.choose(name, ["gemm"], "gemm")
    if settings.get("backend", str, "") == "llm-awq":
        raise settings.refusal("backend", "Only AutoAWQ's layout is supported.")
    skipped = match_parts(["lm_head", *settings.names("modules_to_not_convert")])
    return Quantization("awq", describe_scheme(settings, "awq"), skipped=skipped)


def describe_scheme(settings: Settings, layout: str) -> Scheme:
    settings.choose("bits", [4])
    return Scheme(layout, "int4", settings.group_size(128), has_zeros=True)


def read(tensors: StoredTensors, scheme: Scheme) -> Quantized:
    num_words, num_groups = ceil_divide(tensors.width, 8), tensors.count_groups(scheme)
    codes = _take_columns(tensors.whole(".qweight", ["I32"], (tensors.depth, num_words)), tensors.columns)
    zeros = unpack_nibbles(_take_columns(tensors.whole(".qzeros", ["I32"], (num_groups, num_words)), tensors.columns))
    scales = tensors.whole(".scales", FLOATS, (num_groups, tensors.width))[:, tensors.own].T
    return tensors.quantized(scheme, codes, scales, zeros[:, :num_groups].view(torch.int8) - 8)


def _take_columns(words: Tensor, columns: Tensor) -> Tensor:
    """Those columns as rows, each with the nibbles of two rows of `words` in a byte."""
    first, stop = (int(columns[0]) // 8, int(columns[-1]) // 8 + 1) if len(columns) else (0, 0)
    fields = to_bytes(words[:, first:stop])
    fields = functional.pad(fields, (0, 0, 0, 1)) if len(fields) % 2 else fields
    even, odd = fields[0::2], fields[1::2]
    # The rows are the low nibbles of every byte, and then the high ones.
    rows = torch.cat([even & 15 | odd * 16, even >> 4 | odd & 0xF0], dim=1).T.contiguous()
    nibbles = torch.tensor(_NIBBLE_OF_COLUMN)[columns % 8]
    return rows.index_select(0, nibbles % 2 * fields.shape[1] + 4 * (columns // 8 - first) + nibbles // 2)
