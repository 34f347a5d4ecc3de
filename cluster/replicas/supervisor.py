"""Keeping a replica serving: one group after another, until the pool ends or no restart is left."""

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, suppress
from typing import TYPE_CHECKING, Protocol

from shardstep.cluster.api.errors import Unavailable
from shardstep.cluster.launch.faults import GroupFailed, Stopping
from shardstep.cluster.requests.ledger import Ledger
from shardstep.cluster.requests.restarts import Blame, Restarts
from shardstep.engine.core.messages import Report

if TYPE_CHECKING:
    from shardstep.cluster.replicas.replica import Replica

logger = logging.getLogger(__name__)


class Owner(Protocol):
    """What the supervisors need of their pool."""

    def _changing_ledger(self) -> AbstractContextManager[Ledger]: ...
    def _has_ended(self) -> bool: ...
    def _has_served(self) -> bool: ...
    def _note_serving(self) -> None: ...
    def _spawn(self, work: Callable[[], None]) -> threading.Thread: ...


class Supervisor:
    def __init__(
        self, replica: "Replica", max_restarts: int, owner: Owner, others_have_room: Callable[[], bool]
    ) -> None:
        self.replica = replica
        self.is_serving = False
        self.has_given_up = False
        self.num_restarts = 0
        self._restarts = Restarts(max_restarts)
        self._owner = owner
        self._others_have_room = others_have_room
        self._has_failed = False

    @property
    def has_room(self) -> bool:
        return not (self.has_given_up or self.replica.reservation.is_waiting)

    def run(self) -> None:
        """However this ends, the replica's processes have gone."""
        with closing(self.replica), suppress(Stopping):
            try:
                while not self._owner._has_ended():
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
            if not self._owner._has_served():
                raise
            cause = str(failure).rstrip(".")
        if not self._owner._has_ended():
            self._recover(cause, time.monotonic() - serving_since)

    def _start(self) -> None:
        self.num_restarts += self._has_failed
        self.replica.start(self._others_have_room, self._strand)
        with self._owner._changing_ledger() as ledger:
            if self._owner._has_ended():
                raise Stopping
            self.is_serving = True
            probe_length = self.replica.probe_length if self._has_failed else None
            ledger.resume(self.replica.index, self.replica.cache_tokens, probe_length)
            self._owner._note_serving()
        if self._has_failed:
            logger.info("%sThe new group is serving, after %s.", self.replica.label, self.replica.phases)

    def _record(self, report: Report) -> None:
        with self._owner._changing_ledger() as ledger:
            if ledger.record(self.replica.index, report, time.monotonic()):
                self._restarts.note_progress()

    def _strand(self) -> None:
        with self._owner._changing_ledger() as ledger:
            self.is_serving = False
            ledger.strand(self.replica.index)

    def _recover(self, cause: str, uptime: float) -> None:
        with self._owner._changing_ledger() as ledger:
            self.is_serving, self._has_failed = False, True
            blame = ledger.interrupt(self.replica.index, f"{cause}.", time.monotonic())
        wait = self._restarts.wait_after(blame, uptime)
        if wait is None:
            raise Unavailable(f"{cause}. No restart is left (max_restarts).")
        traced = " One request was the cause, and has failed." if blame is Blame.REQUEST else ""
        when = f" in {wait:g} s" if wait else ""
        logger.warning("%s%s.%s Replacing the group%s.", self.replica.label, cause, traced, when)
        self.replica.take_down()
        self.replica.stopping.wait(wait)
