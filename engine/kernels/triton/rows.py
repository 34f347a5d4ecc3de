"""Kernels with a program for each row: norms, gates, embeddings and rotary angles."""

import triton
import triton.language as tl
from torch import Tensor

from shardstep.engine.kernels.interface import Norm
from shardstep.engine.kernels.quantized import Quantized
from shardstep.engine.kernels.triton.elements import activate
from shardstep.engine.kernels.triton.quantized import column_scales, load_weights, weight_arguments
from shardstep.engine.kernels.triton.tiles import Gpu
from shardstep.engine.spec.model import Activation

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


def rotary(positions: Tensor, is_long: Tensor | None, frequencies: Tensor, scale: float, out: Tensor) -> None:
    """`frequencies` is [short | long][pair]."""
    count = frequencies.shape[1]
    _rotary[(len(out),)](
        positions, is_long, frequencies, out, count, float(scale), triton.next_power_of_2(count), num_warps=1
    )


def multiply(
    x: Tensor, out: Tensor, factor: float, gate: Tensor | None, activation: Activation, accumulate: bool
) -> None:
    num_heads, width = x.shape[1] if x.dim() == 3 else 1, x.shape[-1]
    _multiply[len(x), triton.cdiv(num_heads * width, _BLOCK)](
        x, out, gate, num_heads, width, x.stride(0), x.stride(-2), out.stride(0), out.stride(-2),
        *((0, 0) if gate is None else gate.stride()), float(factor), float(activation.limit), float(activation.slope),
        BLOCK=_BLOCK, ACTIVATION=activation.kind, ACCUMULATES=accumulate, enable_fp_fusion=False,
    )  # fmt: skip


def sum_squares(x: Tensor, out: Tensor) -> None:
    size = x.shape[1] // out.shape[1]
    _sum_squares[len(x), out.shape[1]](
        x, out, x.stride(0), out.stride(0), SIZE=size, BLOCK=triton.next_power_of_2(size), num_warps=1
    )


def normalise_share(x: Tensor, squares: Tensor, columns: Tensor, width: int, norm: Norm) -> None:
    _normalise_share[len(x), triton.cdiv(x.shape[1], _BLOCK)](
        x, squares, columns, norm.weight, len(columns), x.shape[1], width, x.stride(0), squares.stride(0),
        float(norm.epsilon), BLOCK=_BLOCK, COLUMNS=triton.next_power_of_2(len(columns)), enable_fp_fusion=False,
    )  # fmt: skip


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
def _multiply(
    x: tl.tensor, out: tl.tensor, gate: tl.tensor, num_heads: tl.tensor, width: tl.tensor, x_stride: tl.tensor,
    x_head_stride: tl.tensor, out_stride: tl.tensor, out_head_stride: tl.tensor, gate_stride: tl.tensor,
    gate_step: tl.tensor, factor: tl.tensor, limit: tl.tensor, slope: tl.tensor,
    BLOCK: tl.constexpr, ACTIVATION: tl.constexpr, ACCUMULATES: tl.constexpr,
) -> None:  # fmt: skip
    row, places = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    heads, columns = places // width, places % width
    exists, outs = heads < num_heads, out + row * out_stride + heads * out_head_stride + columns
    values = tl.load(x + row * x_stride + heads * x_head_stride + columns, exists, 0.0).to(tl.float32) * factor
    if gate is not None:
        gates = tl.load(gate + row * gate_stride + columns * gate_step, exists, 0.0).to(tl.float32)
        values *= activate(gates, limit, slope, ACTIVATION)
    if ACCUMULATES:
        values += tl.load(outs, exists, 0.0).to(tl.float32)
    tl.store(outs, values, exists)


@triton.jit
def _sum_squares(
    x: tl.tensor, out: tl.tensor, x_stride: tl.tensor, out_stride: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, head, dimensions = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    values = tl.load(x + row * x_stride + head * SIZE + dimensions, dimensions < SIZE, 0.0).to(tl.float32)
    tl.store(out + row * out_stride + head, tl.sum(values * values))


@triton.jit
def _normalise_share(
    x: tl.tensor, squares: tl.tensor, columns: tl.tensor, weight: tl.tensor, num_columns: tl.tensor,
    own_width: tl.tensor, width: tl.tensor, x_stride: tl.tensor, squares_stride: tl.tensor, epsilon: tl.tensor,
    BLOCK: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, own = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_listed = tl.arange(0, COLUMNS) < num_columns
    listed = tl.load(columns + tl.arange(0, COLUMNS), is_listed, 0)
    scale = tl.rsqrt(tl.sum(tl.load(squares + row * squares_stride + listed, is_listed, 0.0)) / width + epsilon)
    values = tl.load(x + row * x_stride + own, own < own_width, 0.0).to(tl.float32)
    tl.store(x + row * x_stride + own, values * scale * tl.load(weight + own, own < own_width, 0.0), own < own_width)


@triton.jit
def _rotary(
    positions: tl.tensor, is_long: tl.tensor, frequencies: tl.tensor, out: tl.tensor, count: tl.tensor,
    scale: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, pairs = tl.program_id(0), tl.arange(0, BLOCK)
    if is_long is not None:
        frequencies += tl.load(is_long + row) * count
    angles = tl.load(positions + row).to(tl.float32) * tl.load(frequencies + pairs, pairs < count, 0.0)
    tl.store(out + row * 2 * count + pairs, tl.cos(angles) * scale, pairs < count)
    tl.store(out + row * 2 * count + count + pairs, tl.sin(angles) * scale, pairs < count)
