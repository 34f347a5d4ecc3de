"""One copy of the model: its room on the cluster, the group that fills it for now, and the socket to that group."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from ray.exceptions import RayError

from shardstep.cluster.api.errors import ShardstepError, Unavailable, describe
from shardstep.cluster.api.results import Worker
from shardstep.cluster.launch.faults import GroupFailed, RoomLost
from shardstep.cluster.launch.ray.group import Group
from shardstep.cluster.launch.ray.reservation import Reservation
from shardstep.cluster.launch.watch import Patience
from shardstep.cluster.replicas.channel import Channel
from shardstep.cluster.replicas.layout import PoolLayout
from shardstep.cluster.replicas.phases import Phases
from shardstep.engine.core.messages import Command, Report
from shardstep.worker.wire import Stop

# Loading a library holds a rank's interpreter, and the first time it may come from a slow disk.
_COLD = Patience(stall=600, silence=120)
_WARM = Patience(stall=30, silence=10)
_FETCHING = _COLD._replace(stall=math.inf)  # The hub's client has timeouts of its own.


class Replica:
    """One thread calls `start`, `serve` and `take_down`, in turn. Any may call the rest."""

    def __init__(self, index: int, layout: PoolLayout) -> None:
        self.index = index
        self.label = f"Replica {index}: " if layout.demand.replicas > 1 else ""
        """For messages."""
        self.workers: list[Worker] = []
        """Of the last group that loaded."""
        self.phases = Phases()
        """Of the last start."""
        self.last_steps: list[int] = []
        self.stopping = threading.Event()
        """Set it to break off `start` and `serve`."""
        self.reservation = Reservation(layout.runtime.connect(), layout.demand, self.stopping)
        self._layout, self._config = layout, layout.config
        self._warm_nodes: set[str] = set()
        self._longest_start = 0.0
        self._group: Group | None = None
        self._channel: Channel | None = None

    @property
    def num_pages(self) -> int:
        return self._config.shape.num_pages if self._config.shape else 0

    @property
    def cache_tokens(self) -> int:
        """What the prefix cache can hold."""
        shape = self._config.shape
        return (
            shape.num_pages // len(shape.windows) * shape.page_size if shape and self._config.limits.prefix_cache else 0
        )

    @property
    def probe_length(self) -> int:
        """Enough for a prefill over two pages and a decode, if the cache and the context have room."""
        shape = self._config.shape
        assert shape
        return shape.max_length(min(shape.page_size + 3, self._config.spec.max_positions))

    def start(self, can_do_without: Callable[[], bool], on_wait: Callable[[], object]) -> None:
        """The arguments are those of `Reservation.wait`."""
        self.phases = Phases()
        if self.reservation.connection.is_lost and self._layout.runtime.is_embedded:
            self._move_to_new_ray()
        while True:
            try:
                self.reservation.wait(self._layout.placement_timeout, can_do_without, on_wait)
                self.phases.end("placement")
                with suppress(RoomLost):
                    if self._start():
                        return
            except RayError as error:
                raise GroupFailed(f"Ray could not start the ranks: {describe(error)}") from error
            self.take_down()

    def _move_to_new_ray(self) -> None:
        """The first replica to come here starts it, of whichever pool."""
        try:
            connection = self._layout.runtime.connect()
        except ShardstepError as error:
            raise GroupFailed(str(error)) from error
        self.reservation = Reservation(connection, self._layout.demand, self.stopping)
        self.phases.end("ray")

    def _start(self) -> bool:
        layout = self._layout
        group = self._group = Group(self.reservation, self._config, self.stopping)
        group.allow(self._patience(is_warm=bool(self.workers) and layout.runtime.is_embedded))
        group.locate(layout.runtime.actor_environment)
        self.phases.end("actors")
        group.allow(_FETCHING)
        copies = group.find_weights(layout.model.wanted)
        layout.model.accept(copies, [place.host for place in group.places])
        self.phases.end("fetch")
        began, nodes = time.monotonic(), {place.node for place in group.places}
        group.allow(self._patience(is_warm=nodes <= self._warm_nodes))
        rendezvous = group.seat(copies)
        group.load(rendezvous)
        self.phases.end("load")
        self._warm_nodes |= nodes
        self._longest_start = max(self._longest_start, time.monotonic() - began)
        # A later group takes this shape, and so can carry every request that is open.
        is_roomy = layout.accept(group.ready)
        self._config = replace(self._config, shape=(group.ready if is_roomy else layout.first)[0].shape)
        if not is_roomy:
            return False
        try:
            self._channel = Channel(rendezvous)
        except Unavailable as error:
            raise GroupFailed(str(error)) from error
        self.workers = [
            Worker(self.index, rank, place.process.pid, place.node, r.device, r.weight_bytes, r.cache_bytes, r.kernels)
            for rank, (r, place) in enumerate(zip(group.ready, group.places, strict=True))
        ]
        return True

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
                group.note_hang_up()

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
        self.reservation.release()

    def _patience(self, is_warm: bool) -> Patience:
        stall, silence = _WARM._replace(stall=_WARM.stall + 3 * self._longest_start) if is_warm else _COLD
        return Patience(max(stall, self._config.stall_timeout), max(silence, self._config.stall_timeout))
