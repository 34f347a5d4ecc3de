"""Kernels with a program for each row: norms, embeddings and rotary angles."""

import triton
import triton.language as tl
from torch import Tensor

from shardstep.engine.kernels.interface import Norm
from shardstep.engine.kernels.quantized import Quantized
from shardstep.engine.kernels.triton.quantized import column_scales, load_weights, weight_arguments
from shardstep.engine.kernels.triton.tiles import Gpu

_BLOCK = 1024


def normalise(x: Tensor, norm: Norm, out: Tensor, first_column: int = 0, accumulate: bool = False) -> None:
    """Set `out` to, or add to it, the columns of norm(x) from `first_column` on."""
    block = triton.next_power_of_2(x.shape[1])
    _normalise[(len(x),)](
        x, norm.weight, norm.bias, out, x.shape[1], x.stride(0), out.shape[1], out.stride(0), first_column,
        float(norm.epsilon), BLOCK=block, IS_CENTRED=norm.is_centred, ACCUMULATES=accumulate,
        num_warps=min(max(block // 512, 1), 8), enable_fp_fusion=False,
    )  # fmt: skip


def lookup(
    gpu: Gpu, table: Tensor | Quantized, ids: Tensor, first_id: int, out: Tensor, scale: float, accumulate: bool
) -> None:
    _lookup[len(out), triton.cdiv(out.shape[1], _BLOCK)](
        ids, out, first_id, len(table), out.stride(0), float(scale),
        BLOCK=_BLOCK, ACCUMULATES=accumulate, **weight_arguments(gpu, table),
    )  # fmt: skip


def rotary(positions: Tensor, frequencies: Tensor, scale: float, out: Tensor) -> None:
    count = len(frequencies)
    _rotary[(len(out),)](positions, frequencies, out, count, float(scale), triton.next_power_of_2(count), num_warps=1)


@triton.jit
def _normalise(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, width: tl.tensor, x_stride: tl.tensor,
    out_width: tl.tensor, out_stride: tl.tensor, first_column: tl.tensor, epsilon: tl.tensor,
    BLOCK: tl.constexpr, IS_CENTRED: tl.constexpr, ACCUMULATES: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    whole = tl.load(x + row * x_stride + columns, columns < width, 0.0).to(tl.float32)
    is_out = columns < out_width
    own = tl.load(x + row * x_stride + first_column + columns, is_out, 0.0).to(tl.float32)
    factors = tl.load(weight + first_column + columns, is_out, 0.0)
    if IS_CENTRED:
        mean = tl.sum(whole) / width
        whole, own = tl.where(columns < width, whole - mean, 0.0), own - mean
    own = own * tl.rsqrt(tl.sum(whole * whole) / width + epsilon) * factors
    if bias is not None:
        own += tl.load(bias + first_column + columns, is_out, 0.0)
    if ACCUMULATES:
        own += tl.load(out + row * out_stride + columns, is_out, 0.0)
    tl.store(out + row * out_stride + columns, own, is_out)


@triton.jit(do_not_specialize=["first_id", "num_ids"])
def _lookup(
    ids: tl.tensor, out: tl.tensor, first_id: tl.tensor, num_ids: tl.tensor, out_stride: tl.tensor, scale: tl.tensor,
    weight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, factors: tl.tensor, weight_stride: tl.tensor,
    depth: tl.tensor, BLOCK: tl.constexpr, ACCUMULATES: tl.constexpr, CODE: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    row, step = tl.program_id(0).to(tl.int64), tl.program_id(1)
    index = tl.load(ids + row).to(tl.int64) - first_id
    if (index < 0) | (index >= num_ids):
        return
    indices, columns = index + tl.arange(0, 1), step * BLOCK + tl.arange(0, BLOCK)[None, :]
    if CODE is None:
        values = tl.load(weight + index * depth + columns, columns < depth, 0.0).to(tl.float32)
    else:
        values = load_weights(weight, scales, zeros, indices, step, weight_stride, depth, BLOCK, True, CODE, GROUP)
        values *= column_scales(scales, factors, indices, GROUP)[:, None]
    values *= scale
    if ACCUMULATES:
        values += tl.load(out + row * out_stride + columns, columns < depth, 0.0)
    tl.store(out + row * out_stride + columns, values, columns < depth)


@triton.jit
def _rotary(
    positions: tl.tensor, frequencies: tl.tensor, out: tl.tensor, count: tl.tensor, scale: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, pairs = tl.program_id(0), tl.arange(0, BLOCK)
    angles = tl.load(positions + row).to(tl.float32) * tl.load(frequencies + pairs, pairs < count, 0.0)
    tl.store(out + row * 2 * count + pairs, tl.cos(angles) * scale, pairs < count)
    tl.store(out + row * 2 * count + count + pairs, tl.sin(angles) * scale, pairs < count)
