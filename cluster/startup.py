"""Starting a pool: from its options to the layout of its groups."""

import logging
import os
from contextlib import ExitStack, closing
from functools import partial
from typing import TYPE_CHECKING

from shardstep.cluster.admission.admitter import Admitter
from shardstep.cluster.admission.grammar_compiler import GrammarCompiler
from shardstep.cluster.admission.reply_planner import ReplyPlanner
from shardstep.cluster.api.errors import InvalidOption, ShardstepError, engine_errors_as
from shardstep.cluster.api.options import Options
from shardstep.cluster.launch.ray.runtime import Runtime
from shardstep.cluster.replicas.layout import PoolLayout
from shardstep.cluster.replicas.phases import Phases
from shardstep.cluster.replicas.replica import Replica
from shardstep.engine.core.limits import Limits
from shardstep.engine.sampling.processors import import_processor
from shardstep.engine.spec.layers import LatentAttention
from shardstep.engine.spec.memory import CacheBudget, check_weights_fit
from shardstep.engine.spec.model import ModelSpec
from shardstep.engine.spec.sharding import Sharding
from shardstep.engine.spec.step_size import CPU_STEP_TOKENS, MIN_GPU_STEP_TOKENS
from shardstep.engine.system.host import free_memory
from shardstep.worker.config import GroupConfig
from shardstep.worker.drafting_memory import count_drafting_bytes

if TYPE_CHECKING:
    from shardstep.cluster.models.resolve import ResolvedModel

logger = logging.getLogger(__name__)


def prepare(options: Options, cleanup: ExitStack, phases: Phases) -> "tuple[ResolvedModel, PoolLayout]":
    """Whatever this starts is put on `cleanup` at once, so that it is also ended if a later part fails."""
    if options.model is None:
        raise InvalidOption("No model is given. Name one on the Hugging Face hub, or a folder.")
    runtime = Runtime.acquire(options.ray_address)
    cleanup.callback(runtime.release)
    # An embedded Ray starts while these are imported and the model is read.
    from shardstep.cluster.launch.ray.demand import choose_demand
    from shardstep.cluster.launch.ray.launcher import RayLauncher
    from shardstep.cluster.models.pinned import PinnedModel
    from shardstep.cluster.models.resolve import resolve_model

    model = resolve_model(options.model, options)
    model.files.check_weights()
    check_options(model, options)
    phases.end("config")
    runtime.connect()
    phases.end("ray")
    demand = choose_demand(options, runtime.is_embedded)
    config = group_config(model, options, demand.on_gpus)
    if runtime.is_embedded and not demand.on_gpus:
        with engine_errors_as(ShardstepError):  # Before the weights are fetched in vain.
            ranks, drafting = [*range(options.tp)] * options.replicas, count_drafting_bytes(config)
            check_weights_fit(config.spec, config.dtype, options.tp, ranks, free_memory(), drafting_bytes=drafting)
    pinned = PinnedModel(model.files, ranks_read_config=not isinstance(model.spec, ModelSpec))
    make_launcher = partial(RayLauncher, runtime, demand, options.placement_timeout)
    chooses_step_size = options.max_batch_tokens is None
    draft = model.draft.wanted if model.draft else None
    layout = PoolLayout(make_launcher, config, pinned, options.replicas, model.max_context, chooses_step_size, draft)
    if runtime.is_embedded:  # On a cluster the ranks' nodes fetch the weights, and the driver needs none.
        if demand.on_gpus and not all(map(os.path.exists, config.weight_paths)):
            with closing(Replica(0, layout)) as trial:  # Seconds here can spare the user a download in vain.
                trial.inspect_only()
            phases.end("kernels")
        model.files.fetch_weights()
        if model.draft:
            model.draft.files.fetch_weights()
    phases.end("fetch")
    return model, layout


