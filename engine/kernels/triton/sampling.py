"""Sampling on the device, with a program for each row, so that every sum has one order.

Nothing is sorted. top_k and top_p each come down to a lowest score to keep, which is found two bits at a time.
"""

import triton
import triton.language as tl

from shardstep.engine.core.messages import NO_TOKEN
from shardstep.engine.kernels.interface import Draw, SamplerBuffers

_MAX_BLOCK = 8192
_NO_TOKEN = tl.constexpr(NO_TOKEN)
_NO_ID = tl.constexpr(1 << 30)
_LOWEST_KEY = tl.constexpr(-(1 << 31))
_DRAW_SIZE = tl.constexpr(len(Draw._fields))


def sample(buffers: SamplerBuffers, rank: int, rows: int, is_amd: bool) -> None:
    size = buffers.logits.shape[1]
    block = min(triton.next_power_of_2(size), _MAX_BLOCK)
    _sample[(rows,)](
        buffers.logits, buffers.adjusted, buffers.draws, buffers.sampling_ranks, buffers.picks, rank, size,
        buffers.picks.stride(0), BLOCK=block, num_warps=min(max(block // 512, 1), 8 if is_amd else 16),
    )  # fmt: skip


@triton.jit
def _next_best(
    scores: tl.tensor, size: tl.tensor, last: tl.tensor, last_id: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the score and id that come after `last` and `last_id`, by falling score and then rising id.

    NaN counts as infinite.
    """
    peaks, peak_ids = tl.full((BLOCK,), float("-inf"), tl.float32), tl.full((BLOCK,), _NO_ID, tl.int32)
    for start in range(0, size, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        own = tl.load(scores + ids, ids < size, float("-inf"))
        own = tl.where(own == own, own, float("inf"))
        follows = (ids < size) & ((own < last) | ((own == last) & (ids > last_id)))
        is_better = follows & ((own > peaks) | (peak_ids == _NO_ID))
        peaks, peak_ids = tl.where(is_better, own, peaks), tl.where(is_better, ids, peak_ids)
    peak = tl.max(peaks)
    return peak, tl.min(tl.where(peaks == peak, peak_ids, _NO_ID))


@triton.jit
def _weigh(
    scores: tl.tensor, ids: tl.tensor, size: tl.tensor, peak: tl.tensor, inverse_temp: tl.tensor, floor: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns each token's key and weight.

    A key is an integer that sorts as the score does. The weight is zero for a key below `floor`.
    """
    own = tl.load(scores + ids, ids < size, float("-inf"))
    bits = tl.where(own == 0, 0, own.to(tl.int32, bitcast=True))
    keys = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
    return keys, tl.where(keys >= floor, tl.exp((own - peak) * inverse_temp), 0.0)


@triton.jit
def _mass(
    scores: tl.tensor, size: tl.tensor, peak: tl.tensor, inverse_temp: tl.tensor, floor: tl.tensor, min_p: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    totals = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, size, BLOCK):
        _, weights = _weigh(scores, start + tl.arange(0, BLOCK), size, peak, inverse_temp, floor)
        totals += tl.where(weights >= min_p, weights, 0.0)
    return tl.sum(totals).to(tl.float64)


@triton.jit
def _raise_floor(
    scores: tl.tensor, size: tl.tensor, peak: tl.tensor, inverse_temp: tl.tensor, floor: tl.tensor, target: tl.tensor,
    BY_WEIGHT: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns the highest key such that the tokens at or above it reach `target`, in weight or in number."""
    low, step = tl.full((), _LOWEST_KEY, tl.int64), tl.full((), 1 << 30, tl.int64)
    for _ in range(16):
        first = tl.zeros((BLOCK,), tl.float32)
        second, third = first, first
        for start in range(0, size, BLOCK):
            keys, weights = _weigh(scores, start + tl.arange(0, BLOCK), size, peak, inverse_temp, floor)
            if not BY_WEIGHT:
                weights = tl.full((BLOCK,), 1.0, tl.float32)
            first += tl.where(keys >= (low + step).to(tl.int32), weights, 0.0)
            second += tl.where(keys >= (low + 2 * step).to(tl.int32), weights, 0.0)
            third += tl.where(keys >= (low + 3 * step).to(tl.int32), weights, 0.0)
        passed = (tl.sum(first).to(tl.float64) >= target).to(tl.int64)
        passed += (tl.sum(second).to(tl.float64) >= target).to(tl.int64)
        passed += (tl.sum(third).to(tl.float64) >= target).to(tl.int64)
        low, step = low + passed * step, step // 4
    return tl.maximum(low.to(tl.int32), floor)


@triton.jit
def _write_logprobs(
    scores: tl.tensor, size: tl.tensor, peak: tl.tensor, inverse_temp: tl.tensor, floor: tl.tensor, min_p: tl.tensor,
    token_id: tl.tensor, num_alternatives: tl.tensor, picks: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the token and its alternatives, with their logprobs among the tokens that `floor` and `min_p` keep."""
    log_mass = tl.log(_mass(scores, size, peak, inverse_temp, floor, min_p, BLOCK).to(tl.float32))
    logprob = (tl.load(scores + token_id) - peak) * inverse_temp - log_mass
    tl.store(picks + 1, logprob.to(tl.int32, bitcast=True))
    last, last_id = peak, -1
    for place in range(1, num_alternatives + 1):
        last, last_id = _next_best(scores, size, last, last_id, BLOCK)
        key, weight = _weigh(scores, last_id, size, peak, inverse_temp, floor)
        logprob = tl.where((key >= floor) & (weight >= min_p), (last - peak) * inverse_temp - log_mass, float("-inf"))
        tl.store(picks + 2 * place, last_id)
        tl.store(picks + 2 * place + 1, logprob.to(tl.int32, bitcast=True))


@triton.jit
def _draw(
    scores: tl.tensor, size: tl.tensor, peak: tl.tensor, draw: tl.tensor, picks: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """Returns the token. It writes the logprobs too, if they are to be those of this draw."""
    inverse_temp = tl.maximum((1 / tl.load(draw)).to(tl.float32), 1e-37)
    top_k, top_p, min_p = tl.load(draw + 1), tl.load(draw + 2), tl.load(draw + 3).to(tl.float32)
    floor = tl.full((), _LOWEST_KEY, tl.int32)
    if (top_k > 0) & (top_k < size):
        floor = _raise_floor(scores, size, peak, inverse_temp, floor, top_k, False, BLOCK)
    if top_p < 1:
        target = top_p * _mass(scores, size, peak, inverse_temp, floor, 0.0, BLOCK)
        floor = _raise_floor(scores, size, peak, inverse_temp, floor, target, True, BLOCK)
    point = tl.load(draw + 4) * _mass(scores, size, peak, inverse_temp, floor, min_p, BLOCK)
    # The last block, and then the last token, that has weight and starts at or before the point. Rounding cannot make
    # that miss, nor land on a token that is not kept.
    passed, found_start, rest = tl.zeros((), tl.float64), 0, point
    for start in range(0, size, BLOCK):
        _, weights = _weigh(scores, start + tl.arange(0, BLOCK), size, peak, inverse_temp, floor)
        mass = tl.sum(tl.where(weights >= min_p, weights, 0.0)).to(tl.float64)
        is_found = (mass > 0) & (passed <= point)
        found_start, rest = tl.where(is_found, start, found_start), tl.where(is_found, point - passed, rest)
        passed += mass
    ids = found_start + tl.arange(0, BLOCK)
    _, weights = _weigh(scores, ids, size, peak, inverse_temp, floor)
    weights = tl.where(weights >= min_p, weights, 0.0)
    is_beyond = (weights > 0) & (tl.cumsum(weights, 0) > rest.to(tl.float32))
    token_id = tl.minimum(tl.min(tl.where(is_beyond, ids, _NO_ID)), tl.max(tl.where(weights > 0, ids, 0)))
    num_alternatives = tl.load(draw + 5).to(tl.int32)
    if (tl.load(draw + 8) != 0) & (num_alternatives >= 0):
        _write_logprobs(scores, size, peak, inverse_temp, floor, min_p, token_id, num_alternatives, picks, BLOCK)
    return token_id


@triton.jit(do_not_specialize=["rank"])
def _sample(
    logits: tl.tensor, adjusted: tl.tensor, draws: tl.tensor, sampling_ranks: tl.tensor, picks: tl.tensor,
    rank: tl.tensor, size: tl.tensor, picks_stride: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """`draws` is [row][field of `Draw`], and `picks` is [row][token, then alternatives][id, bits of the logprob]."""
    row = tl.program_id(0).to(tl.int64)
    if tl.load(sampling_ranks + row) != rank:
        return
    draw, logits, picks = draws + row * _DRAW_SIZE, logits + row * size, picks + row * picks_stride
    num_alternatives, given_id = tl.load(draw + 5).to(tl.int32), tl.load(draw + 6).to(tl.int32)
    own_peak, token_id = _next_best(logits, size, float("inf"), -1, BLOCK)
    is_adjusted, adjusted, peak = tl.load(draw + 7) != 0, adjusted + row * size, own_peak
    if is_adjusted:
        peak, token_id = _next_best(adjusted, size, float("inf"), -1, BLOCK)
    if tl.maximum(tl.abs(own_peak), tl.abs(peak)) == float("inf"):
        tl.store(picks, _NO_TOKEN)
        return
    if given_id >= 0:
        token_id = given_id
    elif tl.load(draw) > 0:
        # Two calls, since Triton 3.6 cannot compile a choice between two pointers for AMD.
        if is_adjusted:
            token_id = _draw(adjusted, size, peak, draw, picks, BLOCK)
        else:
            token_id = _draw(logits, size, peak, draw, picks, BLOCK)
    tl.store(picks, token_id)
    is_written = (tl.load(draw + 8) != 0) & (tl.load(draw) > 0) & (given_id < 0)
    if (num_alternatives >= 0) & (is_written == 0):
        _write_logprobs(logits, size, own_peak, 1.0, _LOWEST_KEY, 0.0, token_id, num_alternatives, picks, BLOCK)
