"""Whether a model fits in memory, and how many pages fit beside it."""

from dataclasses import dataclass

from shardstep.engine.errors import EngineError

_RANK_OVERHEAD_BYTES = 300 << 20  # The interpreter, torch and a step's buffers.
_MAX_PAGES = 2**31 - 1  # Page tables are int32.


@dataclass(frozen=True)
class CacheBudget:
    memory_fraction: float
    """The share that the cache may take of what is free once the weights are loaded."""
    cache_tokens: int | None
    """Overrides the fraction."""


def check_weights_fit(weight_bytes: int, num_ranks: int, free_bytes: int) -> None:
    """For the ranks of one host, before they load."""
    needed = weight_bytes + num_ranks * _RANK_OVERHEAD_BYTES
    if needed > free_bytes:
        raise EngineError(
            f"The model does not fit in memory: it needs {_gib(needed)} on this host ({_gib(weight_bytes)} of weights) "
            f"and {_gib(free_bytes)} is free. Use a smaller model or dtype, or more memory."
        )


def count_pages(budget: CacheBudget, page_size: int, page_bytes: int, free_bytes: int) -> int:
    """`page_bytes` is one page in every layer, summed over the ranks that draw on `free_bytes`."""
    if budget.cache_tokens is not None:
        num_pages = -(-budget.cache_tokens // page_size)
        if num_pages * page_bytes > free_bytes:
            raise EngineError(
                f"cache_tokens={budget.cache_tokens:,} needs {_gib(num_pages * page_bytes)}, and {_gib(free_bytes)} is "
                f"free beside the weights: room for {free_bytes // page_bytes * page_size:,} tokens."
            )
        return num_pages
    num_pages = int(free_bytes * budget.memory_fraction) // page_bytes
    if not num_pages:
        raise EngineError(
            f"There is no room for a cache: a page takes {page_bytes:,} bytes, and memory_fraction="
            f"{budget.memory_fraction} of the {_gib(free_bytes)} that is free beside the weights is less."
        )
    return min(num_pages, _MAX_PAGES)


def _gib(num_bytes: int) -> str:
    return f"{num_bytes / (1 << 30):,.2f} GiB"