def make_admitter(model: "ResolvedModel", layout: PoolLayout, options: Options) -> Admitter:
    """Call it once the first group has loaded, since that decides the size of the cache."""
    _log_backends(layout, options)
    max_cached = layout.max_cached
    if max_cached < model.max_context and options.cache_tokens is None:
        logger.warning("The cache holds %d tokens, less than the context of %d.", max_cached, model.max_context)
    compiler = GrammarCompiler(model.vocabulary)
    return Admitter(
        model.tokenizer,
        model.defaults,
        model.spec.vocab_size,
        model.max_context,
        max_cached,
        options.logits_processors,
        compiler,
        ReplyPlanner(model.syntax, model.tokenizer, compiler),
    )


def group_config(model: "ResolvedModel", options: Options, on_gpus: bool) -> GroupConfig:
    dtype = model.choose_dtype(options.dtype, on_gpus)
    return GroupConfig(
        spec=model.spec,
        weight_paths=model.files.weight_paths,
        dtype=dtype,
        tp=options.tp,
        attention=options.attention,
        limits=Limits(
            max_batch_tokens=options.max_batch_tokens or (MIN_GPU_STEP_TOKENS if on_gpus else CPU_STEP_TOKENS),
            max_batch_requests=options.max_batch_requests,
            prefix_cache=options.prefix_cache,
            policy=options.scheduler,
            admission_margin=options.admission_margin,
            max_adapters=options.max_adapters,
            short_context=model.spec.short_context if isinstance(model.spec, ModelSpec) else None,
        ),
        cache=cache_budget(options, on_gpus),
        page_size=options.page_size,
        cache_dtype=options.cache_dtype,
        speculate=options.speculate,
        draft=model.draft.for_ranks(dtype, on_gpus) if model.draft else None,
        logits_processors=options.logits_processors,
        exact=options.exact,
        cuda_graphs=options.cuda_graphs,
        overlap=options.overlap,
        compile=options.compile,
        stall_timeout=options.stall_timeout,
        collective_timeout=max(GroupConfig.collective_timeout, 2 * options.stall_timeout),
        vocabulary=model.vocabulary,
        weight_index=model.files.layout.index,
    )


def cache_budget(options: Options, on_gpus: bool) -> CacheBudget:
    return CacheBudget(options.memory_fraction or (0.9 if on_gpus else 0.5), options.cache_tokens, options.swap_gib)


def check_options(model: "ResolvedModel", options: Options) -> None:
    """Refuses the options that do not suit the model, before Ray is joined."""
    if options.exact and not isinstance(model.spec, ModelSpec):
        raise InvalidOption("exact=True cannot hold: this model runs on transformers' own modules.")
    if isinstance(model.spec, ModelSpec):
        with engine_errors_as(InvalidOption):
            Sharding(model.spec, options.tp)
        if options.cache_dtype == "int8" and any(isinstance(each.mixer, LatentAttention) for each in model.spec.layers):
            raise InvalidOption(
                "cache_dtype=int8 is not supported with latent attention, whose cache is small as it is."
            )
    with engine_errors_as(ShardstepError):
        for path in options.logits_processors:
            import_processor(path)


def _log_backends(layout: PoolLayout, options: Options) -> None:
    """A pool on one CPU, with the usual kernels, has nothing to say."""
    first = layout.first[0]
    reasons = " ".join(first.passed_over)
    was_warned_of = first.kernels == "sdpa" and not options.compile
    if options.attention == "auto" and (reasons or first.device != "cpu") and not was_warned_of:
        logger.info("Using %s, the fastest kernels that fit. %s", first.kernels, reasons)
    if first.device != "cpu" and options.max_batch_tokens is None:
        logger.info("A step takes up to %d tokens (max_batch_tokens).", layout.config.limits.max_batch_tokens)
    if options.tp > 1 and first.collectives != "shared memory":
        style = "by rows, with two all-reduces" if first.splits_rows else "by columns, with four gathers"
        logger.info("The model is split %s a layer, over %s.", style, first.collectives)
