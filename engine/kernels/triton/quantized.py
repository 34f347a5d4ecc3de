"""Quantised weights, unpacked in registers. They lie in memory as kernels/quantized.py describes.

A tile of weights is scaled in fp32 and rounded to the pool's dtype, and is then multiplied as a 16-bit one would be.
So groups may have any size, and the order of the sums is that of the depth. A scale or factor that holds for a whole
column is applied to the sum instead. e4m3 weights can also meet e4m3 inputs on FP8 tensor cores.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardstep.engine.kernels.quantized import Quantized
from shardstep.engine.kernels.triton.elements import dot
from shardstep.engine.kernels.triton.tiles import Gpu

_WHOLE = tl.constexpr(1 << 30)  # The GROUP of a matrix with one scale for each column, whatever its depth.
_E4M3_MAX = tl.constexpr(448.0)
_INPUT_GROUP = 128  # The depth of every quantised tile on a GPU that has FP8.
_INPUT_GROUPS = 16


def weight_arguments(gpu: Gpu, weight: Tensor | Quantized) -> dict[str, Any]:
    """How a matrix is passed to a kernel. CODE is None for one that is not quantised."""
    if isinstance(weight, Tensor):
        absent = dict.fromkeys(["scales", "zeros", "factors", "CODE", "GROUP"])
        return absent | {"weight": weight, "weight_stride": weight.shape[1], "depth": weight.shape[1]}
    is_native = weight.code == "e4m3" and gpu.has_fp8
    return {
        "weight": weight.codes.view(torch.float8_e4m3fn) if is_native else weight.codes,
        "scales": weight.scales, "zeros": weight.zeros, "factors": weight.factors,
        "weight_stride": weight.codes.shape[1], "depth": weight.depth,
        "CODE": weight.code, "GROUP": _WHOLE.value if weight.scales.shape[1] == 1 else weight.group_size,
    }  # fmt: skip


def suits_fp8_cores(gpu: Gpu, weight: Tensor | Quantized) -> bool:
    """Each group of inputs must lie within one group of the weights."""
    is_e4m3 = isinstance(weight, Quantized) and weight.code == "e4m3"
    return gpu.has_fp8 and is_e4m3 and weight_arguments(gpu, weight)["GROUP"] % _INPUT_GROUP == 0


def quantize_inputs(x: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    """Returns [row, input] in e4m3, and a scale for each [row, group]. No row's values depend on another's."""
    (rows, depth), num_groups = x.shape, triton.cdiv(x.shape[1], group_size)
    codes, scales = (
        x.new_empty(rows, depth, dtype=torch.float8_e4m3fn),
        x.new_empty(rows, num_groups, dtype=torch.float32),
    )
    _quantize_inputs[rows, triton.cdiv(num_groups, _INPUT_GROUPS)](
        x, codes, scales, depth, x.stride(0), GROUP=group_size, GROUPS=_INPUT_GROUPS
    )
    return codes, scales


@triton.jit
def _quantize_inputs(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, depth: tl.tensor, x_stride: tl.tensor,
    GROUP: tl.constexpr, GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    row, groups = tl.program_id(0).to(tl.int64), tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    inputs = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    values = tl.load(x + row * x_stride + inputs, inputs < depth, 0.0).to(tl.float32)
    # The maximum would pass over a NaN, which must reach the sampler.
    sizes = tl.where(values == values, tl.abs(values), float("inf"))
    scale = tl.maximum(tl.max(sizes, 1) / _E4M3_MAX, 1e-30)
    tl.store(codes + row * depth + inputs, (values / scale[:, None]).to(tl.float8e4nv), inputs < depth)
    tl.store(scales + row * tl.cdiv(depth, GROUP) + groups, scale, groups * GROUP < depth)


@triton.jit
def decode(codes: tl.tensor, zeros: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    """Each code's value less its zero, in fp32. Moving bits into a float's fields is quicker than a conversion."""
    if codes.dtype == tl.float8e4nv:
        values = codes.to(tl.float16).to(tl.float32)
    elif CODE == "int8":  # The low bits of 2^23 count in ones.
        values = (codes.to(tl.int32) ^ 0x4B000080).to(tl.float32, bitcast=True) - (8388736.0 + zeros)
    elif CODE == "int4":
        values = (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - (8388616.0 + zeros)
    elif CODE == "e4m3":  # As a float16 it is 2^8 times too small, whether or not it is subnormal.
        bits = codes.to(tl.int32)
        bits = tl.where(bits & 0x7F == 0x7F, 0x7E00, (bits & 0x80) << 8 | (bits & 0x7F) << 7)
        values = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    else:  # The product has one copy of e2m1 at the sign and one at the exponent's end. That is 2^126 times too small.
        values = (codes.to(tl.uint32) * 0x10400000 & 0x81C00000).to(tl.float32, bitcast=True) * 2.0**126
    return values


@triton.jit
def _load_groups(
    table: tl.tensor, columns: tl.tensor, step: tl.tensor, depth: tl.tensor, DEPTH: tl.constexpr, GROUP: tl.constexpr
) -> tl.tensor:
    """The scale or zero of each [column, input] of a step. No run of RUN inputs crosses a group's edge."""
    RUN: tl.constexpr = DEPTH if GROUP % DEPTH == 0 else GROUP & -GROUP
    inputs = step * DEPTH + tl.arange(0, DEPTH // RUN)[None, :] * RUN
    values = tl.load(table + columns[:, None] * tl.cdiv(depth, GROUP) + inputs // GROUP, inputs < depth, 0)
    values = values.to(tl.float32)
    if RUN < DEPTH:
        values = tl.broadcast_to(values[:, :, None], (columns.shape[0], DEPTH // RUN, RUN))
        values = tl.reshape(values, (columns.shape[0], DEPTH))
    return values


@triton.jit
def _load_codes(
    weight: tl.tensor, columns: tl.tensor, first: tl.tensor, stride: tl.tensor,
    BYTES: tl.constexpr, IS_RAGGED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    offsets = first + tl.arange(0, BYTES)[None, :]
    addresses = weight + columns[:, None] * stride + offsets
    return tl.load(addresses, offsets < stride, 0.0) if IS_RAGGED else tl.load(addresses)


@triton.jit
def load_weights(
    weight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, columns: tl.tensor, step: tl.tensor, stride: tl.tensor,
    depth: tl.tensor, DEPTH: tl.constexpr, IS_RAGGED: tl.constexpr, CODE: tl.constexpr, GROUP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[column, input] in fp32 for the inputs from step * DEPTH on, still without `column_scales`."""
    if CODE == "int4" or CODE == "e2m1":
        pairs = _load_codes(weight, columns, step * (DEPTH // 2), stride, DEPTH // 2, IS_RAGGED)
        codes = tl.interleave(pairs & 15, pairs >> 4)
    else:
        codes = _load_codes(weight, columns, step * DEPTH, stride, DEPTH, IS_RAGGED)
    values = decode(codes, 0.0 if zeros is None else _load_groups(zeros, columns, step, depth, DEPTH, GROUP), CODE)
    if GROUP != _WHOLE:
        values *= _load_groups(scales, columns, step, depth, DEPTH, GROUP)
    return values


@triton.jit
def column_scales(scales: tl.tensor, factors: tl.tensor, columns: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    values = tl.full(columns.shape, 1.0, tl.float32)
    if GROUP == _WHOLE:
        values *= tl.load(scales + columns).to(tl.float32)
    if factors is not None:
        values *= tl.load(factors + columns)
    return values


@triton.jit
def sum_quantized_tile(
    x: tl.tensor, x_scales: tl.tensor, rows: tl.tensor, is_row: tl.tensor, x_stride: tl.tensor,
    weight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, factors: tl.tensor, columns: tl.tensor,
    weight_stride: tl.tensor, depth: tl.tensor, first_step: tl.tensor, end_step: tl.tensor,
    DEPTH: tl.constexpr, IS_RAGGED: tl.constexpr, CODE: tl.constexpr, GROUP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns [row, column]. With `x_scales`, `x` is in e4m3, with a scale for each step of DEPTH inputs.

    The weights are the left operand, because that is the one that tensor cores can take from registers.
    """
    steps = tl.arange(0, DEPTH)[:, None]
    inputs = x + rows[None, :] * x_stride + steps
    total = tl.zeros((columns.shape[0], rows.shape[0]), tl.float32)
    for step in range(first_step, end_step):
        has_input = is_row[None, :]
        if IS_RAGGED:
            has_input = has_input & (step * DEPTH + steps < depth)
        part = tl.load(inputs + step * DEPTH, has_input, 0.0)
        if x_scales is None:
            weights = load_weights(
                weight, scales, zeros, columns, step, weight_stride, depth, DEPTH, IS_RAGGED, CODE, GROUP
            )
            total = dot(weights, part, total)
        else:
            # FP8 tensor cores keep fewer bits of a sum than fp32 has, so each step is summed from zero.
            product = tl.dot(_load_codes(weight, columns, step * DEPTH, weight_stride, DEPTH, IS_RAGGED), part)
            product *= tl.load(x_scales + step + tl.where(is_row, rows, 0).to(tl.int32) * tl.cdiv(depth, DEPTH))[
                None, :
            ]
            if GROUP != _WHOLE:
                product *= _load_groups(scales, columns, step, depth, DEPTH, GROUP)
            total += product
    return tl.trans(total * column_scales(scales, factors, columns, GROUP)[:, None])
