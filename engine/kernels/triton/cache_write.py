"""One launch for what comes before attention: the query and key norms, RoPE, and the write to the KV cache.

Queries are updated in place in `qkv`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardstep.engine.kernels.interface import AttentionLayer, CacheView
from shardstep.engine.kernels.triton.pages import page_arguments, spread, store_tokens
from shardstep.engine.kernels.triton.tiles import Gpu


def write_cache(gpu: Gpu, qkv: Tensor, layer: AttentionLayer, cache: CacheView, cache_dtype: torch.dtype) -> None:
    size, norms, rotation = layer.head_size, layer.query_key_norms, layer.rotation
    rows, block = len(qkv), 128 if gpu.is_interpreter else 8
    _write_cache[(triton.cdiv(rows * layer.num_heads, block) + triton.cdiv(rows * layer.num_kv_heads, block),)](
        qkv, cache.positions, cache.table_starts, cache.page_tables, rotation,
        norms[0].weight if norms else None, norms[1].weight if norms else None, norms[0].epsilon if norms else 0.0,
        rows, layer.num_heads, layer.num_kv_heads, **page_arguments(cache, size, cache_dtype),
        SIZE=size, DIMENSIONS=triton.next_power_of_2(size), BLOCK=block, LEVELS=(size & -size).bit_length() - 1,
        PAIRS=0 if rotation is None else rotation.shape[1] // 2, enable_fp_fusion=False,
    )  # fmt: skip


@triton.jit
def _norm_rope(
    heads: tl.tensor, rows: tl.tensor, is_head: tl.tensor, rotation: tl.tensor, weight: tl.tensor, epsilon: tl.tensor,
    SIZE: tl.constexpr, DIMENSIONS: tl.constexpr, PAIRS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns the heads at those addresses, normalised and rotated. Dimension d pairs with dimension d + PAIRS."""
    dimensions = tl.arange(0, DIMENSIONS)[None, :]
    is_rotated = dimensions < 2 * PAIRS
    partners = tl.where(dimensions < PAIRS, dimensions + PAIRS, dimensions - PAIRS)
    x = tl.load(heads + dimensions, is_head & (dimensions < SIZE), 0.0).to(tl.float32)
    other = tl.load(heads + partners, is_head & is_rotated, 0.0).to(tl.float32)
    if weight is not None:
        factor = tl.rsqrt(tl.sum(x * x, 1) / SIZE + epsilon)[:, None]
        x = x * factor * tl.load(weight + dimensions, dimensions < SIZE, 0.0)
        other = other * factor * tl.load(weight + partners, is_rotated, 0.0)
    if rotation is not None:
        angles = rotation + rows * 2 * PAIRS + tl.minimum(dimensions, partners)
        cos, sin = tl.load(angles, is_head & is_rotated, 1.0), tl.load(angles + PAIRS, is_head & is_rotated, 0.0)
        x = x * cos + other * tl.where(dimensions < PAIRS, -sin, sin)
    return x


@triton.jit(do_not_specialize=["num_rows", "num_heads", "num_kv_heads"])
def _write_cache(
    qkv: tl.tensor, positions: tl.tensor, table_starts: tl.tensor, page_tables: tl.tensor,
    rotation: tl.tensor, query_weight: tl.tensor, key_weight: tl.tensor, epsilon: tl.tensor,
    num_rows: tl.tensor, num_heads: tl.tensor, num_kv_heads: tl.tensor, pages: tl.tensor, scales: tl.tensor,
    page_stride: tl.tensor, HEAD: tl.constexpr, PAGE: tl.constexpr, SIZE: tl.constexpr, DIMENSIONS: tl.constexpr,
    BLOCK: tl.constexpr, LEVELS: tl.constexpr, PAIRS: tl.constexpr,
) -> None:  # fmt: skip
    """The first programs each take a block of the step's query heads, and the others a block of its KV heads."""
    dimensions, row_heads = tl.arange(0, DIMENSIONS)[None, :], num_heads + 2 * num_kv_heads
    num_query_blocks = tl.cdiv(num_rows * num_heads, BLOCK)
    if tl.program_id(0) < num_query_blocks:
        items = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None]
        rows, is_head = items // num_heads, items < num_rows * num_heads
        queries = qkv + (rows * row_heads + items % num_heads).to(tl.int64) * SIZE
        q = _norm_rope(queries, rows, is_head, rotation, query_weight, epsilon, SIZE, DIMENSIONS, PAIRS)
        if scales is not None:
            q = spread(q, LEVELS)
        tl.debug_barrier()  # Another thread may still have to read what this one overwrites.
        tl.store(queries + dimensions, q, is_head & (dimensions < SIZE))
    else:
        items = ((tl.program_id(0) - num_query_blocks) * BLOCK + tl.arange(0, BLOCK))[:, None]
        rows, heads, is_head = items // num_kv_heads, items % num_kv_heads, items < num_rows * num_kv_heads
        keys, is_kept = qkv + (rows * row_heads + num_heads + heads).to(tl.int64) * SIZE, is_head & (dimensions < SIZE)
        k = _norm_rope(keys, rows, is_head, rotation, key_weight, epsilon, SIZE, DIMENSIONS, PAIRS)
        if scales is not None:
            k = spread(k, LEVELS)
        v = tl.load(keys + num_kv_heads * SIZE + dimensions, is_kept, 0.0).to(tl.float32)
        # A NaN value would reach earlier tokens, because zero times NaN is NaN. So it is stored as a NaN key, which the
        # causal mask does hide.
        is_finite = tl.abs(v) < float("inf")
        position = tl.load(positions + rows, is_head, 0)
        page = tl.load(page_tables + tl.load(table_starts + rows, is_head, 0) + position // PAGE, is_head, 0)
        offsets, tokens = page.to(tl.int64) * page_stride + heads * HEAD, position % PAGE
        store_tokens(tl.where(is_finite, k, float("nan")), pages, scales, offsets, tokens, is_head, SIZE, HEAD, PAGE)
        store_tokens(tl.where(is_finite, v, 0.0), pages, scales, offsets, tokens + PAGE, is_head, SIZE, HEAD, PAGE)
