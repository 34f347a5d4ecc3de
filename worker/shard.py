"""What a rank has that does not depend on the other ranks: its device, kernels, weights and cache memory."""

from collections.abc import Collection, Iterable
from typing import Any, Protocol

import torch
from torch import Tensor

from shardstep.engine.cache.paged import PagedCache, PageLayout
from shardstep.engine.collectives.interface import Collectives
from shardstep.engine.core.limits import CacheShape
from shardstep.engine.errors import EngineError
from shardstep.engine.model.adapters import AdapterSlots
from shardstep.engine.model.checkpoint import Checkpoint
from shardstep.engine.model.decoder import Decoder
from shardstep.engine.model.layer_weights import Weights
from shardstep.engine.spec.adapters import Adapter
from shardstep.engine.spec.memory import check_weights_fit
from shardstep.engine.spec.model import FallbackSpec, ModelSpec
from shardstep.engine.spec.sharding import Sharding
from shardstep.engine.spec.step_size import CPU_STEP_TOKENS, MIN_GPU_STEP_TOKENS, choose_gpu_step_tokens
from shardstep.engine.spec.weight_bytes import count_weight_bytes
from shardstep.engine.step.runner import PagedModel
from shardstep.engine.system.device import CPU
from shardstep.engine.system.host import return_freed_memory, usable_cores
from shardstep.engine.system.lending import Loan
from shardstep.worker.backend import choose_backend, list_candidates
from shardstep.worker.changes import NewWeights, WeightsVersion
from shardstep.worker.config import GroupConfig, Inspection, RankPlacement
from shardstep.worker.devices import free_bytes, open_device, total_bytes
from shardstep.worker.drafting_memory import count_drafting_bytes
from shardstep.worker.versions.decoder import DecoderVersions


class _Versions(Protocol):
    config: GroupConfig

    @property
    def weights(self) -> Weights[Any] | PagedModel: ...
    def list_tensors(self) -> Iterable[Tensor]: ...
    def check(self, present: WeightsVersion, new: NewWeights) -> WeightsVersion: ...
    def refill(self, version: WeightsVersion, has_lost_values: bool) -> None: ...


