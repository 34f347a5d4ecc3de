"""The life of one rank: join the group, load, and step until told to stop."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from shardstep.engine.cache.paged import PagedCache, PageLayout, lay_out_page
from shardstep.engine.collectives.interface import Collectives, Solo
from shardstep.engine.core.limits import CacheShape
from shardstep.engine.core.scheduler import Scheduler
from shardstep.engine.errors import EngineError
from shardstep.engine.kernels.graphs import Capture, CudaGraphs
from shardstep.engine.kernels.interface import Kernels
from shardstep.engine.model.checkpoint import Checkpoint
from shardstep.engine.model.decoder import Decoder
from shardstep.engine.model.weights import WeightLoader
from shardstep.engine.sampling.grammars import Grammars
from shardstep.engine.sampling.processors import import_processor
from shardstep.engine.spec.memory import check_weights_fit, count_pages, count_swap_pages
from shardstep.engine.spec.model import FallbackSpec, ModelSpec
from shardstep.engine.spec.sharding import Sharding
from shardstep.engine.step.runner import Model, Runner, RunnerConfig
from shardstep.engine.system.device import CPU
from shardstep.engine.system.host import return_freed_memory, usable_cores
from shardstep.engine.system.stamps import unchanged
from shardstep.worker.backend import Backend, choose_backend
from shardstep.worker.config import GroupConfig, RankPlacement, Ready, Rendezvous
from shardstep.worker.control import Control
from shardstep.worker.devices import free_bytes, open_device
from shardstep.worker.link import DriverLink, accept_members
from shardstep.worker.loop import StepLoop
from shardstep.worker.rendezvous import Host, join_group

_IDLE_SECONDS = 1.0
_GPU_RESERVE_BYTES = 512 << 20  # For what depends on the requests: penalised logits, long page tables, forks.


class Rank:
    """Call `open` on rank 0, then `load` on all ranks at once, then `run` on all."""

    def __init__(self, config: GroupConfig, seat: RankPlacement) -> None:
        self._config = config
        self._seat = seat
        self._host: Host | None = None
        overlaps = seat.gpu is not None if config.overlap is None else config.overlap
        self._pace = RunnerConfig(overlaps, config.collective_timeout)

    def open(self) -> Rendezvous:
        self._host = Host(self._seat.host)
        return self._host.rendezvous

    def load(self, rendezvous: Rendezvous) -> Ready:
        config, seat = self._config, self._seat
        self._device = device = open_device(seat)
        sharers = seat.neighbours if device == CPU else (seat.rank,)
        check_weights_fit(config.spec, config.dtype, config.tp, sharers, free_bytes(device), device != CPU)
        self._backend = backend = choose_backend(config, device, self._count_threads())
        self._group: Collectives = Solo(device)
        if config.tp > 1:
            self._group = join_group(config, seat, rendezvous, self._host, device)
        elif self._host:
            self._host.store_listener.close()
        with self._abandoning_on_failure():
            self._make_capture = self._choose_capture(backend)
            for path in config.logits_processors if seat.rank == 0 else ():
                import_processor(path)
            with unchanged(config.stamps):
                model, kernels = self._load_model(backend.kernels), backend.kernels
            page_size = config.shape.page_size if config.shape else config.page_size
            page_size = page_size or max(self._group.all_reduce_words([kernels.page_size]))[0]
            layout = lay_out_page(model.layers, kernels, page_size)
            shape = config.shape or self._agree_on_shape(model, kernels, layout, page_size)
            self.cache = PagedCache(layout, shape, device)
            self.runner = self._make_runner(model, kernels, self.cache)
            self.scheduler = Scheduler(config.limits, self.cache.shape)
        return_freed_memory()
        return Ready(
            weight_bytes=kernels.weight_bytes,
            cache_bytes=self.cache.num_bytes,
            shape=self.cache.shape,
            collectives=type(self._group).__name__,
            kernels=backend.name,
            is_exact=backend.is_exact,
            device=str(device),
            has_graphs=self._make_capture is not None,
            overlaps=self._pace.overlaps,
            passed_over=backend.passed_over,
        )

    def run(self) -> int:
        """Serve until drained or aborted. Returns the number of the last step."""
        link = None
        open_device(self._seat)
        try:
            with self._abandoning_on_failure():
                if host := self._host:
                    timeout = self._config.collective_timeout
                    (connection,) = accept_members(host.driver_listener, host.rendezvous.secret, 1, timeout)
                    link = DriverLink(connection)
                control = Control(self._group, link, min(self._config.stall_timeout / 10, _IDLE_SECONDS))
                return StepLoop(control, self.scheduler, self.runner, link, self._pace.overlaps).run()
        finally:
            if link:
                link.close()

    def _count_threads(self) -> int:
        return min(usable_cores(), self._seat.num_cores or usable_cores())

    def _choose_capture(self, backend: Backend) -> Callable[[], Capture] | None:
        obstacles = {
            "the device is a CPU": self._device == CPU,
            f"{backend.name} attention reads its inputs on the host": not backend.can_be_captured,
            "the model runs on transformers' own modules": isinstance(self._config.spec, FallbackSpec),
            "ranks share a GPU": not self._group.can_be_captured,
        }
        obstacle = next((text for text, holds in obstacles.items() if holds), None)
        if obstacle and self._config.cuda_graphs:
            raise EngineError(f"cuda_graphs=True cannot hold: {obstacle}.")
        return None if obstacle or self._config.cuda_graphs is False else CudaGraphs

    def _load_model(self, kernels: Kernels[Any]) -> Model:
        config = self._config
        if isinstance(config.spec, FallbackSpec):
            from shardstep.engine.step.fallback_check import load_fallback  # Imports transformers, which takes seconds.

            checkpoint = Checkpoint(config.weight_paths, (), config.weight_index)
            return load_fallback(config.spec, checkpoint, config.dtype, kernels, config.compile)
        sharding = Sharding(config.spec, config.tp)
        weights = WeightLoader(self.open_checkpoint(config.spec), sharding, self._seat.rank, kernels).load()
        return Decoder(weights, sharding, kernels, self._group, config.limits.max_batch_tokens)

    def open_checkpoint(self, spec: ModelSpec) -> Checkpoint:
        return Checkpoint(self._config.weight_paths, spec.names.prefixes, self._config.weight_index)

    def _make_runner(self, model: Model, kernels: Kernels[Any], cache: PagedCache) -> Runner:
        config = self._config
        grammars = config.vocabulary and Grammars(config.vocabulary)
        runner = Runner(model, config.spec, cache, kernels, self._group, config.limits, self._pace, grammars)
        if self._make_capture:
            runner.warm_up(self._make_capture())
        elif self._device != CPU and self._backend.can_be_captured and isinstance(model, Decoder):
            runner.warm_up(None)
        elif self._device != CPU or config.compile:
            runner.warm_up_briefly()
        return runner

    def _agree_on_shape(self, model: Model, kernels: Kernels[Any], layout: PageLayout, page_size: int) -> CacheShape:
        """The smallest counts among the ranks. The first exchange also waits until all their weights are in memory."""
        budget, windows, own_bytes = self._config.cache, layout.groups.windows, sum(layout.slot_bytes)
        budget = replace(budget, memory_fraction=budget.memory_fraction * self._seat.memory_share)
        table = self._group.all_reduce_words([own_bytes])
        host_bytes = sum(table[rank][0] for rank in self._seat.neighbours)
        num_swap_pages = count_swap_pages(budget, host_bytes, free_bytes(CPU))
        if self._device == CPU:
            page_bytes, free = host_bytes, free_bytes(CPU) - num_swap_pages * host_bytes
        else:
            num_pages = len(windows) * -(-self._config.limits.max_batch_tokens // page_size)
            trial = CacheShape(page_size, windows, num_pages, min(num_swap_pages, 1))
            page_bytes, free = own_bytes, self._measure_room(model, kernels, layout, trial)
        counts = count_pages(budget, page_size, len(windows), page_bytes, free), num_swap_pages
        return CacheShape(page_size, windows, *map(min, zip(*self._group.all_reduce_words(counts), strict=True)))

    def _measure_room(self, model: Model, kernels: Kernels[Any], layout: PageLayout, shape: CacheShape) -> int:
        """What is left on the GPU once the largest steps have run, and their graphs exist, beside a small cache."""
        torch.cuda.empty_cache()
        trial = self._make_runner(model, kernels, PagedCache(layout, shape, self._device))
        free = max(free_bytes(self._device) - _GPU_RESERVE_BYTES, 0)
        del trial
        gc.collect()
        torch.cuda.empty_cache()
        return free

    @contextmanager
    def _abandoning_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._group.abandon()
            raise
