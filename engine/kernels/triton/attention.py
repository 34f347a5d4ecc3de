"""Paged attention. `_attend_decode` takes the sequences with one token in the step, and `_attend_prefill` the rest.

A tile of queries holds all `gqa_ratio` query heads of one KV head, so that they share each read of the cache. Keys are
read in tiles whose edges are fixed by position. When too few sequences decode to fill the GPU, the keys of each are
split between programs and `_combine_parts` merges the results (split-KV, or flash decoding). That changes the order of
the sums, so exact mode never splits, and uses one tile size for both kernels.

`qkv` is [row][query heads | key heads | value heads][dimension], and `out` is [row][query head][dimension]. A page is
[KV head][keys | values][token][dimension]. SIZE is the head size, and DIMENSIONS is that padded to a power of two.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardstep.engine.kernels.interface import AttentionLayer, CacheView
from shardstep.engine.kernels.triton.elements import dot, tanh
from shardstep.engine.kernels.triton.tiles import AttentionTile, Gpu, attention_tile

_PROGRAMS_PER_CORE = 4
_MAX_PARTS = tl.constexpr(32)
_PART_KEYS = tl.constexpr(128)  # A part's length is a multiple of this, which is a multiple of every tile's KEYS.
_LOWEST = tl.constexpr(-1e30)  # It is finite, so that a fully masked tile changes no bit of the sums.
_LOG2_E = tl.constexpr(1.4426950408889634)  # Scores are in base 2, because the hardware has exp2.
_NO_WINDOW = 1 << 30


def attend(
    gpu: Gpu, qkv: Tensor, layer: AttentionLayer, cache: CacheView, out: Tensor, dtype: torch.dtype, is_exact: bool
) -> None:
    """The step's keys and values must be in the cache already."""
    rows, gqa_ratio, sequences = len(qkv), layer.num_heads // layer.num_kv_heads, cache.sequences
    dimensions, pages = max(triton.next_power_of_2(layer.head_size), 16), cache.pages.view(dtype)
    window = min(layer.window or _NO_WINDOW, _NO_WINDOW)

    def common(tile: AttentionTile) -> dict[str, Any]:
        return {
            "qkv": qkv, "pages": pages, "positions": cache.positions, "table_starts": cache.table_starts,
            "page_tables": cache.page_tables, "sinks": layer.sinks, "out": out, "gqa_ratio": gqa_ratio,
            "window": window, "qkv_stride": qkv.stride(0), "page_stride": pages.stride(0), "out_stride": out.stride(0),
            "scale": float(layer.scale), "soft_cap": float(layer.soft_cap) if layer.soft_cap else None,
            "SIZE": layer.head_size, "DIMENSIONS": dimensions, "PAGE": cache.page_size,
            "QUERIES": tile.queries, "KEYS": tile.keys,
            "num_warps": tile.warps, "num_stages": tile.stages, "enable_fp_fusion": not is_exact,
        }  # fmt: skip

    if not sequences.is_decode:
        tile = attention_tile(gpu, gqa_ratio, dimensions, dtype.itemsize, is_small=False)
        _attend_prefill[triton.cdiv(rows, tile.queries // gqa_ratio), layer.num_kv_heads](num_rows=rows, **common(tile))
    max_sequences = min(rows, len(sequences.starts) - 1)
    num_parts = min(_PROGRAMS_PER_CORE * gpu.num_cores // layer.num_kv_heads, max_sequences * _MAX_PARTS.value)
    if is_exact or (sequences.is_decode and 2 * rows > num_parts):
        num_parts = 0
    parts = qkv.new_empty(max(num_parts, 1), layer.num_heads, dimensions + 2, dtype=torch.float32)
    tile = attention_tile(gpu, gqa_ratio, dimensions, dtype.itemsize, is_small=not is_exact)
    _attend_decode[max(max_sequences, num_parts), layer.num_kv_heads](
        sequences.starts, sequences.count, parts, num_parts, **common(tile)
    )
    if num_parts > 1:
        _combine_parts[min(max_sequences, num_parts // 2), layer.num_heads](
            sequences.starts, sequences.count, parts, num_parts, cache.positions, layer.sinks, out, window,
            out.stride(0), SIZE=layer.head_size, DIMENSIONS=dimensions,
        )  # fmt: skip


@triton.jit
def _online_softmax(
    q: tl.tensor, query_positions: tl.tensor, first_key: tl.tensor, end_key: tl.tensor, head_pages: tl.tensor,
    table: tl.tensor, page_stride: tl.tensor, window: tl.tensor, scale: tl.tensor, soft_cap: tl.tensor,
    SIZE: tl.constexpr, DIMENSIONS: tl.constexpr, PAGE: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Returns each query's highest score and, relative to it, the sums of its weights and weighted values."""
    dimensions = tl.arange(0, DIMENSIONS)[None, :]
    peak, total = tl.full((QUERIES,), _LOWEST, tl.float32), tl.zeros((QUERIES,), tl.float32)
    values = tl.zeros((QUERIES, DIMENSIONS), tl.float32)
    for start in range(first_key // KEYS * KEYS, end_key, KEYS):
        keys = start + tl.arange(0, KEYS)
        is_key = (keys >= first_key) & (keys < end_key)
        page = tl.load(table + keys // PAGE, is_key, 0).to(tl.int64)
        addresses = head_pages + (page * page_stride + keys % PAGE * SIZE)[:, None] + dimensions
        is_stored = is_key[:, None] & (dimensions < SIZE)
        scores = dot(q, tl.trans(tl.load(addresses, is_stored, 0.0)), tl.zeros((QUERIES, KEYS), tl.float32))
        if soft_cap is not None:
            scores = tanh(scores * (scale / soft_cap)) * (soft_cap * _LOG2_E)
        else:
            scores *= scale * _LOG2_E
        distances = query_positions[:, None] - keys[None, :]
        scores = tl.where((distances >= 0) & (distances < window), scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        values = dot(weights, tl.load(addresses + PAGE * SIZE, is_stored, 0.0), values * decay[:, None])
    return peak, total, values


@triton.jit
def _divisor(peak: tl.tensor, total: tl.tensor, sinks: tl.tensor, heads: tl.tensor) -> tl.tensor:
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + heads) * _LOG2_E - peak)
    return total


@triton.jit(do_not_specialize=["num_rows", "gqa_ratio", "window"])
def _attend_prefill(
    num_rows: tl.tensor, qkv: tl.tensor, pages: tl.tensor, positions: tl.tensor, table_starts: tl.tensor,
    page_tables: tl.tensor, sinks: tl.tensor, out: tl.tensor, gqa_ratio: tl.tensor, window: tl.tensor,
    qkv_stride: tl.tensor, page_stride: tl.tensor, out_stride: tl.tensor, scale: tl.tensor, soft_cap: tl.tensor,
    SIZE: tl.constexpr, DIMENSIONS: tl.constexpr, PAGE: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Each program has a fixed range of the step's rows, and loops over the sequences that have rows in it."""
    queries, dimensions, kv_head = tl.arange(0, QUERIES), tl.arange(0, DIMENSIONS)[None, :], tl.program_id(1)
    # Late rows have the most keys, so they start first.
    rows = (tl.num_programs(0) - 1 - tl.program_id(0)) * (QUERIES // gqa_ratio) + queries // gqa_ratio
    heads = kv_head * gqa_ratio + queries % gqa_ratio
    is_row = (queries < QUERIES // gqa_ratio * gqa_ratio) & (rows < num_rows)
    own_tables, own_positions = tl.load(table_starts + rows, is_row, -1), tl.load(positions + rows, is_row, 0)
    has_earlier = tl.load(table_starts + rows - 1, is_row & (rows > 0), -2) == own_tables
    has_later = tl.load(table_starts + rows + 1, is_row & (rows + 1 < num_rows), -2) == own_tables
    is_prefill, rows = has_earlier | has_later, rows.to(tl.int64)
    query = tl.min(tl.where(is_prefill, queries, QUERIES))
    while query < QUERIES:
        table_start = tl.max(tl.where(queries == query, own_tables, -1))
        is_own = own_tables == table_start
        first_key = tl.maximum(tl.min(tl.where(is_own, own_positions, 1 << 30)) - window + 1, 0)
        end_key = tl.max(tl.where(is_own, own_positions, 0)) + 1
        is_out = is_own[:, None] & (dimensions < SIZE)
        q = tl.load(qkv + (rows * qkv_stride + heads * SIZE)[:, None] + dimensions, is_out, 0.0)
        peak, total, values = _online_softmax(
            q, own_positions, first_key, end_key, pages + kv_head * 2 * PAGE * SIZE, page_tables + table_start,
            page_stride, window, scale, soft_cap, SIZE, DIMENSIONS, PAGE, QUERIES, KEYS,
        )  # fmt: skip
        values /= _divisor(peak, total, sinks, heads)[:, None]
        tl.store(out + (rows * out_stride + heads * SIZE)[:, None] + dimensions, values, is_out)
        query = tl.min(tl.where(is_prefill & (queries > query) & (own_tables != table_start), queries, QUERIES))


@triton.jit
def _split_keys(
    position: tl.tensor, window: tl.tensor, num_parts: tl.tensor, num_sequences: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the first key of a token's first part, the number of keys in a part, and the number of parts."""
    base = tl.maximum(position - window + 1, 0) // _PART_KEYS * _PART_KEYS
    allowed = tl.minimum(tl.maximum(num_parts // num_sequences, 1), _MAX_PARTS)
    span = tl.cdiv(position + 1 - base, allowed * _PART_KEYS) * _PART_KEYS
    return base, span, tl.cdiv(position + 1 - base, span)


@triton.jit(do_not_specialize=["num_parts", "gqa_ratio", "window"])
def _attend_decode(
    starts: tl.tensor, count: tl.tensor, parts: tl.tensor, num_parts: tl.tensor, qkv: tl.tensor, pages: tl.tensor,
    positions: tl.tensor, table_starts: tl.tensor, page_tables: tl.tensor, sinks: tl.tensor, out: tl.tensor,
    gqa_ratio: tl.tensor, window: tl.tensor, qkv_stride: tl.tensor, page_stride: tl.tensor, out_stride: tl.tensor,
    scale: tl.tensor, soft_cap: tl.tensor,
    SIZE: tl.constexpr, DIMENSIONS: tl.constexpr, PAGE: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """The programs are divided between the step's real sequences, and padding gets none.

    `parts` is [part][sequence][head][DIMENSIONS weighted values, highest score, sum of weights].
    """
    num_sequences, kv_head = tl.maximum(tl.load(count), 1), tl.program_id(1)
    sequence, part = tl.program_id(0) % num_sequences, tl.program_id(0) // num_sequences
    row = tl.load(starts + sequence).to(tl.int64)
    position, table = tl.load(positions + row), page_tables + tl.load(table_starts + row)
    base, span, num_own = _split_keys(position, window, num_parts, num_sequences)
    if (tl.load(starts + sequence + 1) != row + 1) | (part >= num_own):
        return
    queries, dimensions = tl.arange(0, QUERIES), tl.arange(0, DIMENSIONS)[None, :]
    heads, is_head = kv_head * gqa_ratio + queries % gqa_ratio, queries < gqa_ratio
    is_out = is_head[:, None] & (dimensions < SIZE)
    q = tl.load(qkv + row * qkv_stride + heads[:, None] * SIZE + dimensions, is_out, 0.0)
    first_key = tl.maximum(base + part * span, position - window + 1)
    peak, total, values = _online_softmax(
        q, position + tl.zeros((QUERIES,), tl.int32), first_key, tl.minimum(base + (part + 1) * span, position + 1),
        pages + kv_head * 2 * PAGE * SIZE, table, page_stride, window, scale, soft_cap,
        SIZE, DIMENSIONS, PAGE, QUERIES, KEYS,
    )  # fmt: skip
    if num_own == 1:
        values /= _divisor(peak, total, sinks, heads)[:, None]
        tl.store(out + row * out_stride + heads[:, None] * SIZE + dimensions, values, is_out)
    else:
        own = parts + (tl.program_id(0) * tl.num_programs(1) * gqa_ratio + heads) * (DIMENSIONS + 2)
        tl.store(own[:, None] + dimensions, values, is_head[:, None])
        tl.store(own + DIMENSIONS, peak, is_head)
        tl.store(own + DIMENSIONS + 1, total, is_head)


@triton.jit(do_not_specialize=["num_parts", "window"])
def _combine_parts(
    starts: tl.tensor, count: tl.tensor, parts: tl.tensor, num_parts: tl.tensor, positions: tl.tensor,
    sinks: tl.tensor, out: tl.tensor, window: tl.tensor, out_stride: tl.tensor,
    SIZE: tl.constexpr, DIMENSIONS: tl.constexpr,
) -> None:  # fmt: skip
    sequence, head, num_sequences = tl.program_id(0), tl.program_id(1), tl.maximum(tl.load(count), 1)
    row = tl.load(starts + sequence).to(tl.int64)
    if tl.load(starts + sequence + 1) != row + 1:
        return
    _, _, num_own = _split_keys(tl.load(positions + row), window, num_parts, num_sequences)
    if num_own == 1:
        return
    indices, dimensions = tl.arange(0, _MAX_PARTS), tl.arange(0, DIMENSIONS)
    own = parts + ((indices * num_sequences + sequence) * tl.num_programs(1) + head) * (DIMENSIONS + 2)
    is_own = indices < num_own
    peaks = tl.load(own + DIMENSIONS, is_own, _LOWEST)
    peak = tl.max(peaks)
    decays = tl.exp2(peaks - peak)
    total = tl.sum(tl.load(own + DIMENSIONS + 1, is_own, 0.0) * decays)
    values = tl.sum(tl.load(own[:, None] + dimensions[None, :], is_own[:, None], 0.0) * decays[:, None], 0)
    values /= _divisor(peak, total, sinks, head)
    tl.store(out + row * out_stride + head * SIZE + dimensions, values, dimensions < SIZE)
