"""One copy of the model: its room on the cluster, the group that fills it for now, and the socket to that group."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from ray.exceptions import RayError

from shardstep.cluster.api.errors import Unavailable, describe
from shardstep.cluster.api.results import Worker
from shardstep.cluster.placement.channel import Channel
from shardstep.cluster.placement.faults import GroupFailed
from shardstep.cluster.placement.group import Group
from shardstep.cluster.placement.reservation import Reservation
from shardstep.cluster.placement.runtime import Runtime
from shardstep.cluster.placement.watch import Patience
from shardstep.engine.core.messages import Command, Report
from shardstep.worker.config import GroupConfig, Ready
from shardstep.worker.wire import Stop

logger = logging.getLogger(__name__)

# Loading a library holds a rank's interpreter, and the first time it may come from a slow disk.
_COLD = Patience(stall=600, silence=120)
_WARM = Patience(stall=30, silence=10)


class Replica:
    """One thread calls `start`, `serve` and `take_down`, in turn. Any may call the rest."""

    def __init__(self, runtime: Runtime, config: GroupConfig, on_gpus: bool, placement_timeout: float) -> None:
        self.ready: list[Ready] = []
        """Of the last group that loaded."""
        self.last_steps: list[int] = []
        self.stopping = threading.Event()
        """Set it to break off `start` and `serve`."""
        self._runtime, self._config, self._placement_timeout = runtime, config, placement_timeout
        self._reservation = Reservation(config.tp, on_gpus, runtime.is_embedded)
        self._kernels: set[str] = set()
        self._places: list[tuple[int, str]] = []
        self._warm_nodes: set[str] = set()
        self._longest_start = 0.0
        self._group: Group | None = None
        self._channel: Channel | None = None

    @property
    def is_exact(self) -> bool:
        """A group that lands on other hardware gives other bits than the one it replaces."""
        return len(self._kernels) == 1 and all(rank.is_exact for rank in self.ready)

    @property
    def workers(self) -> list[Worker]:
        return [
            Worker(0, index, pid, node, rank.device, rank.weight_bytes, rank.cache_bytes, rank.kernels)
            for index, (rank, (pid, node)) in enumerate(zip(self.ready, self._places, strict=True))
        ]

    @property
    def probe_length(self) -> int:
        """Enough for a prefill over two pages and a decode, if the cache and the context have room."""
        shape = self.ready[0].shape
        return shape.max_length(min(shape.page_size + 3, self._config.spec.max_positions))

    def start(self) -> None:
        try:
            self._start()
        except RayError as error:
            raise GroupFailed(f"Ray could not start the ranks: {describe(error)}") from error

    def _start(self) -> None:
        self._reservation.wait(self._placement_timeout, self.stopping)
        began = time.monotonic()
        group = self._group = Group(self._reservation, self._config, self.stopping)
        group.allow(self._patience(is_warm=bool(self.ready) and self._runtime.is_embedded))
        group.locate(self._runtime.actor_environment)
        self._places = [(place.process.pid, place.node) for place in group.places]
        nodes = {place.node for place in group.places}
        group.allow(self._patience(is_warm=nodes <= self._warm_nodes))
        rendezvous = group.seat()
        group.load(rendezvous)
        self._warm_nodes |= nodes
        self._longest_start = max(self._longest_start, time.monotonic() - began)
        kernels = self._kernels | {rank.kernels for rank in group.ready}
        if len(kernels) > 1:
            unlike = f"the ranks run on unlike kernels, {' and '.join(sorted(kernels))}"
            if self._config.exact:
                raise GroupFailed(f"exact=True cannot hold: {unlike}.")
            if kernels != self._kernels:
                logger.warning("Results are not exact: %s.", unlike)
        try:
            self._channel = Channel(rendezvous)
        except Unavailable as error:
            raise GroupFailed(str(error)) from error
        self.ready, self._kernels = group.ready, kernels
        # The open requests were admitted to a cache of this shape, so every later group must have the same.
        self._config = replace(self._config, shape=self.ready[0].shape)

    def serve(self, record: Callable[[Report], object]) -> None:
        """Until the group stops or fails. All that it has reported is recorded by then."""
        group, channel = self._group, self._channel
        assert group and channel
        errors: list[Exception] = []

        def read() -> None:
            try:
                for report in channel.reports():
                    group.watch.note_progress()
                    record(report)
            except Exception as error:
                errors.append(error)
            finally:
                channel.close()

        reader = threading.Thread(target=read, name="shardstep-reports", daemon=True)
        reader.start()
        try:
            self.last_steps = group.run()
        finally:
            self._channel = None
            channel.close()
            reader.join()
            if errors:
                raise errors[0]

    def send(self, command: Command | Stop) -> None:
        """Without a group, it is dropped."""
        if channel := self._channel:
            channel.send(command)

    def take_down(self) -> None:
        channel, self._channel = self._channel, None
        if channel:
            channel.close()
        if self._group:
            self._group.remove()

    def close(self) -> None:
        self.take_down()
        self._reservation.release()

    def _patience(self, is_warm: bool) -> Patience:
        stall, silence = _WARM._replace(stall=_WARM.stall + 3 * self._longest_start) if is_warm else _COLD
        return Patience(max(stall, self._config.stall_timeout), max(silence, self._config.stall_timeout))
