"""The calls to flash-attn. It reads our pages through strides, and needs the page tables as [sequence][page]."""

import math
from typing import Any, NamedTuple, cast

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardstep.engine.errors import EngineError
from shardstep.engine.kernels.flash.versions import FLASH_2, AttentionNeeds, FlashVersion
from shardstep.engine.kernels.interface import AttentionLayer, CacheView, Op
from shardstep.engine.kernels.triton.cache_write import write_cache
from shardstep.engine.kernels.triton.kernels import TritonKernels
from shardstep.engine.spec.model import DType

_BLOCK = 256


class _Keys(NamedTuple):
    """Where each sequence's keys are. Sequences that only pad the step have none."""

    lengths: Tensor
    starts: Tensor
    """The running sum of the lengths, from zero."""
    tables: Tensor


class FlashKernels(TritonKernels):
    def __init__(
        self, version: FlashVersion, package: Any, dtype: DType, device: torch.device, compiles: bool = False
    ) -> None:
        super().__init__(dtype, device, compiles=compiles)
        self.page_size = math.lcm(self.page_size, version.page_multiple)
        self._version = version
        self._package = package
        self._dtype_name = dtype

    def attention(self, qkv: Tensor, layer: AttentionLayer, cache: CacheView, out: Tensor) -> Op:
        needs = AttentionNeeds(self._dtype_name, layer.head_size, layer.sinks is not None, cache.page_size)
        if obstacle := self._version.obstacle(needs):
            raise EngineError(f"{self._version.name} cannot be used: {obstacle}.")
        shape = (layer.num_kv_heads, 2, cache.page_size, layer.head_size)
        pages = cache.pages.view(self._dtype)[:, : math.prod(shape)].unflatten(1, shape)
        k, v = pages.transpose(1, 3).unbind(2)  # As [page, token, head, dimension].
        scoring = {
            "softmax_scale": layer.scale,
            "causal": True,
            "window_size": (layer.window - 1, 0) if layer.window else (-1, -1),
            "softcap": layer.soft_cap or 0.0,
        }

        def run(rows: int) -> None:
            write_cache(self.gpu, qkv[:rows], layer, cache, self._dtype)
            q = qkv[:rows].unflatten(1, (-1, layer.head_size))[:, : layer.num_heads].to(self._dtype)
            keys = _locate_keys(cache, min(rows, len(cache.sequences.starts) - 1))
            out[:rows] = self._call(q, k, v, keys, cache, scoring).reshape(rows, -1)

        return run

    def _call(self, q: Tensor, k: Tensor, v: Tensor, keys: _Keys, cache: CacheView, scoring: dict[str, Any]) -> Tensor:
        """The longest query and key are given as upper bounds, because a CUDA graph cannot change them."""
        package, query_starts = self._package, cache.sequences.starts[: len(keys.starts)]
        table = {"block_table" if self._version is FLASH_2 else "page_table": keys.tables}
        if cache.sequences.is_decode:
            attended = package.flash_attn_with_kvcache(q[:, None], k, v, cache_seqlens=keys.lengths, **table, **scoring)
        elif self._version is FLASH_2:
            attended = package.flash_attn_varlen_func(
                q, k, v, query_starts, keys.starts, len(q), cache.sequences.max_length, **table, **scoring
            )
        else:
            attended = package.flash_attn_with_kvcache(
                q, k, v, cache_seqlens=keys.lengths, cu_seqlens_q=query_starts, max_seqlen_q=len(q), **table, **scoring
            )
        return cast(Tensor, attended)


def _locate_keys(cache: CacheView, count: int) -> _Keys:
    new, width = cache.positions.new_empty, triton.cdiv(cache.sequences.max_length, cache.page_size)
    keys = _Keys(new(count), new(count + 1), new(count, width))
    _list_keys[(count,)](
        cache.sequences.starts, cache.positions, cache.table_starts, cache.page_tables, *keys, width,
        PAGE=cache.page_size, BLOCK=_BLOCK,
    )  # fmt: skip
    return keys


@triton.jit
def _list_keys(
    query_starts: tl.tensor, positions: tl.tensor, table_starts: tl.tensor, page_tables: tl.tensor,
    lengths: tl.tensor, key_starts: tl.tensor, tables: tl.tensor, width: tl.tensor,
    PAGE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    sequence, key_start = tl.program_id(0), 0
    for start in range(0, sequence, BLOCK):
        earlier = start + tl.arange(0, BLOCK)
        ends = tl.load(query_starts + earlier + 1, earlier < sequence, 0)
        has_rows = ends > tl.load(query_starts + earlier, earlier < sequence, 0)
        key_start += tl.sum(tl.load(positions + ends - 1, has_rows, -1) + 1)
    end = tl.load(query_starts + sequence + 1)
    is_real = end > tl.load(query_starts + sequence)
    length = tl.load(positions + end - 1, is_real, -1) + 1
    tl.store(lengths + sequence, length)
    tl.store(key_starts + sequence, key_start)
    tl.store(key_starts + sequence + 1, key_start + length)
    table = page_tables + tl.load(table_starts + end - 1, is_real, 0)
    # flash-attn reads whole tiles, which may reach past the last page, or back to one that has left the window.
    for start in range(0, tl.minimum(tl.cdiv(length, PAGE) + BLOCK, width), BLOCK):
        entries = start + tl.arange(0, BLOCK)
        pages = tl.load(table + entries, entries < tl.cdiv(length, PAGE), 0)
        tl.store(tables + sequence * width + entries, tl.maximum(pages, 0), entries < width)
