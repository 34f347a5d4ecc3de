"""Stand-ins for flash-attn 2 and 3, with the signatures and preconditions of version 2.8.3.post2.

They come from its source distribution: flash_attn/flash_attn_interface.py, csrc/flash_attn/flash_api.cpp and
hopper/flash_attn_interface.py. It lacks hopper/flash_api.cpp, whose checks were read in the project's repository.
"""

from types import SimpleNamespace

import torch

from support.gpu import as_one_kernel


def _varlen_2(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None, causal=False,
    window_size=(-1, -1), softcap=0.0, alibi_slopes=None, deterministic=False, return_attn_probs=False,
    block_table=None,
):  # fmt: skip
    assert (dropout_p, alibi_slopes, return_attn_probs) == (0, None, False)
    assert q.dim() == 3 and k.shape[1] % 256 == 0
    _check_counts(cu_seqlens_k, len(block_table) + 1)
    assert cu_seqlens_k[0] == 0 and cu_seqlens_k.diff().max() <= max_seqlen_k
    assert max_seqlen_q > 1 or len(q) == len(block_table)  # With one query each, it reshapes q by the batch size.
    scoring = (softmax_scale, causal, window_size, softcap)
    return _attend(q, k, v, cu_seqlens_q, max_seqlen_q, cu_seqlens_k.diff(), block_table, *scoring)


def _with_kvcache_2(
    q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None, cache_batch_idx=None,
    cache_leftpad=None, block_table=None, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
    rotary_interleaved=True, alibi_slopes=None, num_splits=0, return_softmax_lse=False,
):  # fmt: skip
    assert all(value is None for value in (k, v, rotary_cos, rotary_sin, cache_batch_idx, cache_leftpad, alibi_slopes))
    assert k_cache.shape[1] % 256 == 0 and not return_softmax_lse
    return _attend_batch(q, k_cache, v_cache, cache_seqlens, block_table, softmax_scale, causal, window_size, softcap)


def _with_kvcache_3(
    q, k_cache, v_cache, k=None, v=None, qv=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None,
    cache_batch_idx=None, cache_leftpad=None, page_table=None, cu_seqlens_q=None, cu_seqlens_k_new=None,
    max_seqlen_q=None, rotary_seqlens=None, q_descale=None, k_descale=None, v_descale=None, softmax_scale=None,
    causal=False, window_size=(-1, -1), attention_chunk=0, softcap=0.0, rotary_interleaved=True,
    scheduler_metadata=None, num_splits=0, pack_gqa=None, sm_margin=0, return_softmax_lse=False,
):  # fmt: skip
    assert all(value is None for value in (k, v, qv, rotary_cos, rotary_sin, cache_batch_idx, cache_leftpad))
    assert not attention_chunk and not return_softmax_lse
    scoring = (softmax_scale, causal, window_size, softcap)
    if cu_seqlens_q is None:
        return _attend_batch(q, k_cache, v_cache, cache_seqlens, page_table, *scoring)
    assert q.dim() == 3 and max_seqlen_q is not None
    return _attend(q, k_cache, v_cache, cu_seqlens_q, max_seqlen_q, cache_seqlens, page_table, *scoring)


def _attend_batch(q, k, v, lengths, table, *scoring):
    assert q.dim() == 4
    starts = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device) * q.shape[1]
    return _attend(q.flatten(0, 1), k, v, starts, q.shape[1], lengths, table, *scoring).view(q.shape)


def _check_counts(counts, length):
    assert counts.dtype == torch.int32 and counts.is_contiguous() and counts.shape == (length,)


def _attend(q, k, v, query_starts, max_queries, lengths, table, scale, causal, window, soft_cap):
    """The causal mask is aligned with the last key. Rows of no sequence are left as NaN."""
    (_, heads, size), (num_pages, page_size, kv_heads, _) = q.shape, k.shape
    assert q.dtype in (torch.float16, torch.bfloat16) and q.dtype == k.dtype == v.dtype
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == table.stride(-1) == 1
    assert all(stride % 8 == 0 for x in (q, k, v) for stride in x.stride()[:-1])  # It loads 16 bytes at a time.
    assert size % 8 == 0 and size <= 256 and heads % kv_heads == 0 and k.shape == v.shape and k.shape[3] == size
    assert table.dtype == torch.int32 and table.dim() == 2 and len(table) > 0
    _check_counts(query_starts, len(table) + 1)
    _check_counts(lengths, len(table))
    assert query_starts.diff().max() <= max_queries and lengths.max() <= table.shape[1] * page_size
    assert isinstance(soft_cap, float) and causal and window[1] in (-1, 0)
    out, starts = torch.full_like(q, torch.nan), query_starts.tolist()
    for index, length in enumerate(lengths.tolist()):
        own, pages = slice(*starts[index : index + 2]), table[index, : -(-length // page_size)]
        assert ((pages >= 0) & (pages < num_pages)).all()
        keys, values = (x[pages].flatten(0, 1)[:length].float().repeat_interleave(heads // kv_heads, 1) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q[own].float(), keys) * (scale or size**-0.5)
        scores = soft_cap * (scores / soft_cap).tanh() if soft_cap else scores
        positions = torch.arange(length - len(q[own]), length, device=q.device)
        distances = positions[:, None] - torch.arange(length, device=q.device)
        is_hidden = (distances < 0) | (distances > (window[0] if window[0] >= 0 else length))
        out[own] = torch.einsum("hqk,khd->qhd", scores.masked_fill(is_hidden, -torch.inf).softmax(2), values)
    return out


STAND_INS = {
    "flash_attn": SimpleNamespace(
        flash_attn_varlen_func=as_one_kernel(_varlen_2), flash_attn_with_kvcache=as_one_kernel(_with_kvcache_2)
    ),
    "flash_attn_interface": SimpleNamespace(flash_attn_with_kvcache=as_one_kernel(_with_kvcache_3)),
}
