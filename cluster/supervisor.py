"""Keeping a replica serving: one group after another, until the pool ends or no restart is left."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, suppress
from typing import TYPE_CHECKING

from shardstep.cluster.api.errors import Unavailable
from shardstep.cluster.placement.faults import GroupFailed, Stopping
from shardstep.cluster.requests.ledger import Ledger
from shardstep.cluster.requests.restarts import Blame, Restarts
from shardstep.engine.core.messages import Report

if TYPE_CHECKING:
    from shardstep.cluster.placement.replica import Replica

logger = logging.getLogger(__name__)


class Supervisor:
    def __init__(
        self,
        replica: "Replica",
        max_restarts: int,
        locked_ledger: Callable[[], AbstractContextManager[Ledger]],
        has_ended: Callable[[], bool],
    ) -> None:
        self.is_recovering = False
        self.num_restarts = 0
        self._replica = replica
        self._restarts = Restarts(max_restarts)
        self._locked_ledger = locked_ledger
        self._has_ended = has_ended

    def run(self) -> None:
        """The replica's first group must have been started. However this ends, its processes have gone."""
        with closing(self._replica), suppress(Stopping):
            while not self._has_ended():
                serving_since = math.inf
                try:
                    if self.is_recovering:
                        self._restart()
                    serving_since = time.monotonic()
                    self._replica.serve(self._record)
                    cause = "The connection to rank 0 was lost"
                except GroupFailed as failure:
                    cause = str(failure).rstrip(".")
                if not self._has_ended():
                    self._recover(cause, time.monotonic() - serving_since)

    def _record(self, report: Report) -> None:
        with self._locked_ledger() as ledger:
            if ledger.record(report, time.monotonic()):
                self._restarts.note_progress()

    def _recover(self, cause: str, uptime: float) -> None:
        with self._locked_ledger() as ledger:
            self.is_recovering = True
            blame = ledger.interrupt(f"{cause}.", time.monotonic())
        wait = self._restarts.wait_after(blame, uptime)
        if wait is None:
            raise Unavailable(f"{cause}. No restart is left (max_restarts).")
        traced = " One request was the cause, and has failed." if blame is Blame.REQUEST else ""
        logger.warning("%s.%s Replacing the group%s.", cause, traced, f" in {wait:g} s" if wait else "")
        self._replica.take_down()
        self._replica.stopping.wait(wait)

    def _restart(self) -> None:
        self.num_restarts += 1
        self._replica.start()
        with self._locked_ledger() as ledger:
            self.is_recovering = False
            ledger.resume(self._replica.probe_length)
        logger.info("The new group is serving.")
