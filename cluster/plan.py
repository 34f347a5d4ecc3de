"""What each rank would hold, worked out without fetching or loading a model's weights."""

import os
from dataclasses import dataclass
from typing import Any

import torch

from shardstep.cluster.api.errors import InvalidOption, ShardstepError
from shardstep.cluster.api.options import Options
from shardstep.cluster.models.resolve import ResolvedModel, resolve_model
from shardstep.cluster.startup import cache_budget, check_options
from shardstep.engine.core.limits import CacheShape
from shardstep.engine.errors import EngineError
from shardstep.engine.model.rehearsal import rehearse_load
from shardstep.engine.spec.layer_groups import LayerGroups, group_layers
from shardstep.engine.spec.memory import RANK_OVERHEAD_BYTES, check_weights_fit, count_pages, count_swap_pages
from shardstep.engine.spec.model import DType, ModelSpec, dtype_bytes
from shardstep.engine.spec.sharding import Sharding
from shardstep.engine.system.host import free_memory

_PAGE_SIZE = 16
_GPU_STEP_BYTES = 2 << 30  # A pool measures this: CUDA's context, a step's buffers, the graphs and a reserve.


@dataclass(frozen=True)
class RankPlan:
    rank: int
    query_heads: tuple[int, int]
    """The fewest and the most that the rank has in one layer."""
    kv_heads: tuple[int, int]
    weight_bytes: int
    """This counts the matrices only. Norms and the kernels' padding add a little."""
    cache_bytes: int


@dataclass(frozen=True)
class Plan:
    model: str
    dtype: DType
    device: str
    replicas: int
    memory_bytes: int
    """The memory of one GPU, or of the host that has all the ranks."""
    ranks: list[RankPlan]
    cache_tokens: int
    """The tokens in one replica's cache. Each rank holds its own heads of all of them."""
    max_context: int
    longest_request: int
    fits: bool
    obstacle: str | None


@dataclass(frozen=True)
class _Shares:
    groups: LayerGroups
    head_size: int
    heads: list[list[tuple[int, int]]]
    """For each rank and layer, the query heads and the KV heads."""
    weight_bytes: list[int]

    def page_bytes(self, rank: int, page_size: int, dtype: DType) -> int:
        slots = [0] * self.groups.size
        for (_, slot), (_, num_kv_heads) in zip(self.groups.layer_slots, self.heads[rank], strict=True):
            slots[slot] = max(slots[slot], num_kv_heads)
        return sum(slots) * 2 * self.head_size * page_size * dtype_bytes(dtype)


def make_plan(options: Options, memory_bytes: int | None) -> Plan:
    assert options.model
    model = resolve_model(options.model, options)
    _refuse_as_a_start_would(model, options)
    spec, config, max_context = model.spec, model.config, model.max_context
    on_gpus = options.device == "cuda" or (options.device == "auto" and torch.cuda.is_available())
    dtype, memory = model.choose_dtype(options.dtype, on_gpus), memory_bytes or _find_memory(on_gpus)
    shares = (
        _own_shares(spec, options.tp, dtype)
        if isinstance(spec, ModelSpec)
        else _fallback_shares(config.get_text_config(), spec.num_parameters * dtype_bytes(dtype))
    )
    ranks, page_size, windows = range(options.tp), options.page_size or _PAGE_SIZE, shares.groups.windows
    page_bytes = [shares.page_bytes(rank, page_size, dtype) for rank in ranks]
    obstacle, counts, budget = None, [], cache_budget(options, on_gpus)
    try:
        for sharers in [[rank] for rank in ranks] if on_gpus else [[*ranks] * options.replicas]:
            check_weights_fit(spec, dtype, options.tp, sharers, memory, on_gpus)
            overhead = _GPU_STEP_BYTES if on_gpus else RANK_OVERHEAD_BYTES
            free = max(memory - sum(shares.weight_bytes[rank] + overhead for rank in sharers), 0)
            together = sum(page_bytes[rank] for rank in sharers)
            if not on_gpus:  # The swap space then comes out of the same memory.
                free -= count_swap_pages(budget, together // options.replicas, free) * together
            counts.append(count_pages(budget, page_size, len(windows), together, max(free, 0)))
    except EngineError as error:
        obstacle, counts = str(error), [0]
    num_pages = min(counts)

    def plan_rank(rank: int) -> RankPlan:
        queries, kv = ((min(counts), max(counts)) for counts in zip(*shares.heads[rank], strict=True))
        return RankPlan(rank, queries, kv, shares.weight_bytes[rank], num_pages * page_bytes[rank])

    return Plan(
        model=options.model,
        dtype=dtype,
        device="cuda" if on_gpus else "cpu",
        replicas=options.replicas,
        memory_bytes=memory,
        ranks=list(map(plan_rank, ranks)),
        cache_tokens=num_pages // len(windows) * page_size,
        max_context=max_context,
        longest_request=CacheShape(page_size, windows, num_pages).max_length(max_context),
        fits=obstacle is None,
        obstacle=obstacle,
    )


def _refuse_as_a_start_would(model: ResolvedModel, options: Options) -> None:
    """A folder with a config and no weights can be planned. Weights that are at hand have their headers checked."""
    files = model.files
    if not files.has_no_weights:
        files.check_weights()
    check_options(model, options)
    if all(map(os.path.exists, files.weight_paths)):
        try:
            rehearse_load(model.spec, files.weight_paths, files.layout.index)
        except EngineError as error:
            raise ShardstepError(str(error)) from None


def _find_memory(on_gpus: bool) -> int:
    if on_gpus and not torch.cuda.is_available():
        raise InvalidOption("This machine has no GPU to go by. Give the memory of one with --memory-gib.")
    return int(torch.cuda.get_device_properties(0).total_memory) if on_gpus else free_memory()


def _own_shares(spec: ModelSpec, tp: int, dtype: DType) -> _Shares:
    sharding = Sharding(spec, tp)
    layers = [sharding.heads(layer) for layer in range(len(spec.layers))]
    heads = [[(len(layer[rank].queries), len(layer[rank].kv)) for layer in layers] for rank in range(tp)]
    return _Shares(
        sharding.layer_groups, spec.head_size, heads, [sharding.weight_bytes(rank, dtype) for rank in range(tp)]
    )


def _fallback_shares(config: Any, weight_bytes: int) -> _Shares:
    """Estimates from the usual names in a config, as if no layer had a window."""
    queries, num_layers = config.num_attention_heads, config.num_hidden_layers
    kv = 1 if getattr(config, "multi_query", False) else getattr(config, "num_key_value_heads", None) or queries
    head_size = getattr(config, "head_dim", None) or config.hidden_size // queries
    return _Shares(group_layers((None,) * num_layers), head_size, [[(queries, kv)] * num_layers], [weight_bytes])
