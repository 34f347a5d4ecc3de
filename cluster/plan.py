"""What each rank would hold, worked out without fetching or loading a model's weights."""

import os
from dataclasses import dataclass, replace
from operator import add

import torch

from shardstep.cluster.api.errors import InvalidOption, ShardstepError, engine_errors_as
from shardstep.cluster.api.options import Options
from shardstep.cluster.models.describe import describe_model
from shardstep.cluster.models.resolve import ResolvedModel, resolve_model
from shardstep.cluster.startup import cache_budget, check_options, group_config
from shardstep.engine.core.limits import CacheShape, Limits
from shardstep.engine.errors import EngineError
from shardstep.engine.model.rehearsal import rehearse_load
from shardstep.engine.spec.footprint import Footprint
from shardstep.engine.spec.memory import check_weights_fit
from shardstep.engine.spec.model import DType, ModelSpec, name_quantization
from shardstep.engine.spec.sharding import Sharding
from shardstep.engine.spec.step_size import CPU_STEP_TOKENS, MIN_GPU_STEP_TOKENS, choose_gpu_step_tokens
from shardstep.engine.system.host import free_memory
from shardstep.worker.drafting_memory import count_drafting_bytes

_PAGE_SIZE = 16


@dataclass(frozen=True)
class RankPlan:
    rank: int
    query_heads: tuple[int, int]
    """The fewest and the most that the rank has in one layer."""
    kv_heads: tuple[int, int]
    weight_bytes: int
    """The matrices only, with those of a draft model or an MTP layer. Norms and padding add a little."""
    cache_bytes: int


@dataclass(frozen=True)
class PoolPlan:
    model: str
    dtype: DType
    quantization: str
    cache_dtype: str
    device: str
    replicas: int
    memory_bytes: int
    """The memory of one GPU, or of the host that has all the ranks."""
    ranks: list[RankPlan]
    cache_tokens: int
    """The tokens in one replica's cache. Each rank holds its own heads of all of them."""
    max_batch_tokens: int
    max_context: int
    longest_request: int
    fits: bool
    obstacle: str | None


def make_plan(options: Options, memory_bytes: int | None) -> PoolPlan:
    assert options.model
    model = resolve_model(options.model, options)
    _refuse_as_a_start_would(model, options)
    spec, max_context = model.spec, model.max_context
    on_gpus = options.device == "cuda" or (options.device == "auto" and torch.cuda.is_available())
    dtype, memory = model.choose_dtype(options.dtype, on_gpus), memory_bytes or _find_memory(on_gpus)
    if isinstance(spec, ModelSpec):
        splits_rows = on_gpus and not options.exact and not spec.reorders_inputs
        footprint = Footprint.of(Sharding(spec, options.tp, splits_rows), dtype, options.cache_dtype)
    else:
        _, config = describe_model(model.files, options.trust_remote_code)
        footprint = Footprint.of_fallback(spec, config.get_text_config(), dtype, options.cache_dtype)
    ranks, page_size, windows = range(options.tp), options.page_size or _PAGE_SIZE, footprint.layer_groups.windows
    step_tokens = MIN_GPU_STEP_TOKENS if on_gpus else CPU_STEP_TOKENS
    if on_gpus and isinstance(spec, ModelSpec) and options.attention not in ("sdpa", "eager"):
        step_tokens = choose_gpu_step_tokens(memory - max(footprint.weight_bytes))
    step_tokens, budget = options.max_batch_tokens or step_tokens, cache_budget(options, on_gpus)
    drafting_bytes = count_drafting_bytes(group_config(model, options, on_gpus))
    footprint = replace(footprint, weight_bytes=list(map(add, footprint.weight_bytes, drafting_bytes)))
    limits, obstacle, shapes = Limits(step_tokens, options.max_batch_requests), None, []
    try:
        for sharers in [[rank] for rank in ranks] if on_gpus else [[*ranks] * options.replicas]:
            check_weights_fit(spec, dtype, options.tp, sharers, memory, on_gpus, drafting_bytes)
            shapes.append(footprint.shape_cache(sharers, memory, budget, page_size, limits, on_gpus))
    except EngineError as error:
        obstacle, shapes = str(error), [CacheShape(page_size, windows, 0)]
    num_pages, num_states = min(shape.num_pages for shape in shapes), min(shape.num_states for shape in shapes)

    def plan_rank(rank: int) -> RankPlan:
        queries, kv = ((min(counts), max(counts)) for counts in zip(*footprint.heads[rank] or [(0, 0)], strict=True))
        cache_bytes = num_pages * footprint.page_bytes(rank, page_size) + num_states * footprint.state_bytes[rank]
        return RankPlan(rank, queries, kv, footprint.weight_bytes[rank], cache_bytes)

    return PoolPlan(
        model=options.model,
        dtype=dtype,
        quantization=name_quantization(spec),
        cache_dtype=dtype if options.cache_dtype == "auto" else options.cache_dtype,
        device="cuda" if on_gpus else "cpu",
        replicas=options.replicas,
        memory_bytes=memory,
        ranks=list(map(plan_rank, ranks)),
        cache_tokens=num_pages // len(windows) * page_size,
        max_batch_tokens=step_tokens,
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
    for each in (model, model.draft) if model.draft else (model,):
        if all(map(os.path.exists, each.files.weight_paths)):
            with engine_errors_as(ShardstepError):
                rehearse_load(each.spec, each.files.weight_paths, each.files.layout.index)


def _find_memory(on_gpus: bool) -> int:
    if on_gpus and not torch.cuda.is_available():
        raise InvalidOption("This machine has no GPU to go by. Give the memory of one with --memory-gib.")
    return int(torch.cuda.get_device_properties(0).total_memory) if on_gpus else free_memory()
