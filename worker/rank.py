"""The life of one rank: join the group, load, and step until told to stop."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from shardstep.engine.budget import check_weights_fit, count_pages
from shardstep.engine.cache import PagedCache, PageLayout, lay_out_page
from shardstep.engine.collectives.interface import Collectives, Solo
from shardstep.engine.core.limits import CacheShape
from shardstep.engine.core.scheduler import Scheduler
from shardstep.engine.host import free_memory, usable_cores
from shardstep.engine.kernels.interface import Kernels
from shardstep.engine.kernels.native.kernels import NativeKernels
from shardstep.engine.model.decoder import Decoder
from shardstep.engine.model.sharding import Sharding
from shardstep.engine.model.spec import ForeignSpec
from shardstep.engine.model.weights import WeightLoader
from shardstep.engine.processors import import_processor
from shardstep.engine.runner import Model, Runner
from shardstep.worker.backend import choose_backend
from shardstep.worker.config import GroupConfig, Ready, Rendezvous, Seat
from shardstep.worker.control import Control
from shardstep.worker.link import DriverLink, accept_members
from shardstep.worker.loop import StepLoop
from shardstep.worker.rendezvous import Host, join_group


class Rank:
    """Call `open` on rank 0, then `load` on all ranks at once, then `run` on all."""

    def __init__(self, config: GroupConfig, seat: Seat) -> None:
        self._config = config
        self._seat = seat
        self._host: Host | None = None
        self._group: Collectives = Solo()

    def open(self) -> Rendezvous:
        self._host = Host(self._seat.host)
        return self._host.rendezvous

    def load(self, rendezvous: Rendezvous) -> Ready:
        config, seat = self._config, self._seat
        is_foreign = isinstance(config.spec, ForeignSpec)
        check_weights_fit(config.spec, config.dtype, config.tp, seat.neighbours, free_memory())
        backend = choose_backend(config.attention, config.dtype, self._count_threads(), is_foreign)
        if config.tp > 1:
            self._group = join_group(config, seat, rendezvous, self._host, backend.library)
        elif self._host:
            self._host.store_listener.close()
        with self._abandoning_on_failure():
            for path in config.logits_processors if seat.rank == 0 else ():
                import_processor(path)
            model = self._load_model(backend.kernels)
            page_size = config.page_size or max(self._group.all_reduce_words([backend.kernels.page_size]))[0]
            layout = lay_out_page(model.layers, backend.kernels, page_size)
            self.cache = PagedCache(layout, self._agree_on_shape(layout, page_size))
            self.runner = Runner(model, config.spec, self.cache, backend.kernels, self._group, config.limits)
            self.scheduler = Scheduler(config.limits, self.cache.shape)
        return Ready(
            pid=os.getpid(),
            weight_bytes=backend.kernels.weight_bytes,
            cache_bytes=self.cache.num_bytes,
            shape=self.cache.shape,
            collectives=type(self._group).__name__,
            kernels=backend.name,
            is_exact=isinstance(backend.kernels, NativeKernels) and not is_foreign,
            warning=backend.warning,
        )

    def run(self) -> int:
        """Serve until drained or aborted. Returns the number of the last step."""
        link = None
        try:
            with self._abandoning_on_failure():
                if host := self._host:
                    timeout = self._config.collective_timeout
                    (connection,) = accept_members(host.driver_listener, host.rendezvous.secret, 1, timeout)
                    link = DriverLink(connection)
                return StepLoop(Control(self._group, link), self.scheduler, self.runner, link).run()
        finally:
            if link:
                link.close()

    def _count_threads(self) -> int:
        cores = min(usable_cores(), self._seat.max_cores or usable_cores())
        return max(cores // len(self._seat.neighbours), 1)

    def _load_model(self, kernels: Kernels[Any]) -> Model:
        config = self._config
        if isinstance(config.spec, ForeignSpec):
            from shardstep.engine.foreign.check import load_foreign  # Imports transformers, which takes seconds.

            return load_foreign(config.spec, config.dtype, kernels)
        sharding = Sharding(config.spec, config.tp)
        weights = WeightLoader(config.weight_paths, sharding, self._seat.rank, kernels).load()
        return Decoder(weights, sharding, kernels, self._group, config.limits.max_batch_tokens)

    def _agree_on_shape(self, layout: PageLayout, page_size: int) -> CacheShape:
        """The smallest counts among the ranks. The first exchange also waits until all their weights are in memory."""
        windows = layout.groups.windows
        table = self._group.all_reduce_words([sum(layout.slot_bytes)])
        page_bytes = sum(table[rank][0] for rank in self._seat.neighbours)
        counts = count_pages(self._config.cache, page_size, len(windows), page_bytes, free_memory())
        return CacheShape(page_size, windows, *map(min, zip(*self._group.all_reduce_words(counts), strict=True)))

    @contextmanager
    def _abandoning_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._group.abandon()
            raise
