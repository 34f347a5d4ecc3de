"""Paged attention. `_attend_decode` takes the sequences with one token in the step, and `_attend_prefill` the rest.

A tile of queries holds all `gqa_ratio` query heads of one KV head, so that they share each read of the cache.

The keys of a step's decoding sequences are divided into tasks of one length, which is chosen on the device so that the
tasks fill the GPU. A sequence that is longer than a task is split: its programs put partial results into slots of a
scratch buffer, and `_combine_slots` merges them (split-KV, or flash decoding). A task takes one slot or, for exact
results, one for each of its parts (see softmax.py). Exact results also use one tile size in both kernels.

`qkv` is [row][query heads | key heads | value heads][dimension], and `out` is [row][query head][dimension].
`slots` is [slot][query head][DIMENSIONS weighted values, peak, sum of weights]. `splits` is the number of split
sequences, and then [split sequence][row, first slot, number of slots].
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardstep.engine.kernels.interface import AttentionLayer, CacheView
from shardstep.engine.kernels.triton.pages import page_arguments
from shardstep.engine.kernels.triton.softmax import LOWEST, attend_keys, divide, load_queries, merge, no_keys
from shardstep.engine.kernels.triton.tiles import AttentionTile, Gpu, attention_tile

_TASKS_PER_CORE = 4
_PART_KEYS, _EXACT_PART_KEYS = 128, 256  # Both are multiples of every tile's KEYS.
# For a KV head of 128 dimensions and four query heads, this holds the parts of eight million keys. Sequences that do
# not fit are not split, which changes no bit.
_EXACT_SLOT_BYTES = 64 << 20
_COMBINERS = 16  # How many split sequences are merged at the same time.
_SEQUENCES = tl.constexpr(256)  # How many sequences a program looks through at a time, to find its task.
_SLOTS, _EXACT_SLOTS = tl.constexpr(64), tl.constexpr(16)  # How many slots are loaded at a time.
_LATENT_HEADS = 32
_NO_WINDOW = 1 << 30
_TRITON_TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


def attend(
    gpu: Gpu, qkv: Tensor, layer: AttentionLayer, cache: CacheView, out: Tensor, dtype: torch.dtype,
    cache_dtype: torch.dtype, is_exact: bool,
) -> None:  # fmt: skip
    """The step's keys and values must be in the cache already."""
    rows, gqa_ratio, sequences = len(qkv), layer.num_heads // layer.num_kv_heads, cache.sequences
    if layer.latent:  # A tile cannot hold the sums of all heads. The last group of them may be smaller.
        gqa_ratio = triton.cdiv(layer.num_heads, triton.cdiv(layer.num_heads, _LATENT_HEADS))
    num_kv_heads, tail = triton.cdiv(layer.num_heads, gqa_ratio), layer.head_size - layer.value_size
    dimensions = max(triton.next_power_of_2(layer.value_size), 16)
    part_keys = _EXACT_PART_KEYS if is_exact else _PART_KEYS
    for_output = {
        "sinks": layer.sinks, "out": out, "out_stride": out.stride(0), "SIZE": layer.value_size,
        "DIMENSIONS": dimensions, "IS_EXACT": is_exact, "enable_fp_fusion": not is_exact,
    }  # fmt: skip

    def common(tile: AttentionTile) -> dict[str, Any]:
        return for_output | page_arguments(cache, layer, cache_dtype) | {
            "qkv": qkv, "qkv_stride": qkv.stride(0), "positions": cache.positions, "table_starts": cache.table_starts,
            "page_tables": cache.page_tables, "gqa_ratio": gqa_ratio, "num_heads": layer.num_heads,
            "window": min(layer.window or _NO_WINDOW, _NO_WINDOW),
            "scale": float(layer.scale), "soft_cap": float(layer.soft_cap) if layer.soft_cap else None,
            "DTYPE": _TRITON_TYPES[dtype], "QUERIES": tile.queries, "KEYS": tile.keys, "PART": part_keys,
            "TAIL": tail, "TAILS": max(triton.next_power_of_2(tail), 16),
            "num_warps": tile.warps, "num_stages": tile.stages,
        }  # fmt: skip

    if not sequences.is_decode:
        tile = attention_tile(gpu, gqa_ratio, dimensions, dtype.itemsize, is_small=False)
        _attend_prefill[triton.cdiv(rows, tile.queries // gqa_ratio), num_kv_heads](num_rows=rows, **common(tile))
    max_sequences, max_parts = min(rows, len(sequences.starts) - 1), triton.cdiv(sequences.max_length, part_keys)
    # The sequences have fewer than `num_shares` tasks beyond their first ones, so the last program never has a task.
    num_shares = triton.cdiv(_TASKS_PER_CORE * gpu.num_cores, num_kv_heads)
    num_programs = max_sequences + (num_shares if max_parts > 1 else 0)
    num_slots = _EXACT_SLOT_BYTES // (layer.num_heads * (dimensions + 2) * 4) if is_exact else 2 * num_shares
    num_slots = min(num_slots, max_sequences * max_parts)
    slots = qkv.new_empty(num_slots, layer.num_heads, dimensions + 2, dtype=torch.float32)
    splits = cache.positions.new_empty(1 + 3 * num_shares)
    tile = attention_tile(gpu, gqa_ratio, dimensions, dtype.itemsize, is_small=not is_exact)
    _attend_decode[num_programs, num_kv_heads](
        sequences.starts, sequences.count, slots, splits, num_slots, num_shares, **common(tile)
    )
    if max_parts > 1:
        _combine_slots[min(max_sequences, _COMBINERS), layer.num_heads](slots, splits, **for_output)


@triton.jit(do_not_specialize=["num_rows", "gqa_ratio", "num_heads", "window"])
def _attend_prefill(
    num_rows: tl.tensor, qkv: tl.tensor, pages: tl.tensor, scales: tl.tensor, positions: tl.tensor,
    table_starts: tl.tensor, page_tables: tl.tensor, sinks: tl.tensor, out: tl.tensor, gqa_ratio: tl.tensor,
    window: tl.tensor, qkv_stride: tl.tensor, page_stride: tl.tensor, out_stride: tl.tensor, scale: tl.tensor,
    soft_cap: tl.tensor, num_heads: tl.tensor, DTYPE: tl.constexpr, SIZE: tl.constexpr, DIMENSIONS: tl.constexpr,
    HEAD: tl.constexpr, PAGE: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, PART: tl.constexpr,
    IS_EXACT: tl.constexpr, TAIL: tl.constexpr, TAILS: tl.constexpr,
) -> None:  # fmt: skip
    """Each program has a fixed range of the step's rows, and loops over the sequences that have rows in it."""
    queries, dimensions, kv_head = tl.arange(0, QUERIES), tl.arange(0, DIMENSIONS)[None, :], tl.program_id(1)
    # Late rows have the most keys, so they start first.
    rows = (tl.num_programs(0) - 1 - tl.program_id(0)) * (QUERIES // gqa_ratio) + queries // gqa_ratio
    heads = kv_head * gqa_ratio + queries % gqa_ratio
    is_row = (queries < QUERIES // gqa_ratio * gqa_ratio) & (rows < num_rows) & (heads < num_heads)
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
        q, q_tail = load_queries(qkv + rows * qkv_stride + heads * (SIZE + TAIL), is_own, SIZE, DIMENSIONS, TAIL, TAILS)
        peak, total, values = attend_keys(
            q, q_tail, own_positions, first_key, end_key, pages, scales, kv_head, page_tables + table_start,
            page_stride, window, scale, soft_cap, DTYPE, SIZE, DIMENSIONS, HEAD, PAGE, QUERIES, KEYS, PART, IS_EXACT,
            TAIL,
        )  # fmt: skip
        values = divide(peak, total, values, sinks, heads)
        tl.store(out + (rows * out_stride + heads * SIZE)[:, None] + dimensions, values, is_out)
        query = tl.min(tl.where(is_prefill & (queries > query) & (own_tables != table_start), queries, QUERIES))


@triton.jit
def _count_parts(
    first: tl.tensor, count: tl.tensor, starts: tl.tensor, positions: tl.tensor, window: tl.tensor, PART: tl.constexpr
) -> tl.tensor:
    """How many parts hold keys that each sequence from `first` on attends to. One that is not decoding has none."""
    sequences = first + tl.arange(0, _SEQUENCES)
    rows = tl.load(starts + sequences, sequences < count, 0)
    is_decoding = tl.load(starts + sequences + 1, sequences < count, 0) == rows + 1
    position = tl.load(positions + rows, is_decoding, 0)
    return tl.where(is_decoding, position // PART - tl.maximum(position - window + 1, 0) // PART + 1, 0)


@triton.jit
def _find_task(
    count: tl.tensor, starts: tl.tensor, positions: tl.tensor, window: tl.tensor, num_shares: tl.tensor,
    PART: tl.constexpr, IS_EXACT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Returns the number of parts in a task, and the number of sequences before this program's, with their tasks,
    slots and splits. The programs take the tasks in order, and one that is left over passes every sequence.
    """
    all_parts = 0
    for first in range(0, count, _SEQUENCES):
        all_parts += tl.sum(_count_parts(first, count, starts, positions, window, PART))
    task_parts = tl.maximum(tl.cdiv(all_parts, num_shares), 1)
    all_tasks, num_sequences, num_tasks, num_slots, num_splits = 0, 0, 0, 0, 0
    for first in range(0, count, _SEQUENCES):
        parts = _count_parts(first, count, starts, positions, window, PART)
        tasks = tl.cdiv(parts, task_parts)
        is_passed = all_tasks + tl.cumsum(tasks, 0) <= tl.program_id(0)
        is_split = is_passed & (tasks > 1)
        all_tasks += tl.sum(tasks)
        num_sequences += tl.sum(is_passed.to(tl.int32))
        num_tasks += tl.sum(tl.where(is_passed, tasks, 0))
        num_slots += tl.sum(tl.where(is_split, parts if IS_EXACT else tasks, 0))
        num_splits += tl.sum(is_split.to(tl.int32))
    return task_parts, num_sequences, num_tasks, num_slots, num_splits


@triton.jit(do_not_specialize=["num_slots", "num_shares", "gqa_ratio", "num_heads", "window"])
def _attend_decode(
    starts: tl.tensor, count: tl.tensor, slots: tl.tensor, splits: tl.tensor, num_slots: tl.tensor,
    num_shares: tl.tensor, qkv: tl.tensor, pages: tl.tensor, scales: tl.tensor, positions: tl.tensor,
    table_starts: tl.tensor, page_tables: tl.tensor, sinks: tl.tensor, out: tl.tensor, gqa_ratio: tl.tensor,
    window: tl.tensor, qkv_stride: tl.tensor, page_stride: tl.tensor, out_stride: tl.tensor, scale: tl.tensor,
    soft_cap: tl.tensor, num_heads: tl.tensor, DTYPE: tl.constexpr, SIZE: tl.constexpr, DIMENSIONS: tl.constexpr,
    HEAD: tl.constexpr, PAGE: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, PART: tl.constexpr,
    IS_EXACT: tl.constexpr, TAIL: tl.constexpr, TAILS: tl.constexpr,
) -> None:  # fmt: skip
    num_sequences, kv_head = tl.load(count), tl.program_id(1)
    task_parts, sequence, first_task, first_slot, split = _find_task(
        num_sequences, starts, positions, window, num_shares, PART, IS_EXACT
    )
    if sequence >= num_sequences:
        tl.store(splits, split)
        return
    row, task = tl.load(starts + sequence), tl.program_id(0) - first_task
    position, table = tl.load(positions + row), page_tables + tl.load(table_starts + row)
    first_key = tl.maximum(position - window + 1, 0)
    num_parts, slot_parts = position // PART - first_key // PART + 1, 1 if IS_EXACT else task_parts
    own_slots = tl.cdiv(num_parts, slot_parts)
    is_split = (num_parts > task_parts) & (first_slot + own_slots <= num_slots)
    if (num_parts > task_parts) & (task == 0):
        tl.store(splits + 3 * split + 1, row)
        tl.store(splits + 3 * split + 2, first_slot)
        tl.store(splits + 3 * split + 3, tl.where(is_split, own_slots, 0))
    # The first task of a sequence that is not split takes all its keys in one turn of the loop, and any others none.
    task_parts, slot_parts = tl.where(is_split, task_parts, num_parts), tl.where(is_split, slot_parts, num_parts)
    queries, dimensions, row = tl.arange(0, QUERIES), tl.arange(0, DIMENSIONS)[None, :], row.to(tl.int64)
    heads = kv_head * gqa_ratio + queries % gqa_ratio
    is_head = (queries < gqa_ratio) & (heads < num_heads)
    is_out = is_head[:, None] & (dimensions < SIZE)
    q, q_tail = load_queries(qkv + row * qkv_stride + heads * (SIZE + TAIL), is_head, SIZE, DIMENSIONS, TAIL, TAILS)
    end_part = tl.minimum((task + 1) * task_parts, num_parts)
    for slot in range(task * task_parts // slot_parts, tl.cdiv(end_part, slot_parts)):
        start = (first_key // PART + slot * slot_parts) * PART
        peak, total, values = attend_keys(
            q, q_tail, position + tl.zeros((QUERIES,), tl.int32), tl.maximum(start, first_key),
            tl.minimum(start + slot_parts * PART, position + 1), pages, scales, kv_head, table, page_stride, window,
            scale, soft_cap, DTYPE, SIZE, DIMENSIONS, HEAD, PAGE, QUERIES, KEYS, PART, IS_EXACT, TAIL,
        )  # fmt: skip
        if is_split:
            own = slots + ((first_slot + slot) * num_heads + heads) * (DIMENSIONS + 2)
            tl.store(own[:, None] + dimensions, values, is_head[:, None])
            tl.store(own + DIMENSIONS, peak, is_head)
            tl.store(own + DIMENSIONS + 1, total, is_head)
        else:
            values = divide(peak, total, values, sinks, heads)
            tl.store(out + row * out_stride + heads[:, None] * SIZE + dimensions, values, is_out)


@triton.jit
def _load_slots(
    head_slots: tl.tensor, indices: tl.tensor, count: tl.tensor, DIMENSIONS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    own, is_own = head_slots + indices * tl.num_programs(1) * (DIMENSIONS + 2), indices < count
    values = tl.load(own[:, None] + tl.arange(0, DIMENSIONS)[None, :], is_own[:, None], 0.0)
    return tl.load(own + DIMENSIONS, is_own, LOWEST), tl.load(own + DIMENSIONS + 1, is_own, 0.0), values


@triton.jit
def _combine_slots(
    slots: tl.tensor, splits: tl.tensor, sinks: tl.tensor, out: tl.tensor, out_stride: tl.tensor,
    SIZE: tl.constexpr, DIMENSIONS: tl.constexpr, IS_EXACT: tl.constexpr,
) -> None:  # fmt: skip
    head, dimensions = tl.program_id(1), tl.arange(0, DIMENSIONS)[None, :]
    for split in range(tl.program_id(0), tl.load(splits), tl.num_programs(0)):
        row, count = tl.load(splits + 3 * split + 1).to(tl.int64), tl.load(splits + 3 * split + 3)
        head_slots = slots + (tl.load(splits + 3 * split + 2) * tl.num_programs(1) + head) * (DIMENSIONS + 2)
        peak, total, values = no_keys(1, DIMENSIONS)
        if IS_EXACT:
            for first in range(0, count, _EXACT_SLOTS):
                for step in tl.static_range(_EXACT_SLOTS):  # It is unrolled, so that the loads need not wait in turn.
                    peaks, totals, sums = _load_slots(head_slots, first + step + tl.arange(0, 1), count, DIMENSIONS)
                    peak, total, values = merge(peak, total, values, peaks, totals, sums)
        else:
            for first in range(0, count, _SLOTS):
                peaks, totals, sums = _load_slots(head_slots, first + tl.arange(0, _SLOTS), count, DIMENSIONS)
                highest = tl.max(peaks, 0, keep_dims=True)
                decays = tl.exp2(peaks - highest)
                peak, total, values = merge(
                    peak, total, values, highest, tl.sum(totals * decays, 0, keep_dims=True),
                    tl.sum(sums * decays[:, None], 0, keep_dims=True),
                )  # fmt: skip
        if count > 0:
            values = divide(peak, total, values, sinks, head)
            tl.store(out + row * out_stride + head * SIZE + dimensions, values, dimensions < SIZE)
