"""Matmuls, with the bias, the activation, the gate and the residual add fused into the store.

A matrix is [column, depth]. In a gated one, the `width` columns of the gate come before those that it gates.

A matmul with too few tiles to fill the GPU splits its depth. Each part's sums go to a scratch buffer of
[part][row][column], and `_finish` adds them up in order. For exact results the depth is never split, so an output has
the same bits for any rows and any share of the columns.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardstep.engine.kernels.interface import Routes
from shardstep.engine.kernels.plain.layers import PlainMatrix
from shardstep.engine.kernels.triton.elements import activate, clamp, dot
from shardstep.engine.kernels.triton.experts import find_expert_tile, list_members
from shardstep.engine.kernels.triton.quantized import (
    quantize_inputs,
    suits_fp8_cores,
    sum_quantized_tile,
    weight_arguments,
)
from shardstep.engine.kernels.triton.stacking import ExpertStack
from shardstep.engine.kernels.triton.tiles import Gpu, MatmulTile, matmul_tile
from shardstep.engine.spec.model import IDENTITY, Activation

# Up to this many rows a matmul is memory-bound. The vendor's kernel or FP8 inputs would only cost one more launch.
_THIN_ROWS = 64
_LIBRARY_COLUMNS, _SPLIT_COLUMNS = 2048, 256  # The outputs that one program of `_finish` takes.
_NO_EXPERTS = dict.fromkeys(["counts", "members", "num_experts", "pairs_per_input", "EXPERTS"])


@dataclass(frozen=True)
class Multiplier:
    """Chooses and launches the kernels of a matmul."""

    gpu: Gpu
    dtype: torch.dtype
    is_exact: bool

    def multiply(
        self,
        x: Tensor,
        matrix: PlainMatrix,
        out: Tensor,
        activation: Activation,
        accumulate: bool,
        addend: Tensor | None = None,
    ) -> None:
        (rows, width), (columns, depth) = out.shape, matrix.weight.shape
        if rows > _THIN_ROWS and not self.is_exact and isinstance(matrix.weight, Tensor):
            _multiply_by_library(x, matrix, out, activation, accumulate, addend)
            return
        tile, inputs = self._prepare(x, matrix, rows, columns, depth_to_split=0 if self.is_exact else depth)
        grid = triton.cdiv(rows, tile.rows), triton.cdiv(columns, tile.columns), tile.parts
        parts = out.new_empty(tile.parts, rows, columns, dtype=torch.float32) if tile.parts > 1 else None
        outputs = _output_arguments(matrix, out, activation, accumulate, addend)
        _multiply[grid](num_rows=rows, parts=parts, **inputs, **outputs, **_NO_EXPERTS)
        if parts is not None:
            _finish[rows, triton.cdiv(width, _SPLIT_COLUMNS)](
                parts, COLUMNS=_SPLIT_COLUMNS, PARTS=tile.parts, **outputs
            )

    def multiply_experts(
        self, x: Tensor, stack: ExpertStack, routes: Routes, out: Tensor, activation: Activation
    ) -> None:
        (rows, num_routes, _), matrix, num_experts = out.shape, stack.matrix, len(stack.experts)
        num_pairs, columns = rows * num_routes, len(matrix.weight) // num_experts
        num_busy = min(num_pairs, num_experts)
        counts, members = list_members(routes, rows, stack.experts)
        tile, inputs = self._prepare(x.flatten(0, -2), matrix, triton.cdiv(num_pairs, num_busy), columns * num_busy)
        _multiply[num_pairs // tile.rows + num_busy, triton.cdiv(columns, tile.columns)](
            num_rows=rows, parts=None, counts=counts, members=members, num_experts=num_experts,
            pairs_per_input=num_routes if x.dim() == 2 else 1, EXPERTS=triton.next_power_of_2(num_experts),
            **inputs, **_output_arguments(matrix, out, activation, accumulate=False, addend=None),
        )  # fmt: skip

    def _prepare(
        self, x: Tensor, matrix: PlainMatrix, rows: int, columns: int, depth_to_split: int = 0
    ) -> tuple[MatmulTile, dict[str, Any]]:
        """Returns the tile, and the arguments that describe it and the two operands."""
        weight, x, x_scales = matrix.weight, x.to(self.dtype), None
        arguments = weight_arguments(self.gpu, weight)
        may_round = rows > _THIN_ROWS and not self.is_exact and self.dtype != torch.float32
        uses_fp8 = may_round and suits_fp8_cores(self.gpu, weight)
        itemsize = 1 if uses_fp8 else self.dtype.itemsize
        tile = matmul_tile(self.gpu, rows, columns, itemsize, arguments["GROUP"], depth_to_split)
        if uses_fp8:
            x, x_scales = quantize_inputs(x, tile.depth)
        return tile, arguments | {
            "x": x, "x_scales": x_scales, "x_stride": x.stride(0),
            "ROWS": tile.rows, "COLUMNS": tile.columns // (1 + matrix.is_gated), "DEPTH": tile.depth,
            "IS_RAGGED": weight.shape[1] % tile.depth > 0, "num_warps": tile.warps, "num_stages": tile.stages,
            "enable_fp_fusion": False,  # Else the compiler may round differently for different tile shapes.
        }  # fmt: skip


def _multiply_by_library(
    x: Tensor, matrix: PlainMatrix, out: Tensor, activation: Activation, accumulate: bool, addend: Tensor | None
) -> None:
    """Use the vendor's matmul, which is faster for many rows but whose order of summation depends on the shapes."""
    (rows, width), weight = out.shape, matrix.weight
    assert isinstance(weight, Tensor)
    x, is_bare = x.to(weight.dtype), matrix.bias is None and not matrix.is_gated and not accumulate
    if is_bare and addend is None and activation == IDENTITY and out.dtype == weight.dtype:
        torch.mm(x, weight.T, out=out)
    else:
        # Logits and the residual stream must not be rounded to 16 bits on the way.
        is_wide = out.dtype != weight.dtype and x.is_cuda and not torch.version.hip
        product = torch.mm(x, weight.T, out_dtype=out.dtype) if is_wide else x @ weight.T
        _finish[rows, triton.cdiv(width, _LIBRARY_COLUMNS)](
            product, COLUMNS=_LIBRARY_COLUMNS, PARTS=1, **_output_arguments(matrix, out, activation, accumulate, addend)
        )


