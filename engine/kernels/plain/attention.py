"""Paged attention, one sequence at a time. A page is [KV head][keys | values][token][dimension], unless in int8.

The page of a latent has only keys.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from shardstep.engine.kernels.interface import AttentionLayer, CacheView
from shardstep.engine.kernels.plain import int8_cache
from shardstep.engine.kernels.plain.layers import normalise
from shardstep.engine.system import progress

Attend = Callable[[Tensor, Tensor, Tensor, Tensor, AttentionLayer], Tensor]
"""Takes queries, keys and values as [head, token, dimension], and a mask of the keys that each query sees."""


def attend(qkv: Tensor, layer: AttentionLayer, cache: CacheView, dtype: torch.dtype, method: Attend) -> Tensor:
    rows, page_size = len(qkv), cache.page_size
    positions, table_starts = cache.positions[:rows], cache.table_starts[:rows]
    q, written = _prepare(qkv, layer, is_int8=dtype == torch.int8)
    if dtype == torch.int8:
        stored, scales = int8_cache.view_pages(layer, cache)
    else:
        shape = (layer.num_kv_heads, 1 if layer.latent else 2, page_size, layer.head_size)
        stored, scales = cache.pages.view(dtype)[:, : math.prod(shape)].unflatten(1, shape), None
    pages, slots = cache.page_tables[table_starts + positions // page_size], positions % page_size
    if layer.writes_cache and scales is not None:
        stored[pages, :, :, slots], scales[pages, :, :, slots] = int8_cache.encode(written)
    elif layer.writes_cache:
        stored[pages, :, :, slots] = written.to(dtype)
    out = torch.empty_like(q)
    for table_start in table_starts.unique().tolist():
        (own,) = torch.where(table_starts == table_start)
        end = int(positions[own[-1]]) + 1
        window = layer.window or end
        seen = torch.arange(max(int(positions[own[0]]) - window + 1, 0), end, device=qkv.device)
        pages, slots = cache.page_tables[table_start + seen // page_size], seen % page_size
        both = stored[pages, :, :, slots].float()
        both = (both if scales is None else both * scales[pages, :, :, slots, None]).transpose(0, 1)
        k, v = both[:, :, 0], both[:, :, -1]
        distances = positions[own, None] - seen
        visible = (distances >= 0) & (distances < window)
        # A masked NaN would still spread to earlier tokens, whose pages other requests may share.
        is_poisoned = (visible & ~(k + v).isfinite().all(2).all(0)).any(1)
        attended = method(q[own].transpose(0, 1), k.nan_to_num(0, 0, 0), v.nan_to_num(0, 0, 0), visible, layer)
        out[own] = attended.masked_fill(is_poisoned[:, None], torch.nan).transpose(0, 1)
        progress.tick()
    return out[:, :, : layer.value_size].flatten(1)


def _prepare(qkv: Tensor, layer: AttentionLayer, is_int8: bool) -> tuple[Tensor, Tensor]:
    """Returns the queries as [token, head, dimension], and for the cache [token, KV head, keys | values, dimension]."""
    rows, heads = len(qkv), qkv.unflatten(1, (-1, layer.head_size))
    q, k, v = heads.tensor_split([layer.num_heads, layer.num_heads + layer.num_kv_heads], dim=1)
    if latent := layer.latent:
        k = latent.inputs[:rows, None]
        k = torch.cat([normalise(k[:, :, : latent.size], latent.norm), k[:, :, latent.size :]], dim=2)
    if layer.query_key_norms:
        q, k = normalise(q, layer.query_key_norms[0]), normalise(k, layer.query_key_norms[1])
    if layer.rotation is not None:
        q, k = (_rotate(part, layer.rotation[:rows], latent.size if latent else 0) for part in (q, k))
    if is_int8:
        q, k = int8_cache.spread(q), int8_cache.spread(k) if layer.writes_cache else k
    v = normalise(v, layer.value_norm) if layer.value_norm else v
    return q, torch.stack([k] if latent else [k, v], dim=2)


def attend_eager(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, layer: AttentionLayer) -> Tensor:
    scores = (q.unflatten(0, (len(k), -1)) @ k[:, None].mT).flatten(0, 1) * layer.scale
    if layer.soft_cap:
        scores = (scores / layer.soft_cap).tanh() * layer.soft_cap
    weights = _with_sinks(scores.masked_fill(~visible, -torch.inf), layer).softmax(2)[..., : k.shape[1]]
    return torch.flatten(weights.unflatten(0, (len(k), -1)) @ v[:, None], 0, 1)


def attend_sdpa(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, layer: AttentionLayer) -> Tensor:
    if layer.soft_cap:
        return attend_eager(q, k, v, visible, layer)  # sdpa has no way to change the scores.
    mask = _with_sinks(torch.where(visible, 0.0, -torch.inf).expand(len(q), -1, -1), layer)
    # A sink is one more key and value, both zero, whose score comes from the mask.
    k, v = (functional.pad(part, (0, 0, 0, mask.shape[2] - part.shape[1]))[None] for part in (k, v))
    return functional.scaled_dot_product_attention(q[None], k, v, mask[None], scale=layer.scale, enable_gqa=True)[0]


def _with_sinks(scores: Tensor, layer: AttentionLayer) -> Tensor:
    if layer.sinks is None:
        return scores
    return torch.cat([scores, layer.sinks[:, None, None].expand(-1, scores.shape[1], 1)], dim=2)


def _rotate(heads: Tensor, rotation: Tensor, first: int) -> Tensor:
    cos, sin = rotation[:, None].chunk(2, dim=2)
    before, a, b, rest = heads.tensor_split([first, first + cos.shape[2], first + 2 * cos.shape[2]], dim=2)
    return torch.cat([before, a * cos - b * sin, b * cos + a * sin, rest], dim=2)