class Shard:
    """One rank's share of the model. It keeps no reference to a group of ranks, so it can outlive one.

    The constructor checks the device and the kernels. It takes no large memory and needs no file of the model, so it
    can run before the weights are fetched. Ranks on one host must all check that the model fits before any of them
    loads it, so a `Session` calls `load_weights` only once the group has formed.
    """

    weights: Weights[Any] | PagedModel
    drafting_weights: Weights[Any] | None = None
    """Those of a draft model or an MTP layer."""
    version: WeightsVersion
    cache: PagedCache
    adapters: AdapterSlots[Any] | None = None
    """Made when the first one is loaded."""
    _versions: _Versions
    _loan: Loan | None = None
    _loaded_for: tuple[str, bool] | None = None

    def __init__(self, config: GroupConfig, placement: RankPlacement) -> None:
        self.config = config
        self.placement = placement
        self.device = device = open_device(placement)
        ranks_on_device = placement.neighbours if device == CPU else (placement.rank,)
        ranks_on_device = tuple(rank for rank in ranks_on_device if rank not in placement.survivors)
        free, drafting = free_bytes(device), count_drafting_bytes(config)
        check_weights_fit(config.spec, config.dtype, config.tp, ranks_on_device, free, device != CPU, drafting)
        self._num_threads = min(usable_cores(), placement.num_cores or usable_cores())
        self.backend = choose_backend(config, device, self._num_threads, placement.rank)

    def inspect(self) -> Inspection:
        config, backend = self.config, self.backend
        step_tokens = CPU_STEP_TOKENS if self.device == CPU else MIN_GPU_STEP_TOKENS
        # The plain kernels keep small steps, because their scores take memory for each pair of a token and a key.
        if self.device != CPU and backend.can_be_captured and isinstance(config.spec, ModelSpec):
            weight_bytes = count_weight_bytes(Sharding(config.spec, config.tp), self.placement.rank, config.dtype)
            step_tokens = choose_gpu_step_tokens(total_bytes(self.device) - weight_bytes)
        return Inspection(backend.name, backend.passed_over, step_tokens)

    def pass_over_backends(self, count: int, other_rank: int) -> None:
        """Takes a backend after the first `count` candidates, because another rank can use none of those."""
        config, reasons = self.config, self.backend.passed_over
        if names := list_candidates(config, self.device)[len(reasons) : count]:
            reasons += tuple(f"{name} cannot be used on rank {other_rank}." for name in names)
            self.backend = choose_backend(config, self.device, self._num_threads, self.placement.rank, reasons)

    def load_weights(self, splits_rows: bool) -> None:
        """`splits_rows` chooses the style of sharding. Weights that a last group has left are brought up to date."""
        config, kernels = self.config, self.backend.kernels
        if self._loaded_for:
            if self._loaded_for != (self.backend.name, splits_rows):
                raise EngineError("Its weights were loaded for other kernels or collectives than the new group has.")
            self._versions.config = config  # The model's files may have new stamps for the same bytes.
            return self.take_version(config.weights)
        self._loaded_for = self.backend.name, splits_rows
        if isinstance(config.spec, FallbackSpec):
            from shardstep.worker.versions.modules import ModuleVersions  # Importing transformers is slow.

            self._versions = ModuleVersions(config, config.spec, kernels)
        else:
            sharding = Sharding(config.spec, config.tp, splits_rows)
            versions = DecoderVersions(config, sharding, self.placement.rank, self.backend, self._num_threads)
            self._versions, self.drafting_weights = versions, versions.drafting_weights
        self.weights, self.version = self._versions.weights, config.weights

    def check_weights(self, new: NewWeights) -> WeightsVersion:
        """Returns the version that those files would make, or raises. Nothing changes."""
        return self._versions.check(self.version, new)

    def change_adapters(self, kept: Collection[int], new: Adapter | None) -> None:
        assert isinstance(self.weights, Weights)
        dtype, num_slots = getattr(torch, self.config.dtype), self.config.limits.max_adapters
        kernels = self.backend.kernels
        self.adapters = self.adapters or AdapterSlots(self.weights, self.placement.rank, kernels, dtype, num_slots)
        self.adapters.change(kept, new)

    def take_version(self, version: WeightsVersion) -> None:
        """Wakes the shard too. The weights keep their tensors, so the ops that are bound to them stay valid."""
        if self._loan:
            self._loan.take_back()
        if self._loan or version.number != self.version.number:
            self._versions.refill(version, has_lost_values=self.is_asleep)
            return_freed_memory()
        self._loan, self.version = None, version

    def sleep(self, version: WeightsVersion) -> None:
        """Gives up the memory of the weights and the cache. `version` is the one that further updates build on."""
        tensors = [*self._versions.list_tensors(), *self.cache.slots, *self.cache.states]
        self._loan, self.version = self._loan or Loan(tensors, frees_storage=self.device != CPU), version

    @property
    def is_asleep(self) -> bool:
        return self._loan is not None

    def open_checkpoint(self) -> Checkpoint:
        config = self.config
        names = config.spec.names if isinstance(config.spec, ModelSpec) else None
        return Checkpoint(config.weight_paths, names, config.weight_index)

    def allocate_cache(self, layout: PageLayout, shape: CacheShape) -> None:
        self.cache = PagedCache(layout, shape, self.device)

    def release_cache(self) -> None:
        """A new group starts with no cache and no adapters, and its new ranks may need the memory while they load."""
        del self.cache
        self.adapters = None

    def make_model(self, collectives: Collectives) -> PagedModel:
        """A decoder's activations lie in memory that the collectives own, so each group needs its own decoder."""
        if not isinstance(self.weights, Weights):
            return self.weights  # A model on transformers' modules runs at tp=1 and uses no collectives.
        rows = self.config.limits.max_batch_tokens
        has_mtp = bool(self.drafting_weights and self.drafting_weights.mtp_input)
        return Decoder(self.weights, self.backend.kernels, collectives, rows, self.backend.is_exact, has_mtp)
