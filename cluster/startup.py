"""Starting a pool: from its options to a group that is stepping."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING

from shardstep.cluster.api.errors import InvalidOption, ShardstepError
from shardstep.cluster.options import Options
from shardstep.cluster.placement.channel import Channel
from shardstep.cluster.placement.runtime import Runtime
from shardstep.cluster.requests.admission import Admission
from shardstep.engine.budget import CacheBudget, check_weights_fit
from shardstep.engine.core.limits import Limits
from shardstep.engine.errors import EngineError
from shardstep.engine.host import free_memory
from shardstep.engine.model.sharding import Sharding
from shardstep.engine.model.spec import ModelSpec
from shardstep.engine.processors import import_processor
from shardstep.worker.config import GroupConfig

if TYPE_CHECKING:
    from shardstep.cluster.models.resolve import Model
    from shardstep.cluster.placement.group import Group

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Started:
    admission: Admission
    group: "Group"
    channel: Channel


def start(options: Options, cleanup: ExitStack) -> Started:
    """All that is begun is put on `cleanup`, also if a later part fails."""
    if options.model is None:
        raise InvalidOption("No model is given. Name one on the Hugging Face hub, or a folder.")
    runtime = Runtime.acquire(options.ray_address)
    cleanup.callback(runtime.release)
    # These take seconds to import, during which an embedded Ray starts.
    from shardstep.cluster.models.resolve import resolve_model
    from shardstep.cluster.placement.group import Group

    model = resolve_model(options.model, options)
    _check_before_fetching(model, options, runtime.is_embedded)
    config = group_config(model, options)
    runtime.connect()
    group = Group(runtime)
    cleanup.callback(group.remove)
    group.place(options.tp, options.placement_timeout)
    channel = Channel(group.start(config))
    cleanup.callback(channel.close)
    if options.exact and not group.is_exact:
        raise ShardstepError(
            "exact=True cannot hold: it needs a family of our own decoder, and the same native kernels on all ranks."
        )
    for warning in dict.fromkeys(rank.warning for rank in group.ready if rank.warning):
        logger.warning(warning)
    max_cached = group.ready[0].shape.max_length(model.max_context)
    if max_cached < model.max_context and options.cache_tokens is None:
        logger.warning("The cache holds %d tokens, less than the context of %d.", max_cached, model.max_context)
    admission = Admission(
        model.tokenizer, model.defaults, model.spec.vocab_size, model.max_context, max_cached, options.logits_processors
    )
    return Started(admission, group, channel)


def group_config(model: "Model", options: Options) -> GroupConfig:
    return GroupConfig(
        spec=model.spec,
        weight_paths=model.files.fetch_weights(),
        dtype=model.dtype,
        tp=options.tp,
        attention=options.attention,
        limits=Limits(
            max_batch_tokens=options.max_batch_tokens,
            max_batch_requests=options.max_batch_requests,
            prefix_cache=options.prefix_cache,
            policy=options.scheduler,
            admission_margin=options.admission_margin,
        ),
        cache=CacheBudget(options.memory_fraction, options.cache_tokens, options.swap_gib),
        page_size=options.page_size,
        logits_processors=options.logits_processors,
    )


def _check_before_fetching(model: "Model", options: Options, runs_here: bool) -> None:
    try:
        if isinstance(model.spec, ModelSpec):
            Sharding(model.spec, options.tp)
    except EngineError as error:
        raise InvalidOption(str(error)) from None
    try:
        if runs_here:
            check_weights_fit(model.spec, model.dtype, options.tp, range(options.tp), free_memory())
        for path in options.logits_processors:
            import_processor(path)
    except EngineError as error:
        raise ShardstepError(str(error)) from None
