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
    size, norms, rotation, value_norm = layer.head_size, layer.query_key_norms, layer.rotation, layer.value_norm
    rows, block, pages = len(qkv), 128 if gpu.is_interpreter else 8, page_arguments(cache, layer, cache_dtype)
    if latent := layer.latent:
        assert rotation is not None
        pairs = rotation.shape[1] // 2
        _write_latent[(rows,)](
            qkv, latent.inputs, cache.positions, cache.table_starts, cache.page_tables, rotation, latent.norm.weight,
            latent.norm.epsilon, layer.num_heads, qkv.stride(0), latent.inputs.stride(0), pages["pages"],
            pages["page_stride"], PAGE=cache.page_size, SIZE=latent.size, PAIRS=pairs,
            DIMENSIONS=triton.next_power_of_2(latent.size), ROTATED=triton.next_power_of_2(2 * pairs),
            HEADS=triton.next_power_of_2(layer.num_heads), enable_fp_fusion=False,
        )  # fmt: skip
        return
    num_written = layer.num_kv_heads if layer.writes_cache else 0
    _write_cache[(triton.cdiv(rows * layer.num_heads, block) + triton.cdiv(rows * num_written, block),)](
        qkv, cache.positions, cache.table_starts, cache.page_tables, rotation,
        norms[0].weight if norms else None, norms[1].weight if norms else None,
        value_norm.weight if value_norm else None, norms[0].epsilon if norms else 0.0,
        value_norm.epsilon if value_norm else 0.0, rows, layer.num_heads, layer.num_kv_heads, qkv.stride(0), **pages,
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
    rotation: tl.tensor, query_weight: tl.tensor, key_weight: tl.tensor, value_weight: tl.tensor, epsilon: tl.tensor,
    value_epsilon: tl.tensor, num_rows: tl.tensor, num_heads: tl.tensor, num_kv_heads: tl.tensor, qkv_stride: tl.tensor,
    pages: tl.tensor, scales: tl.tensor,
    page_stride: tl.tensor, HEAD: tl.constexpr, PAGE: tl.constexpr, SIZE: tl.constexpr, DIMENSIONS: tl.constexpr,
    BLOCK: tl.constexpr, LEVELS: tl.constexpr, PAIRS: tl.constexpr,
) -> None:  # fmt: skip
    """The first programs each take a block of the step's query heads, and the others a block of its KV heads."""
    dimensions = tl.arange(0, DIMENSIONS)[None, :]
    num_query_blocks = tl.cdiv(num_rows * num_heads, BLOCK)
    if tl.program_id(0) < num_query_blocks:
        items = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None]
        rows, is_head = items // num_heads, items < num_rows * num_heads
        queries = qkv + rows.to(tl.int64) * qkv_stride + items % num_heads * SIZE
        q = _norm_rope(queries, rows, is_head, rotation, query_weight, epsilon, SIZE, DIMENSIONS, PAIRS)
        if scales is not None:
            q = spread(q, LEVELS)
        tl.debug_barrier()  # Another thread may still have to read what this one overwrites.
        tl.store(queries + dimensions, q, is_head & (dimensions < SIZE))
    else:
        items = ((tl.program_id(0) - num_query_blocks) * BLOCK + tl.arange(0, BLOCK))[:, None]
        rows, heads, is_head = items // num_kv_heads, items % num_kv_heads, items < num_rows * num_kv_heads
        keys = qkv + rows.to(tl.int64) * qkv_stride + (num_heads + heads) * SIZE
        k = _norm_rope(keys, rows, is_head, rotation, key_weight, epsilon, SIZE, DIMENSIONS, PAIRS)
        if scales is not None:
            k = spread(k, LEVELS)
        v = _norm_rope(
            keys + num_kv_heads * SIZE, rows, is_head, None, value_weight, value_epsilon, SIZE, DIMENSIONS, 0
        )
        # A NaN value would reach earlier tokens, because zero times NaN is NaN. So it is stored as a NaN key, which the
        # causal mask does hide.
        is_finite = tl.abs(v) < float("inf")
        position = tl.load(positions + rows, is_head, 0)
        page = tl.load(page_tables + tl.load(table_starts + rows, is_head, 0) + position // PAGE, is_head, 0)
        offsets, tokens = page.to(tl.int64) * page_stride + heads * HEAD, position % PAGE
        store_tokens(tl.where(is_finite, k, float("nan")), pages, scales, offsets, tokens, is_head, SIZE, HEAD, PAGE)
        store_tokens(tl.where(is_finite, v, 0.0), pages, scales, offsets, tokens + PAGE, is_head, SIZE, HEAD, PAGE)


@triton.jit(do_not_specialize=["num_heads"])
def _write_latent(
    queries: tl.tensor, inputs: tl.tensor, positions: tl.tensor, table_starts: tl.tensor, page_tables: tl.tensor,
    rotation: tl.tensor, weight: tl.tensor, epsilon: tl.tensor, num_heads: tl.tensor, queries_stride: tl.tensor,
    inputs_stride: tl.tensor, pages: tl.tensor, page_stride: tl.tensor, PAGE: tl.constexpr, SIZE: tl.constexpr,
    PAIRS: tl.constexpr, DIMENSIONS: tl.constexpr, ROTATED: tl.constexpr, HEADS: tl.constexpr,
) -> None:  # fmt: skip
    """Each program takes one token. A head is SIZE dimensions of the latent, and then those that are rotated."""
    row, heads, one = tl.program_id(0).to(tl.int64), tl.arange(0, HEADS)[:, None], tl.zeros((1, 1), tl.int32)
    dimensions, rotated = tl.arange(0, DIMENSIONS)[None, :], tl.arange(0, ROTATED)[None, :]
    tails, own = queries + row * queries_stride + heads * (SIZE + 2 * PAIRS) + SIZE, inputs + row * inputs_stride + one
    q = _norm_rope(tails, row + 0 * heads, heads < num_heads, rotation, None, epsilon, 2 * PAIRS, ROTATED, PAIRS)
    tl.debug_barrier()  # Another thread may still have to read what this one overwrites.
    tl.store(tails + rotated, q, (heads < num_heads) & (rotated < 2 * PAIRS))
    latent = _norm_rope(own, row + one, one == 0, None, weight, epsilon, SIZE, DIMENSIONS, 0)
    key = _norm_rope(own + SIZE, row + one, one == 0, rotation, None, epsilon, 2 * PAIRS, ROTATED, PAIRS)
    # As with any value, a NaN must be where the causal mask hides it: in the part that is only a key.
    is_finite = tl.abs(latent) < float("inf")
    key = tl.where(tl.min(is_finite.to(tl.int32)) == 1, key, float("nan"))
    position = tl.load(positions + row)
    page = tl.load(page_tables + tl.load(table_starts + row) + position // PAGE).to(tl.int64)
    token = pages + page * page_stride + position % PAGE * (SIZE + 2 * PAIRS)
    tl.store(token + dimensions, tl.where(is_finite, latent, 0.0), dimensions < SIZE)
    tl.store(token + SIZE + rotated, key, rotated < 2 * PAIRS)
