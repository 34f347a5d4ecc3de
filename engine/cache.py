"""The memory of one rank's shard of the paged cache."""

from itertools import accumulate

import torch
from torch import Tensor

from shardstep.engine.host import reserve

_CACHE_LINE = 64


def allocate_cache(num_pages: int, kv_heads: list[int], head_page_bytes: int) -> list[Tensor]:
    """Each layer's bytes as [page, KV head, bytes]. Memory is taken from the host only as pages are first written."""
    sizes = [num_pages * count * head_page_bytes for count in kv_heads]
    memory = torch.frombuffer(reserve(sum(sizes) + _CACHE_LINE), dtype=torch.uint8)
    ends = accumulate(sizes)
    return [memory[end - size : end].view(num_pages, -1, head_page_bytes) for size, end in zip(sizes, ends, strict=True)]
