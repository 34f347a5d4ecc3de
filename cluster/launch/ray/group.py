"""A group of ranks as Ray actors, from their start to the end of their processes."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from dataclasses import replace
from threading import Event
from typing import Any

import ray
from ray.exceptions import RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shardstep.cluster.api.errors import ShardstepError, describe
from shardstep.cluster.launch.faults import GroupFailed, RoomLost
from shardstep.cluster.launch.processes import end_processes
from shardstep.cluster.launch.ray.actor import Place, RankActor
from shardstep.cluster.launch.ray.hosts import Host
from shardstep.cluster.launch.ray.internals import is_ray_worker
from shardstep.cluster.launch.ray.reservation import Reservation
from shardstep.cluster.launch.watch import Patience, Watch
from shardstep.cluster.models.node_copy import NodeCopy, WantedFiles, reading_from
from shardstep.engine.errors import EngineError, GroupBroken
from shardstep.worker.config import GroupConfig, RankPlacement, Ready, Rendezvous

logger = logging.getLogger(__name__)

_BLAME_SECONDS = 0.5  # How long a rank's complaint about another waits for that one's own error.
_HANG_UP_SECONDS = 1.5  # The same, for a closed socket.
_SILENT_SECONDS = 1.0  # After this, and then this often, the host of a rank that does not answer is tried.
_EXIT_SECONDS = 30.0
_PROBES = "probes"  # A second thread in each actor, which answers while the first loads or steps.


class Group:
    def __init__(self, reservation: Reservation, config: GroupConfig, stopping: Event) -> None:
        self.places: list[Place] = []
        self.ready: list[Ready] = []
        self._reservation, self._config, self._stopping = reservation, config, stopping
        self._hung_up, self._hosts_tried = math.inf, 0.0
        self._hosts: dict[str, Host] = {}
        self._connection = reservation.connection
        self._actors: list[Any] = []

    def allow(self, patience: Patience) -> None:
        """For what is called next."""
        self.watch = Watch(self._probe, self._config.tp, patience)

    def locate(self, environment: dict[str, str]) -> None:
        """Start the actors, and learn where each one is."""
        actor_class = ray.remote(concurrency_groups={_PROBES: 1})(RankActor)  # type: ignore[call-overload]
        for rank in range(self._config.tp):
            create = actor_class.options(**self._reservation.actor_options(rank)).remote
            self._actors.append(self._connection.call(create, self._stopping))
        answers = [self._send(actor.locate, environment) for actor in self._actors]
        try:
            self._await(answers, "starting", self._check_room)
        finally:  # Those that did answer must be ended too.
            self.places = [answer.result() for answer in answers if answer.done() and not answer.exception()]

    def find_weights(self, wanted: WantedFiles) -> list[NodeCopy]:
        finding = [self._send(actor.find_weights, wanted) for actor in self._actors]
        return self._await(finding, "fetching the model")

    def seat(self, copies: Sequence[NodeCopy]) -> Rendezvous:
        """Tell each rank its place in the group, and where its node has the weights. Returns where rank 0 waits."""
        places, demand = self.places, self._reservation.demand
        nodes = {node["NodeID"]: node for node in self._connection.call(ray.nodes, self._stopping) if node["Alive"]}
        if any(place.node not in nodes for place in places):
            raise RoomLost
        self._hosts = {place.node: Host.of(nodes[place.node]) for place in places if not place.process.is_within_reach}
        seating = []
        for rank, (actor, place) in enumerate(zip(self._actors, places, strict=True)):
            neighbours = tuple(index for index, other in enumerate(places) if other.node == place.node)
            gpus = [places[other].gpu for other in neighbours] if demand.on_gpus else []
            node, gpu = nodes[place.node]["Resources"], neighbours.index(rank) if gpus else None
            share = demand.share_of_memory(node, len(neighbours))
            seat = RankPlacement(rank, place.host, neighbours, demand.count_cores(node), gpu, share)
            config = reading_from(replace(self._config, vocabulary=None) if rank else self._config, copies[rank])
            seating.append(self._send(actor.seat, config, seat, gpus, demand.has_own_cores(node)))
        rendezvous: Rendezvous = self._await(seating, "starting")[0]
        return rendezvous

    def load(self, rendezvous: Rendezvous) -> None:
        self.ready = self._await([self._send(actor.load, rendezvous) for actor in self._actors], "loading")

    def run(self) -> list[int]:
        """Step until every rank has stopped, and return each one's last step. If one fails, this raises at once."""
        self.allow(Patience(self._config.stall_timeout, math.inf))
        if is_ray_worker():
            # Ray does not let a worker exit while a call of its own is pending, and `run` lasts as long as the pool.
            calls = self._await([self._send(actor.run_as_own_call) for actor in self._actors], "running")
            runs = [self._connection.call(call.future, self._stopping) for (call,) in calls]
        else:
            runs = [self._send(actor.run) for actor in self._actors]
        return self._await(runs, "running", self._check_line)

    def note_hang_up(self) -> None:
        """The socket to rank 0 has closed. If its node is lost, that shows many seconds before Ray says so."""
        self._hung_up = time.monotonic()

    def remove(self) -> None:
        """Returns when the processes have gone, so that their memory is free for the next."""
        actors, self._actors = self._actors, []
        if not actors:
            return
        have_gone = end_processes([place.process for place in self.places], _EXIT_SECONDS)
        self._connection.try_call(lambda: [ray.kill(actor) for actor in actors])
        have_gone &= self._end_distant_processes()
        if not have_gone:
            logger.warning("A rank's process was still there %g s after it was killed.", _EXIT_SECONDS)

    def _end_distant_processes(self) -> bool:
        """By a task on each one's node, unless that is lost too."""
        distant = [place for place in self.places if not place.process.is_within_reach]
        nodes = [node for node in {place.node for place in distant} if not self._is_lost(node)]
        task: Any = ray.remote(num_cpus=0, max_retries=0)(end_processes)

        def end_on(node: str) -> Any:
            on_node = task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False))
            return on_node.remote([place.process for place in distant if place.node == node], _EXIT_SECONDS).future()

        # Without Ray, nothing can be done. A rank ends by itself when its raylet or its driver has gone.
        endings = self._connection.try_call(lambda: [end_on(node) for node in nodes]) or []
        done, pending = wait(endings, _EXIT_SECONDS)
        return not pending and all(ending.exception() or ending.result() for ending in done)

    def _check_room(self) -> None:
        if not self._reservation.is_held:
            raise RoomLost

    def _check_line(self) -> None:
        if time.monotonic() - self._hung_up > _HANG_UP_SECONDS:
            raise GroupFailed("The connection to rank 0 was lost: its process or its node has gone.")

    def _check_hosts(self) -> None:
        if time.monotonic() - self._hosts_tried > _SILENT_SECONDS:
            self._hosts_tried = time.monotonic()
            for rank in self.watch.silent(_SILENT_SECONDS) if self._hosts else ():
                if self._is_lost((place := self.places[rank]).node):
                    raise GroupFailed(f"The node of rank {rank}, {place.host}, cannot be reached.")

    def _is_lost(self, node: str) -> bool:
        lost = self._reservation.lost_hosts
        if node not in lost and node in self._hosts and not self._hosts[node].answers():
            lost[node] = self._hosts[node]
        return node in lost

    def _probe(self, rank: int) -> "Future[int]":
        return self._send(self._actors[rank].progress.options(concurrency_group=_PROBES))

    def _send(self, method: Any, *arguments: object) -> "Future[Any]":
        future: Future[Any] = self._connection.call(lambda: method.remote(*arguments).future(), self._stopping)
        return future

    def _await(self, futures: "list[Future[Any]]", doing: str, check: Callable[[], None] = lambda: None) -> list[Any]:
        """Each rank's answer. Of several failures, the one reported is the cause, not the others' noticing it.

        Futures, not `ray.wait`: if the user shuts Ray down, that would hang, or start a new Ray without our settings.
        """
        pending, echo, deadline = set(futures), None, math.inf
        while pending and time.monotonic() < deadline and self._connection.check(self._stopping):
            if stall := self.watch.poll():
                raise GroupFailed(f"{stall} while {doing}.")
            if echo is None:
                check()
                self._check_hosts()
            done, pending = wait(pending, self.watch.poll_seconds, FIRST_EXCEPTION)
            for future in done:
                if error := future.exception():
                    self._connection.check()
                    if doing == "starting":
                        check()
                    failure = _explain(futures.index(future), doing, error)
                    if not isinstance(getattr(error, "cause", None), GroupBroken):
                        raise failure
                    if echo is None:
                        echo, deadline = failure, time.monotonic() + _BLAME_SECONDS
        if echo:
            raise echo
        return [future.result() for future in futures]


def _explain(rank: int, doing: str, error: BaseException) -> GroupFailed:
    logger.debug("Rank %d failed.", rank, exc_info=error)
    if getattr(error, "actor_init_failed", False):
        cause = str(error).strip().splitlines()[-1]
        return GroupFailed(f"Rank {rank} could not start. Its node needs the driver's Shardstep and Python: {cause}")
    if not isinstance(error, RayTaskError):
        return GroupFailed(
            f"Rank {rank} died while {doing}: its process was killed, ran out of memory or lost its node."
        )
    kind = (
        ""
        if isinstance(error.cause, EngineError | ShardstepError) or not str(error.cause)
        else f"{type(error.cause).__name__}: "
    )
    return GroupFailed(f"Rank {rank} failed while {doing}: {kind}{describe(error.cause)}")
