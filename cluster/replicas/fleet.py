"""A pool's replicas together, each with a supervisor on a thread of its own."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial

from shardstep.cluster.api.errors import as_unavailable
from shardstep.cluster.dispatcher import Dispatcher
from shardstep.cluster.replicas.layout import PoolLayout
from shardstep.cluster.replicas.replica import Replica
from shardstep.cluster.replicas.supervisor import FleetState, Supervisor
from shardstep.worker.wire import Stop

logger = logging.getLogger(__name__)

_STRAGGLER_SECONDS = 2.0  # Replicas that start together are ready together, and the first requests should see them all.
_ABORT_SECONDS = 2.0  # How long the ranks get to finish their step before they are killed.


class Fleet:
    def __init__(self, layout: PoolLayout, max_restarts: int) -> None:
        self._state = FleetState()
        self.replicas = [Replica(index, layout) for index in range(layout.num_replicas)]
        self.sends = [replica.send for replica in self.replicas]
        self._supervisors = [
            Supervisor(replica, max_restarts, self._state, partial(self._others_have_room, replica))
            for replica in self.replicas
        ]
        self._threads: list[threading.Thread] = []

    @property
    def num_serving(self) -> int:
        return sum(each.is_serving for each in self._supervisors)

    @property
    def has_served(self) -> bool:
        return self._state.has_served

    @property
    def shown(self) -> list[Replica]:
        """The replicas that a status describes: those that serve or, if none does, all as they last were."""
        return [each.replica for each in self._supervisors if each.is_serving] or self.replicas

    @property
    def num_restarts(self) -> int:
        return sum(each.num_restarts for each in self._supervisors)

    def launch(self, dispatcher: Dispatcher, spawn: Callable[[str, Callable[[], None]], threading.Thread]) -> None:
        """`spawn` runs a function on a new thread with that name. The function raises if the pool cannot go on."""
        self._threads = [spawn("supervisor", partial(self._supervise, each, dispatcher)) for each in self._supervisors]

    def await_first_replica(self) -> None:
        """Returns when a replica serves, or after `stop`."""
        state, supervisors = self._state, self._supervisors
        with state.changed:
            state.changed.wait_for(lambda: state.has_served or state.is_stopped)
            state.changed.wait_for(
                lambda: state.is_stopped or all(each.is_serving or not each.has_room for each in supervisors),
                _STRAGGLER_SECONDS,
            )

    def stop(self, how: Stop) -> None:
        with self._state.changed:
            self._state.is_stopped = True
            for each in self._supervisors:
                each.replica.send(how)
                if not each.is_serving:
                    each.replica.stopping.set()
            self._state.changed.notify_all()

    def join(self) -> None:
        """Call it after `stop`. Returns when every process has gone."""
        deadline = time.monotonic() + _ABORT_SECONDS
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
        for replica in self.replicas:
            replica.stopping.set()
        for thread in self._threads:
            thread.join()

    def _supervise(self, supervisor: Supervisor, dispatcher: Dispatcher) -> None:
        """The pool fails with its last replica, or with any that fails before one has served."""
        try:
            supervisor.run(dispatcher)
        except Exception as error:
            if not self.has_served or all(each.has_given_up for each in self._supervisors):
                raise
            if not self._state.is_stopped:
                logger.error("%s%s The other replicas go on.", supervisor.replica.log_prefix, as_unavailable(error))

    def _others_have_room(self, replica: Replica) -> bool:
        return any(each.has_room for each in self._supervisors if each.replica is not replica)
