"""Starting a pool: from its options to a group that has loaded."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING

from shardstep.cluster.api.errors import InvalidOption, ShardstepError
from shardstep.cluster.options import Options
from shardstep.cluster.placement.devices import takes_gpus
from shardstep.cluster.placement.runtime import Runtime
from shardstep.cluster.requests.admission import Admission
from shardstep.engine.budget import CacheBudget, check_weights_fit
from shardstep.engine.core.limits import Limits
from shardstep.engine.errors import EngineError
from shardstep.engine.host import free_memory
from shardstep.engine.model.sharding import Sharding
from shardstep.engine.model.spec import ModelSpec
from shardstep.engine.processors import import_processor
from shardstep.worker.config import GroupConfig, Ready

if TYPE_CHECKING:
    from shardstep.cluster.models.resolve import Model
    from shardstep.cluster.placement.replica import Replica

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Started:
    admission: Admission
    replica: "Replica"


def start(options: Options, cleanup: ExitStack) -> Started:
    """All that is begun is put on `cleanup`, also if a later part fails."""
    if options.model is None:
        raise InvalidOption("No model is given. Name one on the Hugging Face hub, or a folder.")
    runtime = Runtime.acquire(options.ray_address)
    cleanup.callback(runtime.release)
    # These take seconds to import, during which an embedded Ray starts.
    from shardstep.cluster.models.resolve import resolve_model
    from shardstep.cluster.placement.replica import Replica

    model = resolve_model(options.model, options)
    _check_before_joining(model, options)
    runtime.connect()
    on_gpus = takes_gpus(options.device, options.tp, runtime.is_embedded)
    if runtime.is_embedded and not on_gpus:
        _check_before_fetching(model, options)
    config = group_config(model, options, on_gpus)
    replica = Replica(runtime, config, on_gpus, options.placement_timeout)
    cleanup.callback(replica.close)
    replica.start()
    _log_backends(replica.ready, options)
    max_cached = replica.ready[0].shape.max_length(model.max_context)
    if max_cached < model.max_context and options.cache_tokens is None:
        logger.warning("The cache holds %d tokens, less than the context of %d.", max_cached, model.max_context)
    admission = Admission(
        model.tokenizer, model.defaults, model.spec.vocab_size, model.max_context, max_cached, options.logits_processors
    )
    return Started(admission, replica)


def group_config(model: "Model", options: Options, on_gpus: bool) -> GroupConfig:
    fraction = options.memory_fraction or (0.9 if on_gpus else 0.5)
    return GroupConfig(
        spec=model.spec,
        weight_paths=model.files.fetch_weights(),
        dtype=model.choose_dtype(options.dtype, on_gpus),
        tp=options.tp,
        attention=options.attention,
        limits=Limits(
            max_batch_tokens=options.max_batch_tokens or (2048 if on_gpus else 512),
            max_batch_requests=options.max_batch_requests,
            prefix_cache=options.prefix_cache,
            policy=options.scheduler,
            admission_margin=options.admission_margin,
        ),
        cache=CacheBudget(fraction, options.cache_tokens, options.swap_gib),
        page_size=options.page_size,
        logits_processors=options.logits_processors,
        exact=options.exact,
        cuda_graphs=options.cuda_graphs,
        overlap=options.overlap,
        compile=options.compile,
        stall_timeout=options.stall_timeout,
        collective_timeout=max(GroupConfig.collective_timeout, 2 * options.stall_timeout),
    )


def _check_before_joining(model: "Model", options: Options) -> None:
    try:
        if isinstance(model.spec, ModelSpec):
            Sharding(model.spec, options.tp)
        elif options.exact:
            raise EngineError("exact=True cannot hold: this model runs on transformers' own modules.")
    except EngineError as error:
        raise InvalidOption(str(error)) from None
    try:
        for path in options.logits_processors:
            import_processor(path)
    except EngineError as error:
        raise ShardstepError(str(error)) from None


def _check_before_fetching(model: "Model", options: Options) -> None:
    dtype = model.choose_dtype(options.dtype, on_gpus=False)
    try:
        check_weights_fit(model.spec, dtype, options.tp, range(options.tp), free_memory())
    except EngineError as error:
        raise ShardstepError(str(error)) from None


def _log_backends(ranks: list[Ready], options: Options) -> None:
    for rank in {rank.kernels: rank for rank in ranks}.values():
        reasons = " ".join(rank.passed_over)
        if reasons and rank.kernels == "sdpa" and not options.compile:
            logger.warning(
                "%s Plain torch stands in, which is several times slower and does not give the same bits in every "
                "batch.",
                reasons,
            )
        elif options.attention == "auto" and (reasons or rank.device != "cpu"):
            logger.info("Using %s, the fastest kernels that fit. %s", rank.kernels, reasons)
