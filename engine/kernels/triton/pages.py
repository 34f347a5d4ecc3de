"""Reading and writing the pages of the KV cache.

A page is [KV head][keys | values][token][dimension], and one KV head takes HEAD elements of it. SIZE is the head size.
In an int8 cache each head ends with its scales, and `scales` is the same memory as `pages`, seen as fp32: see
plain/int8_cache.py. In any other, `scales` is None.

The page of a latent is [token][dimension], and HEAD is 0: the query heads are divided among KV heads that all read it.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from shardstep.engine.kernels.interface import AttentionLayer, CacheView
from shardstep.engine.kernels.plain import int8_cache
from shardstep.engine.kernels.triton.quantized import decode

_MAX_CODE = tl.constexpr(127.0)


def page_arguments(cache: CacheView, layer: AttentionLayer, cache_dtype: torch.dtype) -> dict[str, Any]:
    head_size = 0 if layer.latent else layer.head_size
    if cache_dtype == torch.int8:
        pages, scales = cache.pages, cache.pages.view(torch.float32)
        head = int8_cache.page_bytes(head_size, cache.page_size)
    else:
        pages, scales, head = cache.pages.view(cache_dtype), None, 2 * cache.page_size * head_size
    return {"pages": pages, "scales": scales, "page_stride": pages.stride(0), "HEAD": head, "PAGE": cache.page_size}


@triton.jit
def _locate_scales(heads: tl.tensor, tokens: tl.tensor, HEAD: tl.constexpr, PAGE: tl.constexpr) -> tl.tensor:
    """`heads` is the offset in `pages` of each token's KV head, and `tokens` its place in [keys | values][token]."""
    return (heads + HEAD) // 4 - 2 * PAGE + tokens


@triton.jit
def load_tokens(
    pages: tl.tensor, scales: tl.tensor, heads: tl.tensor, tokens: tl.tensor, is_token: tl.tensor,
    DTYPE: tl.constexpr, SIZE: tl.constexpr, DIMENSIONS: tl.constexpr, HEAD: tl.constexpr, PAGE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns [token, dimension] in DTYPE, with zeros for what does not exist."""
    dimensions = tl.arange(0, DIMENSIONS)[None, :]
    stored = tl.load(
        pages + (heads + tokens * SIZE)[:, None] + dimensions, is_token[:, None] & (dimensions < SIZE), 0.0
    )
    if scales is not None:
        stored = (
            decode(stored, 0.0, "int8")
            * tl.load(scales + _locate_scales(heads, tokens, HEAD, PAGE), is_token, 0.0)[:, None]
        )
    return stored.to(DTYPE)


@triton.jit
def store_tokens(
    x: tl.tensor, pages: tl.tensor, scales: tl.tensor, heads: tl.tensor, tokens: tl.tensor, is_token: tl.tensor,
    SIZE: tl.constexpr, HEAD: tl.constexpr, PAGE: tl.constexpr,
) -> None:  # fmt: skip
    """`x` is [token, dimension] in fp32, and the others are [token, 1]. What is not finite gets a NaN scale."""
    dimensions = tl.arange(0, x.shape[1])[None, :]
    if scales is not None:
        peak = tl.max(tl.where(x == x, tl.abs(x), float("inf")), 1, keep_dims=True)
        is_finite, scale = peak < float("inf"), tl.maximum(peak / _MAX_CODE, 1e-30)
        x = tl.floor(tl.where(is_finite, x / scale, 0.0) + 0.5).to(tl.int8).to(tl.uint8, bitcast=True)
        tl.store(scales + _locate_scales(heads, tokens, HEAD, PAGE), tl.where(is_finite, scale, float("nan")), is_token)
    tl.store(pages + heads + tokens * SIZE + dimensions, x, is_token & (dimensions < SIZE))


@triton.jit
def spread(x: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    """The Hadamard transform that keys and queries take for an int8 cache, in blocks of 2^LEVELS dimensions."""
    dimensions = tl.broadcast_to(tl.arange(0, x.shape[1])[None, :], x.shape)
    for level in tl.static_range(LEVELS):
        other = tl.gather(x, dimensions ^ (1 << level), 1)
        x = tl.where(dimensions & (1 << level) == 0, x + other, other - x)
    return x * 0.5 ** (LEVELS / 2)
