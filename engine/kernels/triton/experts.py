"""Routing, and the matmuls of all experts in one launch.

A pair is a token and one of its routes, numbered token * routes + route. `members` is [expert][row], and lists in its
first `counts[expert]` entries the pairs that go to each expert.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardstep.engine.kernels.interface import Routes
from shardstep.engine.kernels.plain.layers import PlainMatrix
from shardstep.engine.kernels.triton.matmul import finish_arguments, store_tile, sum_tile, tile_arguments
from shardstep.engine.kernels.triton.tiles import Gpu, matmul_tile
from shardstep.engine.spec.model import Activation

_BLOCK = 1024


class ExpertMatrices:
    """The experts' matrices are separate allocations. The kernel finds each by its offset from the first."""

    def __init__(self, matrices: Sequence[PlainMatrix]) -> None:
        self.matrices, first = matrices, matrices[0].weight
        offsets = [(matrix.weight.data_ptr() - first.data_ptr()) // first.itemsize for matrix in matrices]
        self.offsets = torch.tensor(offsets, device=first.device)
        biases = [matrix.bias for matrix in matrices if matrix.bias is not None]
        self.biases = torch.stack(biases) if biases else None


def route(scores: Tensor, routes: Routes, normalises: bool) -> None:
    (rows, num_experts), num_routes = scores.shape, routes.experts.shape[1]
    _route[(rows,)](
        scores, routes.experts, routes.weights, num_experts,
        EXPERTS=triton.next_power_of_2(num_experts), ROUTES=num_routes, NORMALISES=normalises, num_warps=1,
    )  # fmt: skip


def multiply_experts(
    gpu: Gpu, x: Tensor, experts: ExpertMatrices, routes: Routes, out: Tensor, activation: Activation
) -> None:
    (rows, num_routes, width), first, num_experts = out.shape, experts.matrices[0], len(experts.matrices)
    num_pairs = rows * num_routes
    counts, members = routes.experts.new_empty(num_experts), routes.experts.new_empty(num_experts, rows)
    _list_members[(num_experts,)](routes.experts, counts, members, rows, num_routes, BLOCK=_BLOCK)
    num_busy = min(num_pairs, num_experts)
    tile = matmul_tile(gpu, -(-num_pairs // num_busy), len(first.weight) * num_busy, first.weight.itemsize)
    _multiply_experts[num_pairs // tile.rows + num_busy, triton.cdiv(len(first.weight), tile.columns)](
        x, first.weight, experts.offsets, experts.biases, out, counts, members,
        rows, num_experts, num_routes if x.dim() == 2 else 1, width, x.stride(-2), out.stride(1),
        EXPERTS=triton.next_power_of_2(num_experts),
        **tile_arguments(tile, first), **finish_arguments(first, activation, accumulate=False),
    )  # fmt: skip


def mix_routes(x: Tensor, routes: Routes, out: Tensor) -> None:
    rows, num_routes, width = x.shape
    _mix_routes[rows, triton.cdiv(width, _BLOCK)](
        x, routes.weights, out, width, out.stride(0), ROUTES=num_routes, BLOCK=_BLOCK, enable_fp_fusion=False
    )


@triton.jit
def _route(
    scores: tl.tensor, experts: tl.tensor, weights: tl.tensor, num_experts: tl.tensor,
    EXPERTS: tl.constexpr, ROUTES: tl.constexpr, NORMALISES: tl.constexpr,
) -> None:  # fmt: skip
    row, ids = tl.program_id(0), tl.arange(0, EXPERTS)
    own = tl.load(scores + row * num_experts + ids, ids < num_experts, float("-inf"))
    shares = tl.exp(own - tl.max(own))
    own = tl.where(own == own, own, 0.0)  # Even a row of NaN must name distinct experts that exist.
    places = tl.full((EXPERTS,), ROUTES, tl.int32)
    for place in range(ROUTES):
        is_free = (places == ROUTES) & (ids < num_experts)
        best = tl.max(tl.where(is_free, own, float("-inf")))
        places = tl.where(ids == tl.min(tl.where(is_free & (own == best), ids, EXPERTS)), place, places)
    if NORMALISES:
        shares = tl.where(places < ROUTES, shares, 0.0)
    tl.store(experts + row * ROUTES + places, ids, places < ROUTES)
    tl.store(weights + row * ROUTES + places, shares / tl.sum(shares), places < ROUTES)


@triton.jit(do_not_specialize=["num_rows"])
def _list_members(
    experts: tl.tensor, counts: tl.tensor, members: tl.tensor, num_rows: tl.tensor, num_routes: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each program lists the pairs of one expert, in order."""
    expert, count = tl.program_id(0), 0
    for start in range(0, num_rows * num_routes, BLOCK):
        pairs = start + tl.arange(0, BLOCK)
        is_member = tl.load(experts + pairs, pairs < num_rows * num_routes, -1) == expert
        tl.store(members + expert * num_rows + count + tl.cumsum(is_member.to(tl.int32), 0) - 1, pairs, is_member)
        count += tl.sum(is_member.to(tl.int32))
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["num_rows"])
def _multiply_experts(
    x: tl.tensor, weight: tl.tensor, offsets: tl.tensor, bias: tl.tensor, out: tl.tensor, counts: tl.tensor,
    members: tl.tensor, num_rows: tl.tensor, num_experts: tl.tensor, pairs_per_input: tl.tensor, width: tl.tensor,
    x_stride: tl.tensor, out_stride: tl.tensor, depth: tl.tensor, limit: tl.tensor, slope: tl.tensor,
    EXPERTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, IS_RAGGED: tl.constexpr,
    ACTIVATION: tl.constexpr, IS_GATED: tl.constexpr, ACCUMULATES: tl.constexpr,
) -> None:  # fmt: skip
    """The experts' tiles lie one after another along the first axis of the grid, which may be longer than they need."""
    ids = tl.arange(0, EXPERTS)
    num_tiles = tl.cdiv(tl.load(counts + ids, ids < num_experts, 0), ROWS)
    is_passed = tl.cumsum(num_tiles, 0) <= tl.program_id(0)
    expert = tl.sum(is_passed.to(tl.int32))
    if expert >= num_experts:
        return
    places = (tl.program_id(0) - tl.sum(tl.where(is_passed, num_tiles, 0))) * ROWS + tl.arange(0, ROWS)
    is_row = places < tl.load(counts + expert)
    pairs = tl.load(members + expert * num_rows + places, is_row, 0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    weight += tl.multiple_of(tl.load(offsets + expert), 16)
    total, gated = sum_tile(
        x + pairs // pairs_per_input * x_stride, is_row, weight, columns, width, depth,
        ROWS, COLUMNS, DEPTH, IS_RAGGED, IS_GATED,
    )  # fmt: skip
    if bias is not None:
        bias += expert * width * (2 if IS_GATED else 1)
    columns = columns[None, :]
    store_tile(
        total, gated, bias, out + pairs[:, None] * out_stride + columns, is_row[:, None] & (columns < width), columns,
        width, limit, slope, ACTIVATION, IS_GATED, ACCUMULATES,
    )  # fmt: skip


@triton.jit
def _mix_routes(
    x: tl.tensor, weights: tl.tensor, out: tl.tensor, width: tl.tensor, out_stride: tl.tensor,
    ROUTES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(out + row * out_stride + columns, columns < width, 0.0).to(tl.float32)
    for place in range(ROUTES):
        pair = row * ROUTES + place
        total += tl.load(weights + pair) * tl.load(x + pair * width + columns, columns < width, 0.0)
    tl.store(out + row * out_stride + columns, total, columns < width)
