"""Matmuls, with the bias, the activation, the gate and the residual add fused into the store.

A matrix is [column, depth]. In a gated one, the `width` columns of the gate come before those that it gates.
The depth is never split between programs, so an output has the same bits for any rows and any share of the columns.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardstep.engine.kernels.plain.layers import PlainMatrix
from shardstep.engine.kernels.triton.elements import activate, clamp, dot
from shardstep.engine.kernels.triton.tiles import Gpu, MatmulTile, matmul_tile
from shardstep.engine.spec.model import IDENTITY, Activation

_FINISHED_COLUMNS = 2048


def multiply(gpu: Gpu, x: Tensor, matrix: PlainMatrix, out: Tensor, activation: Activation, accumulate: bool) -> None:
    (rows, width), weight = out.shape, matrix.weight
    tile = matmul_tile(gpu, rows, len(weight), weight.itemsize)
    _multiply[triton.cdiv(rows, tile.rows), triton.cdiv(len(weight), tile.columns)](
        x, weight, matrix.bias, out, rows, width, x.stride(0), out.stride(0),
        **tile_arguments(tile, matrix), **finish_arguments(matrix, activation, accumulate),
    )  # fmt: skip


def multiply_by_library(x: Tensor, matrix: PlainMatrix, out: Tensor, activation: Activation, accumulate: bool) -> None:
    """Use the vendor's matmul, which is faster for many rows but whose order of summation depends on the shapes."""
    (rows, width), weight = out.shape, matrix.weight
    x, is_bare = x.to(weight.dtype), matrix.bias is None and not matrix.is_gated and not accumulate
    if is_bare and activation == IDENTITY and out.dtype == weight.dtype:
        torch.mm(x, weight.T, out=out)
    else:
        # Logits and the residual stream must not be rounded to 16 bits on the way.
        is_wide = out.dtype != weight.dtype and x.is_cuda and not torch.version.hip
        product = torch.mm(x, weight.T, out_dtype=out.dtype) if is_wide else x @ weight.T
        _finish[rows, triton.cdiv(width, _FINISHED_COLUMNS)](
            product, matrix.bias, out, width, out.stride(0),
            COLUMNS=_FINISHED_COLUMNS, **finish_arguments(matrix, activation, accumulate),
        )  # fmt: skip


def tile_arguments(tile: MatmulTile, matrix: PlainMatrix) -> dict[str, Any]:
    return {
        "depth": matrix.weight.shape[1],
        "ROWS": tile.rows,
        "COLUMNS": tile.columns // (1 + matrix.is_gated),
        "DEPTH": tile.depth,
        "IS_RAGGED": matrix.weight.shape[1] % tile.depth > 0,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
        "enable_fp_fusion": False,  # Else the compiler may round differently for different tile shapes.
    }


def finish_arguments(matrix: PlainMatrix, activation: Activation, accumulate: bool) -> dict[str, Any]:
    return {
        "limit": float(activation.limit),
        "slope": float(activation.slope),
        "ACTIVATION": activation.kind,
        "IS_GATED": matrix.is_gated,
        "ACCUMULATES": accumulate,
    }


@triton.jit
def sum_tile(
    x_rows: tl.tensor, is_row: tl.tensor, weight: tl.tensor, columns: tl.tensor, width: tl.tensor, depth: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, IS_RAGGED: tl.constexpr, IS_GATED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Returns the rows at the addresses `x_rows` times `columns` and, if gated, times the columns that those gate."""
    steps = tl.arange(0, DEPTH)
    inputs = x_rows[:, None] + steps[None, :]
    weights = weight + columns.to(tl.int64)[None, :] * depth + steps[:, None]
    gated_weights = weight + (columns + width).to(tl.int64)[None, :] * depth + steps[:, None]
    total, gated = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, depth, DEPTH):
        has_input, has_weight = is_row[:, None], (columns < width)[None, :]
        if IS_RAGGED:
            has_input = has_input & (start + steps < depth)[None, :]
            has_weight = has_weight & (start + steps < depth)[:, None]
        part = tl.load(inputs + start, has_input, 0.0)
        total = dot(part, tl.load(weights + start, has_weight, 0.0), total)
        if IS_GATED:
            gated = dot(part, tl.load(gated_weights + start, has_weight, 0.0), gated)
    return total, gated


@triton.jit
def store_tile(
    total: tl.tensor, gated: tl.tensor, bias: tl.tensor, out: tl.tensor, is_out: tl.tensor, columns: tl.tensor,
    width: tl.tensor, limit: tl.tensor, slope: tl.tensor,
    ACTIVATION: tl.constexpr, IS_GATED: tl.constexpr, ACCUMULATES: tl.constexpr,
) -> None:  # fmt: skip
    if bias is not None:
        total += tl.load(bias + columns, columns < width, 0.0)
        if IS_GATED:
            gated += tl.load(bias + width + columns, columns < width, 0.0)
    total = activate(total, limit, slope, ACTIVATION)
    if IS_GATED:
        if ACTIVATION == "clamped_silu":
            gated = clamp(gated, -limit, limit) + 1
        total *= gated
    if ACCUMULATES:
        total += tl.load(out, is_out, 0.0)
    tl.store(out, total, is_out)


@triton.jit(do_not_specialize=["num_rows"])
def _multiply(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, num_rows: tl.tensor, width: tl.tensor,
    x_stride: tl.tensor, out_stride: tl.tensor, depth: tl.tensor, limit: tl.tensor, slope: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, IS_RAGGED: tl.constexpr,
    ACTIVATION: tl.constexpr, IS_GATED: tl.constexpr, ACCUMULATES: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    is_row = rows < num_rows
    total, gated = sum_tile(
        x + rows * x_stride, is_row, weight, columns, width, depth, ROWS, COLUMNS, DEPTH, IS_RAGGED, IS_GATED
    )
    columns = columns[None, :]
    store_tile(
        total, gated, bias, out + rows[:, None] * out_stride + columns, is_row[:, None] & (columns < width), columns,
        width, limit, slope, ACTIVATION, IS_GATED, ACCUMULATES,
    )  # fmt: skip


@triton.jit
def _finish(
    product: tl.tensor, bias: tl.tensor, out: tl.tensor, width: tl.tensor, out_stride: tl.tensor,
    limit: tl.tensor, slope: tl.tensor,
    COLUMNS: tl.constexpr, ACTIVATION: tl.constexpr, IS_GATED: tl.constexpr, ACCUMULATES: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    product += row * width * (2 if IS_GATED else 1)
    total = tl.load(product + columns, columns < width, 0.0).to(tl.float32)
    gated = total
    if IS_GATED:
        gated = tl.load(product + width + columns, columns < width, 0.0).to(tl.float32)
    store_tile(
        total, gated, bias, out + row * out_stride + columns, columns < width, columns,
        width, limit, slope, ACTIVATION, IS_GATED, ACCUMULATES,
    )  # fmt: skip
