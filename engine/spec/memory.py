"""Whether a model fits in memory, and how many pages and recurrent states fit beside it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardstep.engine.core.limits import MIN_STATES
from shardstep.engine.errors import EngineError
from shardstep.engine.spec.model import DType, FallbackSpec, ModelSpec, dtype_bytes
from shardstep.engine.spec.sharding import Sharding
from shardstep.engine.spec.weight_bytes import count_weight_bytes

RANK_OVERHEAD_BYTES = 300 << 20  # The interpreter, torch and a step's buffers.
_MAX_PAGES = 2**31 - 2  # Page tables are int32, and there is a spare page.
_STATES_PER_REQUEST, _FEW_STATES = 4, 16
_TOKENS_PER_STATE = 32  # So that `cache_tokens` bounds the states' memory too.


class UnitBytes(NamedTuple):
    page: int
    state: int
    """One sequence's recurrent state, in all layers. Most models have none."""


@dataclass(frozen=True)
class CacheBudget:
    memory_fraction: float
    """The cache's share of the memory that is free after the weights and, on a GPU, the largest step."""
    cache_tokens: int | None
    """If set, the size of the cache, in place of `memory_fraction`."""
    swap_gib: float = 0.0
    """The size of the swap space, summed over the ranks of a host."""


def check_weights_fit(
    spec: ModelSpec | FallbackSpec,
    dtype: DType,
    tp: int,
    ranks: Sequence[int],
    free_bytes: int,
    is_gpu: bool = False,
    drafting_bytes: Sequence[int] = (),
) -> None:
    """Raise unless the weights of `ranks`, which share one host or one GPU, fit in `free_bytes`.

    `drafting_bytes` has each rank's share of a draft model or an MTP layer.
    """
    if isinstance(spec, FallbackSpec):
        weight_bytes = spec.num_parameters * dtype_bytes(dtype)
    else:
        weight_bytes = sum(count_weight_bytes(Sharding(spec, tp), rank, dtype) for rank in ranks)
    drafting = sum(drafting_bytes[rank] for rank in ranks) if drafting_bytes else 0
    needed = weight_bytes + drafting + len(ranks) * RANK_OVERHEAD_BYTES
    if needed > free_bytes:
        hint = f" Drafting takes {_gib(drafting)} of that: speculate=lookup, with no draft_model, takes none."
        raise EngineError(
            f"The model does not fit in memory: it needs {_gib(needed)} on this {'GPU' if is_gpu else 'host'} "
            f"({_gib(weight_bytes + drafting)} of weights) and {_gib(free_bytes)} is free. Use a smaller model or "
            f"dtype, or {'a larger tp' if is_gpu else 'more memory'}.{hint if drafting else ''}"
        )


def count_swap(budget: CacheBudget, sizes: UnitBytes, free: int) -> tuple[int, int]:
    """The pages and the states of the swap space. `sizes` and `free` are those of a whole host."""
    swap_bytes = int(budget.swap_gib * (1 << 30))
    if swap_bytes > free:
        raise EngineError(
            f"swap_gib={budget.swap_gib:g} is more than the {_gib(free)} that is free beside the weights."
        )
    num_states = swap_bytes // 2 // sizes.state if sizes.state else 0
    return min((swap_bytes - num_states * sizes.state) // sizes.page, _MAX_PAGES), num_states


def count_cache(
    budget: CacheBudget, page_size: int, num_layer_groups: int, max_requests: int, sizes: UnitBytes, free: int
) -> tuple[int, int]:
    """The pages and the states of the cache. `sizes` are summed over the ranks that draw on `free`."""
    free = max(free, 0)
    row_bytes, num_states = num_layer_groups * sizes.page, _count_states(budget, max_requests, sizes.state, free)
    state_bytes = num_states * sizes.state
    if budget.cache_tokens is None:
        num_rows = (int(free * budget.memory_fraction) - state_bytes) // row_bytes
        if num_rows <= 0:
            raise EngineError(
                f"There is no room for a cache: {page_size} tokens take {row_bytes:,} bytes, and memory_fraction="
                f"{budget.memory_fraction:.3g} of the {_gib(free)} that is free beside the weights is less."
            )
    else:
        num_rows, free = -(-budget.cache_tokens // page_size), free - state_bytes
        if num_rows * row_bytes > free:
            raise EngineError(
                f"cache_tokens={budget.cache_tokens:,} needs {_gib(num_rows * row_bytes)}, and {_gib(free)} is free "
                f"beside the weights: room for {free // row_bytes * page_size:,} tokens."
            )
    return min(num_rows * num_layer_groups, _MAX_PAGES), num_states


def _count_states(budget: CacheBudget, max_requests: int, state_bytes: int, free: int) -> int:
    """States take up to half of the cache's memory. Those that no running request needs keep prefixes."""
    if not state_bytes:
        return 0
    wanted = _STATES_PER_REQUEST * max_requests
    if budget.cache_tokens is not None:
        wanted = min(wanted, budget.cache_tokens // _TOKENS_PER_STATE)
    count = min(max(wanted, _FEW_STATES), int(free * budget.memory_fraction) // 2 // state_bytes)
    if count < MIN_STATES:
        raise EngineError(
            f"There is no room for a cache: {MIN_STATES} recurrent states take {_gib(MIN_STATES * state_bytes)}, which "
            f"is over half of memory_fraction={budget.memory_fraction:.3g} of the {_gib(free)} that is free beside the "
            "weights."
        )
    return count


def _gib(num_bytes: int) -> str:
    return f"{num_bytes / (1 << 30):,.2f} GiB"
