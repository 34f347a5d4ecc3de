"""Setting up a rank's drafters: loading a drafting model, and giving it a cache and a runner."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from shardstep.engine.cache.paged import PagedCache, PageLayout, lay_out_page
from shardstep.engine.collectives.interface import Collectives, Solo
from shardstep.engine.core.limits import CacheShape, Limits, Speculation
from shardstep.engine.drafting.cache import MAX_SEQUENCES, DraftCache
from shardstep.engine.drafting.model_drafter import ModelDrafter, MtpBuffers
from shardstep.engine.errors import EngineError
from shardstep.engine.kernels.interface import Kernels
from shardstep.engine.model.checkpoint import Checkpoint
from shardstep.engine.model.decoder import Decoder
from shardstep.engine.model.layer_weights import Weights
from shardstep.engine.model.rehearsal import rehearse_mtp
from shardstep.engine.model.weights import WeightLoader
from shardstep.engine.quantize.quantizer import Quantizer
from shardstep.engine.spec.sharding import Sharding
from shardstep.engine.spec.speculation import mtp_spec, shard_draft_model, step_cost
from shardstep.engine.step.runner import ModelRunner, RunnerConfig
from shardstep.worker.config import GroupConfig
from shardstep.worker.devices import free_bytes

logger = logging.getLogger(__name__)

_MAX_STEP_TOKENS = 512
_MAX_CACHE_TOKENS, _MEMORY_PARTS = 65536, 16  # The cache takes at most one part in this many of the free memory.


def load_drafting_weights(
    config: GroupConfig,
    main: Weights[Any],
    checkpoint: Checkpoint,
    rank: int,
    kernels: Kernels[Any],
    load_mtp: Callable[[Sharding], Weights[Any]],
) -> Weights[Any] | None:
    """The weights of the draft model or of the MTP layer, if the pool is to use either."""
    splits_rows = main.sharding.splits_rows
    if draft := config.draft:
        sharding = shard_draft_model(draft.spec, config.tp, splits_rows)
        own = Checkpoint(draft.weight_paths, draft.spec.names, draft.weight_index)
        return WeightLoader(own, sharding, rank % sharding.tp, kernels, Quantizer(kernels.device)).load()
    spec = mtp_spec(main.sharding.spec) if config.speculate in ("auto", "mtp") else None
    if spec and spec.mtp and checkpoint.list_suffixes(spec.mtp.projection):
        try:
            rehearse_mtp(spec, checkpoint, main)
        except EngineError as error:  # Tools that quantise or fine-tune a model often leave a part of the layer behind.
            if config.speculate == "mtp":
                raise EngineError(f"The model's MTP layer cannot be loaded: {error}") from error
            if rank == 0:
                logger.warning("The model's MTP layer cannot be loaded, so only look-up drafts. %s", error)
            return None
        return load_mtp(Sharding(spec, config.tp, splits_rows))
    if config.speculate == "mtp":
        raise EngineError("speculate=mtp needs a checkpoint with an MTP layer, and this one has none.")
    return None


def make_model_drafter(
    config: GroupConfig,
    weights: Weights[Any],
    main: Decoder[Any],
    kernels: Kernels[Any],
    group: Collectives,
    settings: Speculation,
) -> ModelDrafter:
    spec, rows = weights.sharding.spec, min(config.limits.max_batch_tokens, _MAX_STEP_TOKENS)
    collectives = group if weights.sharding.tp == group.size else Solo(kernels.device)
    decoder = Decoder(weights, kernels, collectives, rows, is_exact=False, keeps_output=bool(weights.mtp_input))
    (page_size,) = max(group.all_reduce_words([kernels.page_size]))  # Ranks on unlike CPUs prefer unlike sizes.
    layout = lay_out_page(decoder.layers, kernels, page_size)
    shape = _agree_on_shape(config, layout, page_size, free_bytes(kernels.device) // _MEMORY_PARTS, group)
    runner_config = RunnerConfig(False, config.collective_timeout, uses_candidates=weights.sharding.splits_rows)
    cache = PagedCache(layout, shape, kernels.device)
    runner = ModelRunner(decoder, spec, cache, kernels, collectives, Limits(rows, MAX_SEQUENCES), runner_config)
    mtp = None
    if main.output is not None and decoder.mtp_input is not None and decoder.output is not None:
        mtp = MtpBuffers(main.output, decoder.mtp_input, decoder.output)
    limits = rows, spec.max_positions, config.spec.vocab_size
    return ModelDrafter(runner, DraftCache(shape), settings, step_cost(spec, main.spec, config.dtype), limits, mtp)


def _agree_on_shape(
    config: GroupConfig, layout: PageLayout, page_size: int, memory: int, group: Collectives
) -> CacheShape:
    shape, (page_bytes, state_bytes) = CacheShape(page_size, layout.layer_groups.windows, 0), layout.unit_bytes
    num_states = min(max(memory // 2 // state_bytes, 2), 2 * MAX_SEQUENCES) if state_bytes else 0
    wanted = shape.pages_for(min(config.cache.cache_tokens or _MAX_CACHE_TOKENS, _MAX_CACHE_TOKENS)) * len(
        shape.windows
    )
    counts = min(wanted, max((memory - num_states * state_bytes) // page_bytes, len(shape.windows))), num_states
    num_pages, num_states = map(min, zip(*group.all_reduce_words(counts), strict=True))
    return replace(shape, num_pages=num_pages, num_states=num_states)
