"""One copy of the model: its launcher, its current group of ranks, and the socket to that group."""

import logging
import math
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from shardstep.cluster.api.results import Worker
from shardstep.cluster.launch.interface import Group, GroupFailed, PlacementLost, RankLocation
from shardstep.cluster.launch.watchdog import Timeouts
from shardstep.cluster.models.node_copy import NodeCopy
from shardstep.cluster.replicas.channel import Channel
from shardstep.cluster.replicas.layout import PoolLayout
from shardstep.cluster.replicas.phases import Phases
from shardstep.engine.core.messages import Report
from shardstep.worker.changes import Answer, WeightsVersion
from shardstep.worker.wire import AnyCommand

logger = logging.getLogger(__name__)

# A rank cannot answer while it imports a library, and on a new node that may come from a slow disk.
_COLD = Timeouts(stall=600, silence=600)
_WARM = Timeouts(stall=30, silence=10)
_FETCHING = _COLD._replace(stall=math.inf)  # The hub's client has timeouts of its own.


class Replica:
    """One thread calls `start`, `serve` and `take_down`, in that order. Any thread may call the rest."""

    def __init__(self, index: int, layout: PoolLayout) -> None:
        self.index = index
        self.log_prefix = f"Replica {index}: " if layout.num_replicas > 1 else ""
        self.is_serving = self.has_given_up = False
        self.num_restarts = 0
        self.workers: list[Worker] = []
        self.phases = Phases()
        self.last_steps: list[int] = []
        self.stopping = threading.Event()
        """Setting this breaks off `start` and `serve`."""
        self.launcher = layout.make_launcher(self.stopping)
        self._layout, self._config = layout, layout.config
        self._warm_nodes: set[str] = set()
        self._longest_start = 0.0
        self._group: Group | None = None
        self._channel: Channel | None = None

    @property
    def has_room(self) -> bool:
        return not (self.has_given_up or self.launcher.is_waiting)

    @property
    def num_pages(self) -> int:
        return self._config.shape.num_pages if self._config.shape else 0

    @property
    def cache_tokens(self) -> int:
        """How many tokens the prefix cache can hold."""
        shape = self._config.shape
        assert shape
        return shape.num_pages // len(shape.windows) * shape.page_size if self._config.limits.prefix_cache else 0

    @property
    def probe_length(self) -> int:
        """The length of a request that tests a new group: a prefill over two pages and a decode, if they fit."""
        shape = self._config.shape
        assert shape
        return shape.max_length(min(shape.page_size + 3, self._config.spec.max_positions))

    def start(
        self,
        can_do_without: Callable[[], bool],
        on_wait: Callable[[], object],
        choose_weights: Callable[[], WeightsVersion] = WeightsVersion,
    ) -> None:
        """Returns when a new group has loaded. The first two arguments are those of the launcher's `reserve`."""
        self.phases = Phases(self.log_prefix)
        if self.launcher.reconnect():
            self.phases.end("ray")
        while True:
            self.launcher.reserve(can_do_without, on_wait)
            self.phases.end("placement")
            with suppress(PlacementLost):
                return self._start_group(choose_weights())
            self.take_down()

    def inspect_only(self) -> None:
        """In place of `start`, has a group check its devices and kernels. It needs no weights."""
        self.launcher.reserve(lambda: False, lambda: None)
        try:
            self._inspect_new_group()
        except GroupFailed as failure:
            raise self.with_output(failure) from None

    def _inspect_new_group(self) -> tuple[Group, list[RankLocation]]:
        group = self._group = self.launcher.new_group(self._config)
        locations = group.start(self._timeouts(is_warm=bool(self.workers) and self.launcher.is_local))
        self.phases.end("actors")
        is_warm = {each.node for each in locations} <= self._warm_nodes
        self._layout.note_inspection(group.inspect(self._timeouts(is_warm)))
        self.phases.end("kernels")
        return group, locations

    def _start_group(self, weights: WeightsVersion) -> None:
        layout = self._layout
        group, locations = self._inspect_new_group()
        copies = [NodeCopy("", {})] * len(locations)
        if weights.needs_model_files:  # Once updates have replaced every tensor, they may be overwritten or gone.
            copies = group.find_weights(layout.model.wanted, _FETCHING)
            layout.model.accept(copies, [each.host for each in locations])
        if layout.draft_files:
            drafts = group.find_weights(layout.draft_files, _FETCHING)
            copies = [replace(copy, draft=draft) for copy, draft in zip(copies, drafts, strict=True)]
        self.phases.end("fetch", "checked the weights on each rank's node")
        nodes = {each.node for each in locations}
        timeouts = self._timeouts(is_warm=nodes <= self._warm_nodes)
        shape = layout.settle_cache(group.load(copies, layout.config.limits, weights, timeouts))
        rendezvous, ranks = group.warm_up(shape, timeouts)
        self.phases.end("load")
        self._warm_nodes |= nodes
        self._longest_start = max(self._longest_start, self.phases.seconds["kernels"] + self.phases.seconds["load"])
        layout.accept(ranks)
        # A later group takes this shape, and so can carry every request that is open.
        self._config = replace(layout.config, shape=shape)
        self._channel = Channel(rendezvous)
        self.workers = [
            Worker(self.index, rank, at.process.pid, at.node, r.device, r.weight_bytes, r.cache_bytes, r.kernels)
            for rank, (r, at) in enumerate(zip(ranks, locations, strict=True))
        ]

    def serve(self, record: Callable[[Report], object], on_answer: Callable[[Answer], object]) -> None:
        """Runs until the group stops or fails. All that it has reported is recorded by then."""
        group, channel = self._group, self._channel
        assert group and channel
        errors: list[Exception] = []

        def read() -> None:
            try:
                for report in channel.reports(on_answer):
                    group.note_progress()
                    record(report)
            except Exception as error:
                errors.append(error)
            finally:
                channel.close()
                group.note_disconnect()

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

    def send(self, command: AnyCommand) -> None:
        """A command is dropped while there is no group."""
        if channel := self._channel:
            channel.send(command)

    def last_output(self, failure: GroupFailed) -> str:
        """What the failed group's ranks printed last, as lines to add to a message."""
        return self._group.last_output(failure.rank) if self._group else ""

    def with_output(self, failure: GroupFailed) -> GroupFailed:
        """For a failure that ends the start. The output is also logged, in case the caller drops the error."""
        if output := self.last_output(failure):
            logger.warning("%sThe group failed to start.%s", self.log_prefix, output)
        return GroupFailed(f"{failure}{output}", failure.rank)

    def disband(self, failure: GroupFailed) -> list[int]:
        """In place of `take_down`, after `serve` has failed. Returns the ranks that the next group will take over."""
        return self._group.disband(failure.rank) if self._group else []

    def take_down(self) -> None:
        channel, self._channel = self._channel, None
        if channel:
            channel.close()
        group, self._group = self._group, None
        if group:
            group.remove()

    def close(self) -> None:
        self.take_down()
        self.launcher.release()

    def _timeouts(self, is_warm: bool) -> Timeouts:
        warm = Timeouts(_WARM.stall + 3 * self._longest_start, max(_WARM.silence, self._longest_start))
        stall, silence = warm if is_warm else _COLD
        return Timeouts(max(stall, self._config.stall_timeout), max(silence, self._config.stall_timeout))
