"""Paged attention. One kernel takes the sequences with a single token in the step, and another takes the rest.

A tile of queries holds the heads of one KV group, so that they share each read of the cache. Keys go by in tiles that
are fixed by position. When there are too few single tokens to fill the GPU, each one's keys are split between programs
and a third kernel joins the parts. Exact results forgo that, and use one size of tile for all.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardstep.engine.kernels.interface import AttentionLayer, CacheView
from shardstep.engine.kernels.triton.elements import dot, tanh
from shardstep.engine.kernels.triton.tiles import AttentionTile, Gpu, attention_tile

_PROGRAMS_A_CORE = 4
_MAX_PARTS = tl.constexpr(32)
_PART_KEYS = tl.constexpr(128)  # A part is a multiple of this, and this is a multiple of every tile of keys.
_LOWEST = tl.constexpr(-1e30)  # Finite, so that a tile which a query cannot see changes no bit of its sums.
_LOG2_E = tl.constexpr(1.4426950408889634)  # Scores are in base 2, which the hardware has.
_NO_WINDOW = 1 << 30


def attend(
    gpu: Gpu, qkv: Tensor, layer: AttentionLayer, cache: CacheView, out: Tensor, dtype: torch.dtype, is_exact: bool
) -> None:
    """The step's keys and values must be in the cache already."""
    rows, group, sequences = len(qkv), layer.num_heads // layer.num_kv_heads, cache.sequences
    dimensions, pages = max(triton.next_power_of_2(layer.head_size), 16), cache.pages.view(dtype)
    window = min(layer.window or _NO_WINDOW, _NO_WINDOW)

    def common(tile: AttentionTile) -> dict[str, Any]:
        return {
            "qkv": qkv, "pages": pages, "positions": cache.positions, "table_starts": cache.table_starts,
            "page_tables": cache.page_tables, "sinks": layer.sinks, "out": out, "group": group, "window": window,
            "qkv_stride": qkv.stride(0), "page_stride": pages.stride(0), "out_stride": out.stride(0),
            "scale": float(layer.scale), "soft_cap": float(layer.soft_cap) if layer.soft_cap else None,
            "SIZE": layer.head_size, "DIMENSIONS": dimensions, "PAGE": cache.page_size,
            "QUERIES": tile.queries, "KEYS": tile.keys,
            "num_warps": tile.warps, "num_stages": tile.stages, "enable_fp_fusion": not is_exact,
        }  # fmt: skip

    if not sequences.is_decode:
        tile = attention_tile(gpu, group, dimensions, dtype.itemsize, is_small=False)
        _attend_runs[triton.cdiv(rows, tile.queries // group), layer.num_kv_heads](num_rows=rows, **common(tile))
    max_sequences = min(rows, len(sequences.starts) - 1)
    num_parts = min(_PROGRAMS_A_CORE * gpu.num_cores // layer.num_kv_heads, max_sequences * _MAX_PARTS.value)
    if is_exact or (sequences.is_decode and 2 * rows > num_parts):
        num_parts = 0
    parts = qkv.new_empty(max(num_parts, 1), layer.num_heads, dimensions + 2, dtype=torch.float32)
    tile = attention_tile(gpu, group, dimensions, dtype.itemsize, is_small=not is_exact)
    _attend_singles[max(max_sequences, num_parts), layer.num_kv_heads](
        sequences.starts, sequences.count, parts, num_parts, **common(tile)
    )
    if num_parts > 1:
        _join_parts[min(max_sequences, num_parts // 2), layer.num_heads](
            sequences.starts, sequences.count, parts, num_parts, cache.positions, layer.sinks, out, window,
            out.stride(0), SIZE=layer.head_size, DIMENSIONS=dimensions,
        )  # fmt: skip


@triton.jit
def _weigh_keys(
    q: tl.tensor, query_positions: tl.tensor, first_key: tl.tensor, end_key: tl.tensor, head_pages: tl.tensor,
    table: tl.tensor, page_stride: tl.tensor, window: tl.tensor, scale: tl.tensor, soft_cap: tl.tensor,
    SIZE: tl.constexpr, DIMENSIONS: tl.constexpr, PAGE: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """For each query: its highest score and, relative to that, the sum of its weights and of its weighted values."""
    dimensions = tl.arange(0, DIMENSIONS)[None, :]
    peak, total = tl.full((QUERIES,), _LOWEST, tl.float32), tl.zeros((QUERIES,), tl.float32)
    values = tl.zeros((QUERIES, DIMENSIONS), tl.float32)
    for start in range(first_key // KEYS * KEYS, end_key, KEYS):
        keys = start + tl.arange(0, KEYS)
        is_key = (keys >= first_key) & (keys < end_key)
        page = tl.load(table + keys // PAGE, is_key, 0).to(tl.int64)
        places = head_pages + (page * page_stride + keys % PAGE * SIZE)[:, None] + dimensions
        is_stored = is_key[:, None] & (dimensions < SIZE)
        scores = dot(q, tl.trans(tl.load(places, is_stored, 0.0)), tl.zeros((QUERIES, KEYS), tl.float32))
        if soft_cap is not None:
            scores = tanh(scores * (scale / soft_cap)) * (soft_cap * _LOG2_E)
        else:
            scores *= scale * _LOG2_E
        distances = query_positions[:, None] - keys[None, :]
        scores = tl.where((distances >= 0) & (distances < window), scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        values = dot(weights, tl.load(places + PAGE * SIZE, is_stored, 0.0), values * decay[:, None])
    return peak, total, values


@triton.jit
def _divisor(peak: tl.tensor, total: tl.tensor, sinks: tl.tensor, heads: tl.tensor) -> tl.tensor:
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + heads) * _LOG2_E - peak)
    return total


@triton.jit(do_not_specialize=["num_rows", "group", "window"])
def _attend_runs(
    num_rows: tl.tensor, qkv: tl.tensor, pages: tl.tensor, positions: tl.tensor, table_starts: tl.tensor,
    page_tables: tl.tensor, sinks: tl.tensor, out: tl.tensor, group: tl.tensor, window: tl.tensor,
    qkv_stride: tl.tensor, page_stride: tl.tensor, out_stride: tl.tensor, scale: tl.tensor, soft_cap: tl.tensor,
    SIZE: tl.constexpr, DIMENSIONS: tl.constexpr, PAGE: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """A program has a fixed run of the step's rows, and takes in turn each sequence that reaches into it."""
    queries, dimensions, kv_head = tl.arange(0, QUERIES), tl.arange(0, DIMENSIONS)[None, :], tl.program_id(1)
    # Late rows have the most keys, so they start first.
    rows = (tl.num_programs(0) - 1 - tl.program_id(0)) * (QUERIES // group) + queries // group
    heads = kv_head * group + queries % group
    is_row = (queries < QUERIES // group * group) & (rows < num_rows)
    own_tables, own_positions = tl.load(table_starts + rows, is_row, -1), tl.load(positions + rows, is_row, 0)
    has_earlier = tl.load(table_starts + rows - 1, is_row & (rows > 0), -2) == own_tables
    has_later = tl.load(table_starts + rows + 1, is_row & (rows + 1 < num_rows), -2) == own_tables
    is_run, rows = has_earlier | has_later, rows.to(tl.int64)
    query = tl.min(tl.where(is_run, queries, QUERIES))
    while query < QUERIES:
        table_start = tl.max(tl.where(queries == query, own_tables, -1))
        is_own = own_tables == table_start
        first_key = tl.maximum(tl.min(tl.where(is_own, own_positions, 1 << 30)) - window + 1, 0)
        end_key = tl.max(tl.where(is_own, own_positions, 0)) + 1
        is_out = is_own[:, None] & (dimensions < SIZE)
        q = tl.load(qkv + (rows * qkv_stride + heads * SIZE)[:, None] + dimensions, is_out, 0.0)
        peak, total, values = _weigh_keys(
            q, own_positions, first_key, end_key, pages + kv_head * 2 * PAGE * SIZE, page_tables + table_start,
            page_stride, window, scale, soft_cap, SIZE, DIMENSIONS, PAGE, QUERIES, KEYS,
        )  # fmt: skip
        values /= _divisor(peak, total, sinks, heads)[:, None]
        tl.store(out + (rows * out_stride + heads * SIZE)[:, None] + dimensions, values, is_out)
        query = tl.min(tl.where(is_run & (queries > query) & (own_tables != table_start), queries, QUERIES))


@triton.jit
def _split_keys(
    position: tl.tensor, window: tl.tensor, num_parts: tl.tensor, num_sequences: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where a token's first part begins, how many keys a part spans, and how many parts it has."""
    base = tl.maximum(position - window + 1, 0) // _PART_KEYS * _PART_KEYS
    allowed = tl.minimum(tl.maximum(num_parts // num_sequences, 1), _MAX_PARTS)
    span = tl.cdiv(position + 1 - base, allowed * _PART_KEYS) * _PART_KEYS
    return base, span, tl.cdiv(position + 1 - base, span)


@triton.jit(do_not_specialize=["num_parts", "group", "window"])
def _attend_singles(
    starts: tl.tensor, count: tl.tensor, parts: tl.tensor, num_parts: tl.tensor, qkv: tl.tensor, pages: tl.tensor,
    positions: tl.tensor, table_starts: tl.tensor, page_tables: tl.tensor, sinks: tl.tensor, out: tl.tensor,
    group: tl.tensor, window: tl.tensor, qkv_stride: tl.tensor, page_stride: tl.tensor, out_stride: tl.tensor,
    scale: tl.tensor, soft_cap: tl.tensor,
    SIZE: tl.constexpr, DIMENSIONS: tl.constexpr, PAGE: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """The sequences that the step really has share the programs. A part is [values, peak, total] for each head."""
    num_sequences, kv_head = tl.maximum(tl.load(count), 1), tl.program_id(1)
    sequence, part = tl.program_id(0) % num_sequences, tl.program_id(0) // num_sequences
    row = tl.load(starts + sequence).to(tl.int64)
    position, table = tl.load(positions + row), page_tables + tl.load(table_starts + row)
    base, span, num_own = _split_keys(position, window, num_parts, num_sequences)
    if (tl.load(starts + sequence + 1) != row + 1) | (part >= num_own):
        return
    queries, dimensions = tl.arange(0, QUERIES), tl.arange(0, DIMENSIONS)[None, :]
    heads, is_head = kv_head * group + queries % group, queries < group
    is_out = is_head[:, None] & (dimensions < SIZE)
    q = tl.load(qkv + row * qkv_stride + heads[:, None] * SIZE + dimensions, is_out, 0.0)
    first_key = tl.maximum(base + part * span, position - window + 1)
    peak, total, values = _weigh_keys(
        q, position + tl.zeros((QUERIES,), tl.int32), first_key, tl.minimum(base + (part + 1) * span, position + 1),
        pages + kv_head * 2 * PAGE * SIZE, table, page_stride, window, scale, soft_cap,
        SIZE, DIMENSIONS, PAGE, QUERIES, KEYS,
    )  # fmt: skip
    if num_own == 1:
        values /= _divisor(peak, total, sinks, heads)[:, None]
        tl.store(out + row * out_stride + heads[:, None] * SIZE + dimensions, values, is_out)
    else:
        own = parts + (tl.program_id(0) * tl.num_programs(1) * group + heads) * (DIMENSIONS + 2)
        tl.store(own[:, None] + dimensions, values, is_head[:, None])
        tl.store(own + DIMENSIONS, peak, is_head)
        tl.store(own + DIMENSIONS + 1, total, is_head)


@triton.jit(do_not_specialize=["num_parts", "window"])
def _join_parts(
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