def _output_arguments(
    matrix: PlainMatrix, out: Tensor, activation: Activation, accumulate: bool, addend: Tensor | None
) -> dict[str, Any]:
    """An addend's rows are adjacent."""
    return {
        "addend": addend, "bias": matrix.bias, "out": out, "width": out.shape[-1], "out_stride": out.stride(-2),
        "limit": float(activation.limit), "slope": float(activation.slope),
        "ACTIVATION": activation.kind, "IS_GATED": matrix.is_gated, "ACCUMULATES": accumulate,
    }  # fmt: skip


@triton.jit
def _sum_tile(
    x_rows: tl.tensor, is_row: tl.tensor, weight: tl.tensor, columns: tl.tensor, width: tl.tensor, depth: tl.tensor,
    first_step: tl.tensor, end_step: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, IS_RAGGED: tl.constexpr, IS_GATED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Returns the rows at the addresses `x_rows` times `columns` and, if gated, times the columns that those gate."""
    steps = tl.arange(0, DEPTH)
    inputs = x_rows[:, None] + steps[None, :]
    weights = weight + columns.to(tl.int64)[None, :] * depth + steps[:, None]
    gated_weights = weight + (columns + width).to(tl.int64)[None, :] * depth + steps[:, None]
    total, gated = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(first_step, end_step):
        start, has_input, has_weight = step * DEPTH, is_row[:, None], (columns < width)[None, :]
        if IS_RAGGED:
            has_input = has_input & (start + steps < depth)[None, :]
            has_weight = has_weight & (start + steps < depth)[:, None]
        part = tl.load(inputs + start, has_input, 0.0)
        total = dot(part, tl.load(weights + start, has_weight, 0.0), total)
        if IS_GATED:
            gated = dot(part, tl.load(gated_weights + start, has_weight, 0.0), gated)
    return total, gated


@triton.jit
def _store_tile(
    total: tl.tensor, gated: tl.tensor, bias: tl.tensor, addend: tl.tensor, out: tl.tensor, is_out: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, width: tl.tensor, limit: tl.tensor, slope: tl.tensor,
    ACTIVATION: tl.constexpr, IS_GATED: tl.constexpr, ACCUMULATES: tl.constexpr,
) -> None:  # fmt: skip
    if bias is not None:
        total += tl.load(bias + columns, columns < width, 0.0)
        if IS_GATED:
            gated += tl.load(bias + width + columns, columns < width, 0.0)
    if addend is not None:
        addends = addend + rows * width * (2 if IS_GATED else 1) + columns
        total += tl.load(addends, is_out, 0.0).to(tl.float32)
        if IS_GATED:
            gated += tl.load(addends + width, is_out, 0.0).to(tl.float32)
    total = activate(total, limit, slope, ACTIVATION)
    if IS_GATED:
        if ACTIVATION == "clamped_silu":
            gated = clamp(gated, -limit, limit) + 1
        total *= gated
    if ACCUMULATES:
        total += tl.load(out, is_out, 0.0).to(tl.float32)
    tl.store(out, total, is_out)


@triton.jit(do_not_specialize=["num_rows"])
def _multiply(
    x: tl.tensor, x_scales: tl.tensor, weight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, factors: tl.tensor,
    bias: tl.tensor, out: tl.tensor, parts: tl.tensor, counts: tl.tensor, members: tl.tensor, num_experts: tl.tensor,
    pairs_per_input: tl.tensor, num_rows: tl.tensor, width: tl.tensor, depth: tl.tensor, x_stride: tl.tensor,
    weight_stride: tl.tensor, out_stride: tl.tensor, limit: tl.tensor, slope: tl.tensor, addend: tl.tensor,
    EXPERTS: tl.constexpr, CODE: tl.constexpr, GROUP: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, IS_RAGGED: tl.constexpr,
    ACTIVATION: tl.constexpr, IS_GATED: tl.constexpr, ACCUMULATES: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is [tile of rows, tile of columns, part of the depth]. For experts, a row of `out` is a pair."""
    HALVES: tl.constexpr = 2 if IS_GATED else 1
    if EXPERTS is None:
        rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
        x_rows, is_row, first_column = rows, rows < num_rows, 0
    else:
        expert, rows, is_row = find_expert_tile(counts, members, num_rows, num_experts, EXPERTS, ROWS)
        if expert >= num_experts:
            return
        x_rows, first_column = rows // pairs_per_input, expert.to(tl.int64) * width * HALVES
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    first_step, end_step = 0, tl.cdiv(depth, DEPTH)
    if parts is not None:
        steps = tl.cdiv(end_step, tl.num_programs(2))
        first_step, end_step = tl.program_id(2) * steps, tl.minimum((tl.program_id(2) + 1) * steps, end_step)
    if CODE is None:
        total, gated = _sum_tile(
            x + x_rows * x_stride, is_row, weight + first_column * depth, columns, width, depth, first_step, end_step,
            ROWS, COLUMNS, DEPTH, IS_RAGGED, IS_GATED,
        )  # fmt: skip
    else:
        # A gate's column lies next to the one that it gates. Beyond the width, the last column is read again.
        lanes = tl.arange(0, COLUMNS * HALVES)
        own = tl.minimum(tl.program_id(1) * COLUMNS + lanes // HALVES, width - 1) + lanes % HALVES * width
        total = sum_quantized_tile(
            x, x_scales, x_rows, is_row, x_stride, weight, scales, zeros, factors, first_column + own.to(tl.int64),
            weight_stride, depth, first_step, end_step, DEPTH, IS_RAGGED, CODE, GROUP,
        )  # fmt: skip
        gated = total
        if IS_GATED:
            total, gated = tl.split(tl.reshape(total, (ROWS, COLUMNS, 2)))
    rows, columns = rows[:, None], columns[None, :]
    is_out = is_row[:, None] & (columns < width)
    if parts is not None:
        sums = parts + (tl.program_id(2) * num_rows + rows) * width * HALVES + columns
        tl.store(sums, total, is_out)
        if IS_GATED:
            tl.store(sums + width, gated, is_out)
    else:
        if bias is not None:
            bias += first_column
        _store_tile(
            total, gated, bias, addend, out + rows * out_stride + columns, is_out, rows, columns,
            width, limit, slope, ACTIVATION, IS_GATED, ACCUMULATES,
        )  # fmt: skip


@triton.jit
def _finish(
    parts: tl.tensor, bias: tl.tensor, addend: tl.tensor, out: tl.tensor, width: tl.tensor, out_stride: tl.tensor,
    limit: tl.tensor, slope: tl.tensor, COLUMNS: tl.constexpr, PARTS: tl.constexpr,
    ACTIVATION: tl.constexpr, IS_GATED: tl.constexpr, ACCUMULATES: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total, gated = tl.zeros((COLUMNS,), tl.float32), tl.zeros((COLUMNS,), tl.float32)
    for part in tl.static_range(PARTS):
        sums = parts + (part * tl.num_programs(0) + row) * width * (2 if IS_GATED else 1) + columns
        total += tl.load(sums, columns < width, 0.0).to(tl.float32)
        if IS_GATED:
            gated += tl.load(sums + width, columns < width, 0.0).to(tl.float32)
    _store_tile(
        total, gated, bias, addend, out + row * out_stride + columns, columns < width, row, columns,
        width, limit, slope, ACTIVATION, IS_GATED, ACCUMULATES,
    )  # fmt: skip
