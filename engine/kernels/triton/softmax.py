"""The online softmax over the keys of one KV head, which the prefill and the decode kernels share.

A partial result is a query's highest score (its peak) and, relative to that, the sum of its weights and the sum of its
weighted values. Keys are read in tiles of KEYS, and are grouped in parts of PART; the edges of both are fixed by
position. With IS_EXACT each part is summed from nothing, and the parts are merged from the first to the last. So the
bits are the same whether one program walks all the parts or many programs share them.

SIZE is the head size, and DIMENSIONS is that padded to a power of two. pages.py describes the cache. In latent
attention SIZE is the latent's, which is both key and value, and queries and keys end with TAIL rotated dimensions more.
"""

import triton
import triton.language as tl

from shardstep.engine.kernels.triton.elements import dot, tanh
from shardstep.engine.kernels.triton.pages import load_tokens

LOWEST = tl.constexpr(-1e30)  # It is finite, so that a fully masked tile or part changes no bit of the sums.
_LOG2_E = tl.constexpr(1.4426950408889634)  # Scores are in base 2, because the hardware has exp2.


@triton.jit
def attend_keys(
    q: tl.tensor, q_tail: tl.tensor, query_positions: tl.tensor, first_key: tl.tensor, end_key: tl.tensor,
    pages: tl.tensor, scales: tl.tensor, kv_head: tl.tensor, table: tl.tensor, page_stride: tl.tensor,
    window: tl.tensor, scale: tl.tensor, soft_cap: tl.tensor, DTYPE: tl.constexpr, SIZE: tl.constexpr,
    DIMENSIONS: tl.constexpr, HEAD: tl.constexpr, PAGE: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    PART: tl.constexpr, IS_EXACT: tl.constexpr, TAIL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Returns each query's partial result for the keys from `first_key` up to `end_key`."""
    peak, total, values = no_keys(QUERIES, DIMENSIONS)
    past_peak, past_total, past_values = peak, total, values
    for start in range(first_key // KEYS * KEYS, end_key, KEYS):
        keys = start + tl.arange(0, KEYS)
        is_key = (keys >= first_key) & (keys < end_key)
        heads = tl.load(table + keys // PAGE, is_key, 0).to(tl.int64) * page_stride + kv_head * HEAD
        if TAIL > 0:
            heads += keys % PAGE * TAIL
        k = load_tokens(pages, scales, heads, keys % PAGE, is_key, DTYPE, SIZE, DIMENSIONS, HEAD, PAGE)
        scores = dot(q, tl.trans(k), tl.zeros((QUERIES, KEYS), tl.float32))
        if TAIL > 0:
            tails, rotated = pages + heads + (keys % PAGE + 1) * SIZE, tl.arange(0, q_tail.shape[1])[None, :]
            k_tail = tl.load(tails[:, None] + rotated, is_key[:, None] & (rotated < TAIL), 0.0).to(DTYPE)
            scores = dot(q_tail, tl.trans(k_tail), scores)
        if soft_cap is not None:
            scores = tanh(scores * (scale / soft_cap)) * (soft_cap * _LOG2_E)
        else:
            scores *= scale * _LOG2_E
        distances = query_positions[:, None] - keys[None, :]
        scores = tl.where((distances >= 0) & (distances < window), scores, float("-inf"))
        if IS_EXACT:  # noqa: SIM102 (This condition is settled when the kernel is compiled, and the next is not.)
            if start % PART == 0:
                past_peak, past_total, past_values = merge(past_peak, past_total, past_values, peak, total, values)
                peak, total, values = no_keys(QUERIES, DIMENSIONS)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        v = k
        if TAIL == 0:
            v = load_tokens(pages, scales, heads, keys % PAGE + PAGE, is_key, DTYPE, SIZE, DIMENSIONS, HEAD, PAGE)
        values = dot(weights, v, values * decay[:, None])
    if IS_EXACT:
        peak, total, values = merge(past_peak, past_total, past_values, peak, total, values)
    return peak, total, values


@triton.jit
def load_queries(
    heads: tl.tensor, is_head: tl.tensor, SIZE: tl.constexpr, DIMENSIONS: tl.constexpr, TAIL: tl.constexpr,
    TAILS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Returns the queries at those addresses, and their tails."""
    dimensions, rotated = tl.arange(0, DIMENSIONS)[None, :], tl.arange(0, TAILS)[None, :]
    q = tl.load(heads[:, None] + dimensions, is_head[:, None] & (dimensions < SIZE), 0.0)
    return q, tl.load(heads[:, None] + SIZE + rotated, is_head[:, None] & (rotated < TAIL), 0.0)


@triton.jit
def no_keys(QUERIES: tl.constexpr, DIMENSIONS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The partial result that `merge` leaves any other unchanged by."""
    values = tl.zeros((QUERIES, DIMENSIONS), tl.float32)
    return tl.full((QUERIES,), LOWEST, tl.float32), tl.zeros((QUERIES,), tl.float32), values


@triton.jit
def merge(
    peak: tl.tensor, total: tl.tensor, values: tl.tensor,
    next_peak: tl.tensor, next_total: tl.tensor, next_values: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    new_peak = tl.maximum(peak, next_peak)
    decay, next_decay = tl.exp2(peak - new_peak), tl.exp2(next_peak - new_peak)
    values = values * decay[:, None] + next_values * next_decay[:, None]
    return new_peak, total * decay + next_total * next_decay, values


@triton.jit
def divide(peak: tl.tensor, total: tl.tensor, values: tl.tensor, sinks: tl.tensor, heads: tl.tensor) -> tl.tensor:
    """From the partial result of all of a query's keys to its output."""
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + heads) * _LOG2_E - peak)
    return values / total[:, None]
