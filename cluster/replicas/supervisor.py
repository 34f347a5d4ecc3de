"""Keeping one replica serving: one group of ranks after another, until the pool ends or no restart is left."""

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field

from shardstep.cluster.api.errors import Unavailable
from shardstep.cluster.dispatcher import Dispatcher
from shardstep.cluster.launch.interface import GroupFailed, Stopping
from shardstep.cluster.replicas.replica import Replica
from shardstep.cluster.requests.restarts import Blame, Restarts
from shardstep.engine.core.messages import Report

logger = logging.getLogger(__name__)


@dataclass
class FleetState:
    """What the supervisors of a pool share. It changes only under `changed`."""

    changed: threading.Condition = field(default_factory=threading.Condition)
    has_served: bool = False
    is_stopped: bool = False


class Supervisor:
    def __init__(
        self, replica: Replica, max_restarts: int, fleet: FleetState, others_have_room: Callable[[], bool]
    ) -> None:
        self.replica = replica
        self.is_serving = False
        self.has_given_up = False
        self.num_restarts = 0
        self._restarts = Restarts(max_restarts)
        self._fleet = fleet
        self._others_have_room = others_have_room
        self._has_failed = False

    @property
    def has_room(self) -> bool:
        return not (self.has_given_up or self.replica.launcher.is_waiting)

    def run(self, dispatcher: Dispatcher) -> None:
        """However this ends, the replica's processes have gone."""
        self._dispatcher = dispatcher
        with closing(self.replica), suppress(Stopping):
            try:
                while not self._fleet.is_stopped:
                    self._run_group()
            except Exception:
                self.has_given_up = True
                self._strand()
                raise

    def _run_group(self) -> None:
        serving_since = math.inf
        try:
            self._start()
            serving_since = time.monotonic()
            self.replica.serve(self._record)
            cause = "The connection to rank 0 was lost"
        except GroupFailed as failure:
            if not self._fleet.has_served:
                raise
            cause = str(failure).rstrip(".")
        if not self._fleet.is_stopped:
            self._recover(cause, time.monotonic() - serving_since)

    def _start(self) -> None:
        replica = self.replica
        self.num_restarts += self._has_failed
        replica.start(self._others_have_room, self._strand)
        with self._fleet.changed:
            if self._fleet.is_stopped:
                raise Stopping
            probe_length = replica.probe_length if self._has_failed else None
            self._dispatcher.note_serving(replica.index, replica.cache_tokens, probe_length)
            self.is_serving = self._fleet.has_served = True
            self._fleet.changed.notify_all()
        if self._has_failed:
            logger.info("%sThe new group is serving, after %s.", replica.log_prefix, replica.phases)

    def _record(self, report: Report) -> None:
        if self._dispatcher.note_report(self.replica.index, report):
            self._restarts.note_progress()

    def _strand(self) -> None:
        """Tells the dispatcher that no group will come soon, so that the replica's requests can go to another."""
        with self._fleet.changed:
            self.is_serving = False
        self._dispatcher.note_stranded(self.replica.index)

    def _recover(self, cause: str, uptime: float) -> None:
        with self._fleet.changed:
            self.is_serving, self._has_failed = False, True
        blame = self._dispatcher.note_failure(self.replica.index, f"{cause}.")
        wait = self._restarts.wait_after(blame, uptime)
        if wait is None:
            raise Unavailable(f"{cause}. No restart is left (max_restarts).")
        traced = " One request was the cause, and has failed." if blame is Blame.REQUEST else ""
        when = f" in {wait:g} s" if wait else ""
        logger.warning("%s%s.%s Replacing the group%s.", self.replica.log_prefix, cause, traced, when)
        self.replica.take_down()
        self.replica.stopping.wait(wait)
