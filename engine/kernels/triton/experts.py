"""Routing, and the lists by which one matmul launch serves all experts.

A pair is a token and one of its routes, numbered token * routes + route. `members` is [expert][row], and lists in its
first `counts[expert]` entries the pairs that go to each expert.
"""

import triton
import triton.language as tl
from torch import Tensor

from shardstep.engine.kernels.interface import Router, Routes

_BLOCK = 1024


def route(scores: Tensor, router: Router, routes: Routes) -> None:
    experts = router.experts
    has_groups = experts.groups_per_token < experts.num_groups
    _route[(len(scores),)](
        scores, router.bias, router.scales, routes.experts, routes.weights, experts.count, scores.stride(0),
        float(experts.scale), EXPERTS=triton.next_power_of_2(experts.count), ROUTES=experts.per_token,
        NORMALISES=experts.normalises, USES_SIGMOID=experts.uses_sigmoid,
        GROUPS=experts.num_groups if has_groups else None, KEPT_GROUPS=experts.groups_per_token, num_warps=1,
    )  # fmt: skip


def list_members(routes: Routes, rows: int, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `counts` and `members` for the experts with those ids."""
    counts, members = ids.new_empty(len(ids)), ids.new_empty(len(ids), rows)
    _list_members[(len(ids),)](routes.experts, ids, counts, members, rows, routes.experts.shape[1], BLOCK=_BLOCK)
    return counts, members


def mix_routes(x: Tensor, routes: Routes, out: Tensor) -> None:
    rows, num_routes, width = x.shape
    _mix_routes[rows, triton.cdiv(width, _BLOCK)](
        x, routes.weights, out, width, out.stride(0), ROUTES=num_routes, BLOCK=_BLOCK, enable_fp_fusion=False
    )


@triton.jit
def _find_best(merits: tl.tensor, is_free: tl.tensor, EXPERTS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the highest merit among the free experts, and the first of those that have it."""
    best = tl.max(tl.where(is_free, merits, float("-inf")))
    return best, tl.min(tl.where(is_free & (merits == best), tl.arange(0, EXPERTS), EXPERTS))


@triton.jit
def _route(
    scores: tl.tensor, bias: tl.tensor, scales: tl.tensor, experts: tl.tensor, weights: tl.tensor,
    num_experts: tl.tensor, scores_stride: tl.tensor, scale: tl.tensor, EXPERTS: tl.constexpr, ROUTES: tl.constexpr,
    NORMALISES: tl.constexpr, USES_SIGMOID: tl.constexpr, GROUPS: tl.constexpr, KEPT_GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    row, ids = tl.program_id(0), tl.arange(0, EXPERTS)
    exists = ids < num_experts
    merits = tl.load(scores + row * scores_stride + ids, exists, float("-inf"))
    if USES_SIGMOID:
        merits = tl.sigmoid(merits)
        shares = merits
    else:
        shares = tl.exp(merits - tl.max(merits))
        shares /= tl.sum(shares)
    if bias is not None:
        merits += tl.load(bias + ids, exists, 0.0)
    merits = tl.where(merits == merits, merits, 0.0)  # Even a row of NaN must name distinct experts that exist.
    is_free = exists
    if GROUPS is not None:
        groups, totals = ids // (num_experts // GROUPS), tl.zeros((EXPERTS,), tl.float32)
        for group in range(GROUPS):
            best, first = _find_best(merits, groups == group, EXPERTS)
            second = _find_best(merits, (groups == group) & (ids != first), EXPERTS)[0]
            totals = tl.where(groups == group, best + second, totals)
        is_free = ids < 0
        for _ in range(KEPT_GROUPS):
            first = _find_best(totals, exists & ~is_free, EXPERTS)[1]
            is_free |= groups == first // (num_experts // GROUPS)
    places = tl.full((EXPERTS,), ROUTES, tl.int32)
    for place in range(ROUTES):
        places = tl.where(ids == _find_best(merits, is_free & (places == ROUTES), EXPERTS)[1], place, places)
    if NORMALISES:
        shares /= tl.sum(tl.where(places < ROUTES, shares, 0.0)) + 1e-20
    shares *= scale
    if scales is not None:
        shares *= tl.load(scales + ids, exists, 0.0)
    tl.store(experts + row * ROUTES + places, ids, places < ROUTES)
    tl.store(weights + row * ROUTES + places, shares, places < ROUTES)


@triton.jit(do_not_specialize=["num_rows"])
def _list_members(
    experts: tl.tensor, ids: tl.tensor, counts: tl.tensor, members: tl.tensor, num_rows: tl.tensor,
    num_routes: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each program lists the pairs of one expert, in order."""
    expert, count = tl.program_id(0), 0
    for start in range(0, num_rows * num_routes, BLOCK):
        pairs = start + tl.arange(0, BLOCK)
        is_member = tl.load(experts + pairs, pairs < num_rows * num_routes, -1) == tl.load(ids + expert)
        tl.store(members + expert * num_rows + count + tl.cumsum(is_member.to(tl.int32), 0) - 1, pairs, is_member)
        count += tl.sum(is_member.to(tl.int32))
    tl.store(counts + expert, count)


@triton.jit
def find_expert_tile(
    counts: tl.tensor, members: tl.tensor, num_rows: tl.tensor, num_experts: tl.tensor,
    EXPERTS: tl.constexpr, ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Returns this program's expert, its pairs, and which of those exist.

    The experts' tiles lie one after another along the first axis of the grid. A program that is left over gets an
    expert that does not exist.
    """
    ids = tl.arange(0, EXPERTS)
    num_tiles = tl.cdiv(tl.load(counts + ids, ids < num_experts, 0), ROWS)
    is_passed = tl.cumsum(num_tiles, 0) <= tl.program_id(0)
    expert = tl.sum(is_passed.to(tl.int32))
    places = (tl.program_id(0) - tl.sum(tl.where(is_passed, num_tiles, 0))) * ROWS + tl.arange(0, ROWS)
    is_pair = places < tl.load(counts + expert, expert < num_experts, 0)
    return expert, tl.load(members + expert * num_rows + places, is_pair, 0).to(tl.int64), is_pair


@triton.jit
def _mix_routes(
    x: tl.tensor, weights: tl.tensor, out: tl.tensor, width: tl.tensor, out_stride: tl.tensor,
    ROUTES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(out + row * out_stride + columns, columns < width, 0.0).to(tl.float32)
    for place in range(ROUTES):
        pair = row * ROUTES + place
        total += tl.load(weights + pair) * tl.load(x + pair * width + columns, columns < width, 0.0).to(tl.float32)
    tl.store(out + row * out_stride + columns, total, columns < width)
