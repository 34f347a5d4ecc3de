"""The pages of `cache_dtype=int8`.

One KV head's page is its codes, as [keys | values][token][dimension] in int8, and then their scales, as
[keys | values][token] in float32. Each token has its own scales, so its bits do not depend on any later token.

A few dimensions of a key are often far larger than the rest, and would take up the whole range of the codes. So keys
are stored after a Hadamard transform, which spreads each dimension over many. Queries take the same transform, and the
dot products stay as they were.
"""

import torch
from torch import Tensor

from shardstep.engine.kernels.interface import AttentionLayer, CacheView
from shardstep.engine.spec.pages import int8_head_bytes

_MAX_CODE = 127


def page_bytes(head_size: int, page_size: int) -> int:
    return page_size * int8_head_bytes(head_size)


def view_pages(layer: AttentionLayer, cache: CacheView) -> tuple[Tensor, Tensor]:
    """Returns the codes as [page, KV head, keys | values, token, dimension], and the scales without the last axis."""
    size, page_size = layer.head_size, cache.page_size
    heads = cache.pages[:, : layer.num_kv_heads * page_bytes(size, page_size)].unflatten(1, (layer.num_kv_heads, -1))
    codes = heads[..., : 2 * page_size * size].view(torch.int8).unflatten(2, (2, page_size, size))
    return codes, heads[..., -8 * page_size :].view(torch.float32).unflatten(2, (2, page_size))


def spread(heads: Tensor) -> Tensor:
    """The orthonormal Hadamard transform, in blocks of the largest power of two that divides the head's size."""
    size = heads.shape[-1]
    block = size & -size
    for level in range(block.bit_length() - 1):
        low, high = heads.unflatten(-1, (-1, 2, 1 << level)).unbind(-2)
        heads = torch.stack([low + high, low - high], dim=-2).flatten(-3)
    return heads * float(block**-0.5)


def encode(heads: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the codes and the scale of each head. A head that is not finite gets a scale that is not."""
    scales = heads.abs().amax(-1) / _MAX_CODE
    codes = (heads / scales[..., None]).nan_to_num(0, 0, 0).round().clamp(-_MAX_CODE, _MAX_CODE)
    return codes.to(torch.int8), scales
