"""Whether a model fits in memory, and how many pages fit beside it."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardstep.engine.errors import EngineError
from shardstep.engine.spec.model import DType, FallbackSpec, ModelSpec, dtype_bytes
from shardstep.engine.spec.sharding import Sharding
from shardstep.engine.spec.weight_bytes import count_weight_bytes

RANK_OVERHEAD_BYTES = 300 << 20  # The interpreter, torch and a step's buffers.
_MAX_PAGES = 2**31 - 2  # Page tables are int32, and there is a spare page.


@dataclass(frozen=True)
class CacheBudget:
    memory_fraction: float
    """The cache's share of the memory that is free after the weights and, on a GPU, the largest step."""
    cache_tokens: int | None
    """If set, the size of the cache, in place of `memory_fraction`."""
    swap_gib: float = 0.0
    """The size of the swap space, summed over the ranks of a host."""


def check_weights_fit(
    spec: ModelSpec | FallbackSpec, dtype: DType, tp: int, ranks: Sequence[int], free_bytes: int, is_gpu: bool = False
) -> None:
    """Raise unless the weights of `ranks`, which share one host or one GPU, fit in `free_bytes`."""
    if isinstance(spec, FallbackSpec):
        weight_bytes = spec.num_parameters * dtype_bytes(dtype)
    else:
        weight_bytes = sum(count_weight_bytes(Sharding(spec, tp), rank, dtype) for rank in ranks)
    needed = weight_bytes + len(ranks) * RANK_OVERHEAD_BYTES
    if needed > free_bytes:
        raise EngineError(
            f"The model does not fit in memory: it needs {_gib(needed)} on this {'GPU' if is_gpu else 'host'} "
            f"({_gib(weight_bytes)} of weights) and {_gib(free_bytes)} is free. Use a smaller model or dtype, or "
            f"{'a larger tp' if is_gpu else 'more memory'}."
        )


def count_swap_pages(budget: CacheBudget, page_bytes: int, free: int) -> int:
    """`page_bytes` is summed over the ranks of a host, and `free` is the host's."""
    swap_bytes = int(budget.swap_gib * (1 << 30))
    if swap_bytes > free:
        raise EngineError(
            f"swap_gib={budget.swap_gib:g} is more than the {_gib(free)} that is free beside the weights."
        )
    return min(swap_bytes // page_bytes, _MAX_PAGES)


def count_pages(budget: CacheBudget, page_size: int, num_layer_groups: int, page_bytes: int, free: int) -> int:
    """`page_bytes` is summed over the ranks that draw on `free`."""
    row_bytes = num_layer_groups * page_bytes
    if budget.cache_tokens is None:
        num_rows = int(free * budget.memory_fraction) // row_bytes
        if not num_rows:
            raise EngineError(
                f"There is no room for a cache: {page_size} tokens take {row_bytes:,} bytes, and memory_fraction="
                f"{budget.memory_fraction:.3g} of the {_gib(free)} that is free beside the weights is less."
            )
    else:
        num_rows = -(-budget.cache_tokens // page_size)
        if num_rows * row_bytes > free:
            raise EngineError(
                f"cache_tokens={budget.cache_tokens:,} needs {_gib(num_rows * row_bytes)}, and {_gib(free)} is free "
                f"beside the weights: room for {free // row_bytes * page_size:,} tokens."
            )
    return min(num_rows * num_layer_groups, _MAX_PAGES)


def _gib(num_bytes: int) -> str:
    return f"{num_bytes / (1 << 30):,.2f} GiB"
