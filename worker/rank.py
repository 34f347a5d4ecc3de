"""The life of one rank: join the group, load, and step until told to stop."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from shardstep.engine.budget import check_weights_fit, count_pages
from shardstep.engine.cache import allocate_cache
from shardstep.engine.collectives.interface import Collectives, Solo
from shardstep.engine.core.scheduler import Scheduler
from shardstep.engine.host import free_memory, usable_cores
from shardstep.engine.kernels.native.kernels import NativeKernels
from shardstep.engine.model.sharding import Sharding
from shardstep.engine.model.weights import WeightLoader
from shardstep.engine.runner import Runner
from shardstep.worker.backend import choose_backend
from shardstep.worker.config import GroupConfig, Ready, Rendezvous, Seat
from shardstep.worker.control import Control
from shardstep.worker.link import DriverLink, accept_driver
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
        sharding = Sharding(config.spec, config.tp)
        local_bytes = sum(sharding.weight_bytes(rank, config.dtype) for rank in seat.neighbours)
        check_weights_fit(local_bytes, len(seat.neighbours), free_memory())
        backend = choose_backend(config.attention, config.dtype, self._count_threads())
        if config.tp > 1:
            self._group = join_group(config, seat, rendezvous, self._host, backend.library)
        elif self._host:
            self._host.store_listener.close()
        with self._abandoning_on_failure():
            kernels = backend.kernels
            weights = WeightLoader(config.weight_paths, sharding, seat.rank, kernels).load()
            kv_heads = [len(sharding.heads(layer)[seat.rank].kv) for layer in range(config.spec.num_layers)]
            head_page_bytes = kernels.page_bytes(config.spec.head_size, config.limits.page_size)
            num_pages = self._agree_on_pages(sum(kv_heads) * head_page_bytes)
            caches = allocate_cache(num_pages, kv_heads, head_page_bytes)
            self._runner = Runner(weights, caches, sharding, kernels, self._group, config.limits)
            self._scheduler = Scheduler(config.limits, num_pages)
        return Ready(
            pid=os.getpid(),
            weight_bytes=kernels.weight_bytes,
            cache_bytes=sum(cache.nbytes for cache in caches),
            num_pages=num_pages,
            collectives=type(self._group).__name__,
            kernels=backend.name,
            is_exact=isinstance(kernels, NativeKernels),
            warning=backend.warning,
        )

    def run(self) -> int:
        """Serve until drained or aborted. Returns the number of the last step."""
        link = None
        try:
            with self._abandoning_on_failure():
                if host := self._host:
                    timeout = self._config.collective_timeout
                    link = DriverLink(accept_driver(host.driver_listener, host.rendezvous.secret, timeout))
                return StepLoop(Control(self._group, link), self._scheduler, self._runner, link).run()
        finally:
            if link:
                link.close()

    def _count_threads(self) -> int:
        cores = min(usable_cores(), self._seat.max_cores or usable_cores())
        return max(cores // len(self._seat.neighbours), 1)

    def _agree_on_pages(self, page_bytes: int) -> int:
        """The smallest count among the ranks. The first exchange also waits until all their weights are in memory."""
        table = self._group.all_reduce_words([page_bytes])
        local_bytes = sum(table[rank][0] for rank in self._seat.neighbours)
        num_pages = count_pages(self._config.cache, self._config.limits.page_size, local_bytes, free_memory())
        return min(words[0] for words in self._group.all_reduce_words([num_pages]))

    @contextmanager
    def _abandoning_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._group.abandon()
            raise
