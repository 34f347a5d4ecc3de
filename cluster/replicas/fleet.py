"""Keeping a pool's replicas serving. Each has a supervisor thread, which runs one group of ranks after another."""

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial

from shardstep.cluster.api.errors import Unavailable, as_unavailable
from shardstep.cluster.dispatcher import Dispatcher
from shardstep.cluster.launch.interface import GroupFailed, Stopping
from shardstep.cluster.replicas.layout import PoolLayout
from shardstep.cluster.replicas.replica import Replica
from shardstep.cluster.replicas.states import GroupStates
from shardstep.cluster.requests.restarts import Blame, Restarts
from shardstep.engine.core.messages import Report
from shardstep.worker.changes import Answer
from shardstep.worker.wire import Stop

logger = logging.getLogger(__name__)

_STRAGGLER_SECONDS = 2.0  # Replicas that start together are ready together, and the first requests should see them all.
_ABORT_SECONDS = 2.0  # How long the ranks get to finish their step before they are killed.


class Fleet:
    def __init__(self, layout: PoolLayout, max_restarts: int) -> None:
        self.replicas = [Replica(index, layout) for index in range(layout.num_replicas)]
        self.sends = [replica.send for replica in self.replicas]
        self.states = GroupStates(self.sends)
        self._max_restarts = max_restarts
        self._threads: list[threading.Thread] = []
        self._changed = threading.Condition()
        """Guards the next two flags, and each replica's `is_serving`."""
        self.has_served = self._is_stopped = False

    @property
    def num_serving(self) -> int:
        return sum(replica.is_serving for replica in self.replicas)

    @property
    def shown(self) -> list[Replica]:
        """The replicas that a status describes: those that serve or, if none does, all as they last were."""
        return [replica for replica in self.replicas if replica.is_serving] or self.replicas

    @property
    def num_restarts(self) -> int:
        return sum(replica.num_restarts for replica in self.replicas)

    def launch(self, dispatcher: Dispatcher, spawn: Callable[[str, Callable[[], None]], threading.Thread]) -> None:
        """`spawn` runs a function on a new thread with that name. The function raises if the pool cannot go on."""
        self._dispatcher = dispatcher
        self._threads = [spawn("supervisor", partial(self._supervise, replica)) for replica in self.replicas]

    def await_first_replica(self) -> None:
        """Returns when a replica serves, or after `stop`."""
        with self._changed:
            self._changed.wait_for(lambda: self.has_served or self._is_stopped)
            self._changed.wait_for(
                lambda: self._is_stopped or all(each.is_serving or not each.has_room for each in self.replicas),
                _STRAGGLER_SECONDS,
            )

    def stop(self, how: Stop) -> None:
        with self._changed:
            self._is_stopped = True
            self.states.stop()
            for replica in self.replicas:
                replica.send(how)
                if not replica.is_serving:
                    replica.stopping.set()
            self._changed.notify_all()

    def join(self) -> None:
        """Call it after `stop`. Returns when every process has gone."""
        deadline = time.monotonic() + _ABORT_SECONDS
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
        for replica in self.replicas:
            replica.stopping.set()
        for thread in self._threads:
            thread.join()

    def _supervise(self, replica: Replica) -> None:
        """The pool fails with its last replica, or with any that fails before one has served."""
        restarts = Restarts(self._max_restarts)
        with closing(replica):
            try:
                while not self._is_stopped:
                    self._run_group(replica, restarts)
            except Exception as error:
                replica.has_given_up = True
                self._reroute(replica)
                if isinstance(error, Stopping):
                    return
                if not self.has_served or all(each.has_given_up for each in self.replicas):
                    raise
                if not self._is_stopped:
                    logger.error("%s%s The other replicas go on.", replica.log_prefix, as_unavailable(error))

    def _run_group(self, replica: Replica, restarts: Restarts) -> None:
        def record(report: Report) -> None:
            if self._dispatcher.note_report(replica.index, report):
                restarts.note_progress()

        def note_answer(answer: Answer) -> None:
            if self.states.is_new_state(replica.index, answer):  # The ranks have new schedulers.
                self._dispatcher.note_emptied(replica.index)
                restarts.note_progress()
            self.states.note_answer(replica.index, answer)

        serving_since = math.inf
        try:
            self._start(replica)
            serving_since = time.monotonic()
            replica.serve(record, note_answer)
            failure = GroupFailed("The connection to rank 0 was lost.", 0)
        except GroupFailed as error:
            if not self.has_served:
                raise replica.with_output(error) from None
            failure = error
        finally:
            self.states.note_loss(replica.index)
        if not self._is_stopped:
            self._recover(replica, restarts, failure, time.monotonic() - serving_since)

    def _start(self, replica: Replica) -> None:
        others = [each for each in self.replicas if each is not replica]
        if not self.states.may_start():
            replica.take_down()  # The last group's survivors hold memory too.
            self.states.await_leave_to_start()
        if self._is_stopped:
            raise Stopping
        choose_weights = partial(self.states.note_loading, replica.index)
        replica.start(lambda: any(each.has_room for each in others), partial(self._reroute, replica), choose_weights)
        with self._changed:
            if self._is_stopped:
                raise Stopping
            self.states.note_serving(replica.index)
            probe_length = replica.probe_length if replica.num_restarts else None
            self._dispatcher.note_serving(replica.index, replica.cache_tokens, probe_length)
            replica.is_serving = self.has_served = True
            self._changed.notify_all()
        if replica.num_restarts:
            logger.info("%sThe new group is serving, after %s.", replica.log_prefix, replica.phases)

    def _reroute(self, replica: Replica) -> None:
        """Tells the dispatcher that no group will come soon, so that the replica's requests can go to another."""
        with self._changed:
            replica.is_serving = False
        self.states.note_loss(replica.index)
        self._dispatcher.note_stranded(replica.index)

    def _recover(self, replica: Replica, restarts: Restarts, failure: GroupFailed, uptime: float) -> None:
        with self._changed:
            replica.is_serving = False
        cause = str(failure).rstrip(".")
        blame = self._dispatcher.note_failure(replica.index, f"{cause}.")
        output = replica.last_output(failure)  # This can take seconds, so the requests have moved on before it.
        wait = restarts.wait_after(blame, uptime)
        if wait is None:
            raise Unavailable(f"{cause}. No restart is left (max_restarts).{output}")
        traced = " One request was the cause, and has failed." if blame is Blame.REQUEST else ""
        when = f" in {wait:g} s" if wait else ""
        logger.warning("%s%s.%s Replacing the group%s.%s", replica.log_prefix, cause, traced, when, output)
        # A failure that follows another at once, or that comes in a new group's probe, may lie in a survivor.
        if uptime > 0 and not wait and blame is not Blame.GROUP and (survivors := replica.disband(failure)):
            logger.info("%sThese ranks keep their weights: %s.", replica.log_prefix, ", ".join(map(str, survivors)))
        else:
            replica.take_down()
        if not replica.stopping.wait(wait):
            replica.num_restarts += 1
