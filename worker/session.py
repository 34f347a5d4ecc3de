"""What a rank has for as long as one group of ranks lasts: collectives, a runner, a scheduler and the driver's link."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from operator import mul

import torch

from shardstep.engine.cache.paged import PagedCache, PageLayout, lay_out_page
from shardstep.engine.collectives.distributed import Distributed
from shardstep.engine.core.limits import CacheShape
from shardstep.engine.core.scheduler import Scheduler
from shardstep.engine.drafting.drafter import GroupDrafter
from shardstep.engine.drafting.model_drafter import ModelDrafter
from shardstep.engine.errors import EngineError
from shardstep.engine.kernels.graphs import Capture, CudaGraphs
from shardstep.engine.model.decoder import Decoder
from shardstep.engine.sampling.grammars import Grammars
from shardstep.engine.sampling.processors import import_processor
from shardstep.engine.spec.memory import UnitBytes, count_cache, count_swap
from shardstep.engine.spec.model import FallbackSpec, ModelSpec
from shardstep.engine.spec.speculation import plan_speculation
from shardstep.engine.step.runner import ModelRunner, RunnerConfig
from shardstep.engine.system.device import CPU
from shardstep.engine.system.host import return_freed_memory
from shardstep.worker.changes import Answer, Become, ChangeAdapters, CheckWeights
from shardstep.worker.config import Ready, Rendezvous
from shardstep.worker.control import Control
from shardstep.worker.devices import free_bytes, open_device, settle
from shardstep.worker.drafting import make_model_drafter
from shardstep.worker.link import DriverLink, accept_members
from shardstep.worker.loop import StepLoop
from shardstep.worker.rendezvous import Listeners, join_group
from shardstep.worker.shard import Shard

_IDLE_SECONDS = 1.0
_GPU_RESERVE_BYTES = 512 << 20  # For memory that depends on the requests: penalised logits, long page tables, forks.
_GRAPH_BYTES_PER_LAYER = 192 << 10  # An estimate of what the GPU's driver keeps for one layer's kernels in a graph.


class Session:
    """Rank 0 first opens its `Listeners`. Then all ranks construct a session, call `warm_up`, and call `run`."""

    def __init__(self, shard: Shard, rendezvous: Rendezvous, listeners: Listeners | None) -> None:
        """Join the group, load the shard, and agree on `shape`, the cache that the group has room for."""
        config, placement = shard.config, shard.placement
        self.shard = shard
        self._listeners = listeners
        self._model_drafter: ModelDrafter | None = None
        overlaps = shard.device != CPU if config.overlap is None else config.overlap
        self._collectives = join_group(config, placement, rendezvous, listeners, shard.device)
        with self._abandoning_on_failure():
            self._agree_on_backend()
            self._splits_rows = self._agree_on_style()
            self._runner_config = RunnerConfig(overlaps, config.collective_timeout, uses_candidates=self._splits_rows)
            self._make_capture = self._choose_capture()
            for path in config.logits_processors if placement.rank == 0 else ():
                import_processor(path)
            shard.load_weights(self._splits_rows)
            self._model = shard.make_model(self._collectives)
            self._limits = config.limits
            if config.speculate != "off":
                self._prepare_drafting()
            self._layout, self.shape = self._agree_on_cache()

    def warm_up(self, shape: CacheShape) -> Ready:
        """Allocate the cache and capture the graphs. `shape` is this session's own, or that with more pages."""
        with self._abandoning_on_failure():
            self.shard.allocate_cache(self._layout, shape)
            self.runner = self._make_runner(self.shard.cache)
            self._run_first_steps(self.runner, self._make_capture() if self._make_capture else None)
            self.scheduler = Scheduler(self._limits, shape)
        return_freed_memory()
        backend, cache = self.shard.backend, self.shard.cache
        return Ready(
            weight_bytes=backend.kernels.weight_bytes,
            cache_bytes=cache.num_bytes,
            shape=cache.shape,
            collectives=self._collectives.name,
            splits_rows=self._splits_rows,
            kernels=backend.name,
            is_exact=backend.is_exact and not self._splits_rows,
            device=str(self.shard.device),
            has_graphs=self._make_capture is not None,
            overlaps=self._runner_config.overlaps,
            drafter=self._name_drafter(),
            passed_over=backend.passed_over,
        )

    def run(self) -> int:
        """Serve until drained or aborted. Returns the number of the last step."""
        config, link = self.shard.config, None
        open_device(self.shard.placement)  # The current GPU is set for each thread, and this may be another thread.
        try:
            with self._abandoning_on_failure():
                if listeners := self._listeners:
                    secret = listeners.rendezvous.secret
                    (connection,) = accept_members(listeners.for_driver, secret, 1, config.collective_timeout)
                    link = DriverLink(connection)
                control = Control(self._collectives, link, min(config.stall_timeout / 10, _IDLE_SECONDS))
                return StepLoop(control, self, link, self._runner_config.overlaps).run()
        finally:
            if link:
                link.close()

    def interrupt(self) -> None:
        """Another thread calls this once a rank has died, to end this one's wait for it."""
        self._collectives.interrupt()

    @property
    def is_asleep(self) -> bool:
        return self.shard.is_asleep

    def check(self, command: CheckWeights) -> Answer:
        """Files that do not fit are refused, and the group goes on."""
        weights, refusal = None, ""
        try:
            weights = self.shard.check_weights(command.new)
        except Exception as error:
            refusal = str(error) if isinstance(error, EngineError) else f"{type(error).__name__}: {error}."
        refused = [is_refused for (is_refused,) in self._collectives.all_reduce_words([weights is None])]
        if any(refused) and not refusal:
            refusal = f"Rank {refused.index(1)} cannot read the new weights, which rank 0 can."
        if not all(map(os.path.exists, command.new.paths)) or any(refused[1:]) > refused[0]:
            refusal += " Set update_dir to a folder that every node has at the same path."
        return Answer(command.serial, None if refusal else weights, refusal)

    def change_adapters(self, command: ChangeAdapters) -> Answer:
        """An adapter that does not fit in memory is refused, and the group goes on."""
        refusal = ""
        try:
            self.shard.change_adapters(command.kept, command.new)
        except (MemoryError, OSError, RuntimeError) as error:
            if not command.serial:
                raise
            refusal = f"{type(error).__name__}: {error}"
        failed = [has_failed for (has_failed,) in self._collectives.all_reduce_words([bool(refusal)])]
        if not self.is_asleep:
            self._bind_adapters()
        return Answer(command.serial, refusal=f"Rank {failed.index(1)} has no room. {refusal}" if any(failed) else "")

    def _bind_adapters(self) -> None:
        """All ranks do so together, since capturing a graph runs its collectives."""
        slots = self.shard.adapters
        is_stale = slots is not None and self.runner.adapter_shape != slots.shape
        if any(stale for (stale,) in self._collectives.all_reduce_words([is_stale])):
            assert slots and isinstance(self._model, Decoder)
            self.runner.bind_adapters(self._model, slots, self._make_capture() if self._make_capture else None)

    def become(self, state: Become) -> Answer:
        """A sleeping session keeps its scheduler, which has no pages but may have a request that waits."""
        shard, was_asleep = self.shard, self.is_asleep
        if not was_asleep:
            self.scheduler = Scheduler(self._limits, shard.cache.shape)
        if state.is_asleep:
            if self._make_capture and not was_asleep:
                del self.runner  # Its graphs hold addresses that are about to change, and memory of their own.
                gc.collect()
            shard.sleep(state.weights)
        else:
            shard.take_version(state.weights)
            if self._make_capture and was_asleep:
                self.runner = self._make_runner(shard.cache)
                self._run_first_steps(self.runner, self._make_capture())
                if self._model_drafter:  # An MTP layer's weights have moved too.
                    self._run_first_steps(self._model_drafter.runner, self._make_capture())
            self._bind_adapters()
        settle(shard.device)
        self._collectives.all_reduce_words([0])  # The answer speaks for every rank.
        return Answer(state.serial)

    def _agree_on_backend(self) -> None:
        """All ranks take the fastest backend that each can use. Unlike backends would make unlike collective calls."""
        while True:
            counts = [count for (count,) in self._collectives.all_reduce_words([len(self.shard.backend.passed_over)])]
            if min(counts) == max(counts):
                return
            self.shard.pass_over_backends(max(counts), counts.index(max(counts)))

    def _agree_on_style(self) -> bool:
        """Whether to split by rows. That pays wherever a collective copies data, and it rules out exact results."""
        spec = self.shard.config.spec
        if not isinstance(self._collectives, Distributed) or isinstance(spec, FallbackSpec) or spec.reorders_inputs:
            return False
        is_exact = self.shard.backend.is_exact and self.shard.config.exact is not False
        return not all(vote for (vote,) in self._collectives.all_reduce_words([is_exact]))

    def _choose_capture(self) -> Callable[[], Capture] | None:
        """Returns None if steps are to run without CUDA graphs."""
        config, backend = self.shard.config, self.shard.backend
        obstacles = {
            "the device is a CPU": self.shard.device == CPU,
            f"{backend.name} attention reads its inputs on the host": not backend.can_be_captured,
            "the model runs on transformers' own modules": isinstance(config.spec, FallbackSpec),
            "ranks share a GPU": not self._collectives.can_be_captured,
        }
        obstacle = next((text for text, holds in obstacles.items() if holds), None)
        if obstacle and config.cuda_graphs:
            raise EngineError(f"cuda_graphs=True cannot hold: {obstacle}.")
        if obstacle or config.cuda_graphs is False:
            return None
        if torch.version.hip and isinstance(self._collectives, Distributed):
            # ROCm fails a thread that polls an event during a capture, and that would end the process.
            return partial(CudaGraphs, self._collectives.wait_for_watchdog)
        return CudaGraphs

    def _prepare_drafting(self) -> None:
        """A drafting model takes its memory first, so that the main cache is sized by what is left."""
        shard, config, weights = self.shard, self.shard.config, self.shard.drafting_weights
        settings = plan_speculation(config.spec, config.dtype, shard.device != CPU, has_model=weights is not None)
        self._limits = replace(config.limits, speculation=settings)
        if weights and isinstance(self._model, Decoder):
            kernels = shard.backend.kernels
            self._model_drafter = make_model_drafter(config, weights, self._model, kernels, self._collectives, settings)
            self._run_first_steps(self._model_drafter.runner, self._make_capture() if self._make_capture else None)

    def _name_drafter(self) -> str:
        if weights := self.shard.drafting_weights:
            return "mtp" if weights.mtp_input else "draft_model"
        return "lookup" if self._limits.speculation else "off"

    def _make_runner(self, cache: PagedCache) -> ModelRunner:
        config, backend = self.shard.config, self.shard.backend
        grammars = config.vocabulary and Grammars(config.vocabulary)
        return ModelRunner(
            self._model,
            config.spec,
            cache,
            backend.kernels,
            self._collectives,
            config.limits,
            self._runner_config,
            grammars,
            GroupDrafter(self._collectives, grammars, self._model_drafter) if self._limits.speculation else None,
        )

    def _run_first_steps(self, runner: ModelRunner, capture: Capture | None, only_largest: bool = False) -> None:
        config, is_gpu = self.shard.config, self.shard.device != CPU
        if capture or (is_gpu and self.shard.backend.can_be_captured and isinstance(config.spec, ModelSpec)):
            runner.warm_up(capture, only_largest)
        elif is_gpu or config.compile:
            runner.warm_up_briefly()

    def _agree_on_cache(self) -> tuple[PageLayout, CacheShape]:
        """Every rank must have the same page size and counts, or their schedulers would make different plans."""
        config, kernels = self.shard.config, self.shard.backend.kernels
        page_size = config.shape.page_size if config.shape else config.page_size
        page_size = page_size or max(self._collectives.all_reduce_words([kernels.page_size]))[0]
        layout = lay_out_page(self._model.layers, kernels, page_size)
        if config.shape and self.shard.device != CPU:
            # A restart keeps its shape, which fits only if the weights are stacked and torch has given back what that
            # freed. CUDA and NCCL allocate outside torch, and a capture cannot make torch give memory back.
            self._measure_free_gpu_memory(layout, page_size, config.shape.num_swap_pages)
        return layout, config.shape or self._agree_on_shape(layout, page_size)

    def _agree_on_shape(self, layout: PageLayout, page_size: int) -> CacheShape:
        """Each rank counts the pages that it has room for, and the smallest counts win."""
        config, placement = self.shard.config, self.shard.placement
        windows, own = layout.layer_groups.windows, layout.unit_bytes
        budget = replace(config.cache, memory_fraction=config.cache.memory_fraction * placement.memory_share)
        # This exchange also waits until every rank's weights are in memory, so free memory is measured after it.
        table = self._collectives.all_reduce_words(own)
        of_host = UnitBytes(*map(sum, zip(*(table[rank] for rank in placement.neighbours), strict=True)))
        swap = count_swap(budget, of_host, free_bytes(CPU))
        if self.shard.device == CPU:
            sizes, free = of_host, free_bytes(CPU) - sum(map(mul, swap, of_host))
        else:
            sizes, free = own, self._measure_free_gpu_memory(layout, page_size, swap[0])
        counts = *count_cache(budget, page_size, len(windows), config.limits.max_batch_requests, sizes, free), *swap
        pages, states, swap_pages, swap_states = map(min, zip(*self._collectives.all_reduce_words(counts), strict=True))
        return CacheShape(page_size, windows, pages, swap_pages, states, swap_states)

    def _measure_free_gpu_memory(self, layout: PageLayout, page_size: int, num_swap_pages: int) -> int:
        """Runs the largest steps beside a small cache, and returns how many bytes are left for the real one.

        Graphs hold the cache's address, so they are captured only later, and their memory is set aside here.
        """
        device, windows = self.shard.device, layout.layer_groups.windows
        num_pages = len(windows) * -(-self.shard.config.limits.max_batch_tokens // page_size)
        num_swapped, num_states = min(num_swap_pages, 1), min(len(layout.state_bytes), 1)
        shape = CacheShape(page_size, windows, num_pages, num_swapped, num_states, num_swapped * num_states)
        cache = PagedCache(layout, shape, device)
        trial = self._make_runner(cache)
        torch.cuda.empty_cache()
        reserved = torch.cuda.memory_reserved(device)
        self._run_first_steps(trial, None, only_largest=True)
        free = free_bytes(device) + cache.num_bytes - _GPU_RESERVE_BYTES
        if self._make_capture:
            # The graphs' own pool holds the largest step's temporary tensors a second time.
            free -= torch.cuda.memory_reserved(device) - reserved
            free -= trial.num_step_sizes * len(self._model.layers) * _GRAPH_BYTES_PER_LAYER
        del trial, cache
        gc.collect()
        torch.cuda.empty_cache()
        return max(free, 0)

    @contextmanager
    def _abandoning_on_failure(self) -> Iterator[None]:
        """If this rank fails, release the ranks that wait for it in a collective."""
        try:
            yield
        except BaseException:
            self._collectives.abandon()
            raise
