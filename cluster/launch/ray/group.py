"""A group of ranks as Ray actors, from their start to the end of their processes."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from dataclasses import replace
from threading import Event
from typing import Any, NamedTuple, TypeVar

import ray
from ray.exceptions import RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from shardstep.cluster.api.errors import ShardstepError, describe
from shardstep.cluster.launch.interface import GroupFailed, PlacementLost, RankLocation
from shardstep.cluster.launch.output import quote_output, read_last_lines
from shardstep.cluster.launch.processes import end_processes
from shardstep.cluster.launch.ray.actor import PROBES, RankActor
from shardstep.cluster.launch.ray.connection import Connection
from shardstep.cluster.launch.ray.demand import Demand
from shardstep.cluster.launch.ray.hosts import Host
from shardstep.cluster.launch.ray.internals import is_ray_worker
from shardstep.cluster.launch.ray.spares import Spares
from shardstep.cluster.launch.watchdog import Timeouts, Watchdog
from shardstep.cluster.models.node_copy import NodeCopy, WantedFiles, reading_from
from shardstep.engine.core.limits import CacheShape, Limits
from shardstep.engine.errors import Diverged, EngineError, GroupBroken
from shardstep.worker.changes import WeightsVersion
from shardstep.worker.config import GroupConfig, Inspection, RankPlacement, Ready, Rendezvous

logger = logging.getLogger(__name__)

T = TypeVar("T")

_BLAME_SECONDS = 0.5  # When a rank reports a broken peer, the wait for that peer's own error.
_DISCONNECT_SECONDS = 1.5  # When the socket to rank 0 closes, the wait for a rank's own error.
_SILENT_SECONDS = 1.0  # When a rank has not answered for this long, its node is checked, and again at this interval.
_EXIT_SECONDS = 30.0
_LEAVE_SECONDS = 5.0  # The wait for a rank to come out of its step, after another has died.
_OUTPUT_SECONDS = 10.0  # The wait for a task that reads a rank's output on another host.
_MAX_RANKS_QUOTED = 2
_MAX_CAUSE_LENGTH = 1500  # NCCL's errors end with their cause, and each backend that fails adds a sentence.
_SPARE_SECONDS = 2.0  # A spare starts this long after its group, so that it does not slow the first answers.


class Reservation(NamedTuple):
    connection: Connection
    placement: Any
    """Ray's placement group, with one bundle for each rank."""
    demand: Demand
    unreachable: dict[str, Host]
    spares: Spares


class Survivors(NamedTuple):
    actors: dict[int, Any]
    """By rank."""
    locations: list[RankLocation]
    """Those of the whole group that they were in."""


class RayGroup:
    """Implements `Group`. `environment` holds variables for the ranks' processes."""

    def __init__(
        self, reserved: Reservation, config: GroupConfig, environment: dict[str, str], stopping: Event, last: Survivors
    ) -> None:
        self._connection, self._placement, self._demand, self._unreachable, self._spares = reserved
        self._config, self._environment, self._stopping = config, environment, stopping
        self._disconnected, self._nodes_checked, self._spares_due = math.inf, 0.0, math.inf
        self._remote_raylets: dict[str, Host] = {}
        self._survivors, self._last_locations = last
        self._actors: list[Any] = [self._survivors.get(rank) for rank in range(config.tp)]
        self._locations = {rank: self._last_locations[rank] for rank in self._survivors}

    @property
    def locations(self) -> list[RankLocation]:
        return [location for _, location in sorted(self._locations.items())]

    def hand_over(self) -> "Survivors":
        """The ranks that `disband` has left are then no longer this group's."""
        survivors = Survivors(self._survivors, self.locations)
        self._actors = [None if rank in self._survivors else actor for rank, actor in enumerate(self._actors)]
        self.remove()
        return survivors

    def start(self, timeouts: Timeouts) -> list[RankLocation]:
        self._watchdog = Watchdog(self._probe, self._config.tp, timeouts)
        actor_class = _make_remote(RankActor)
        resources = {f"num_{kind.lower()}s": amount for kind, amount in self._demand.bundle.items()}
        gpus = {rank: location.gpu for rank, location in self._locations.items()}
        for rank in range(self._config.tp):
            if rank in self._survivors:
                continue
            if spare := self._spares.take(rank):
                self._actors[rank], gpus[rank] = spare
            else:
                bundle = PlacementGroupSchedulingStrategy(self._placement, placement_group_bundle_index=rank)
                self._actors[rank] = self._call(actor_class.options(scheduling_strategy=bundle, **resources).remote)
        answers = [self._send(each.locate, self._environment, gpus.get(rank)) for rank, each in enumerate(self._actors)]
        try:
            self._await(answers, "starting", self._check_placement)
        finally:  # After a failure, `remove` must still end the ranks that did answer.
            answered = ((rank, answer) for rank, answer in enumerate(answers) if answer.done())
            self._locations |= {rank: answer.result() for rank, answer in answered if not answer.exception()}
        if any(
            _list_neighbours(self.locations, r) != _list_neighbours(self._last_locations, r) for r in self._survivors
        ):
            raise PlacementLost  # A survivor cannot change its cores or the GPUs that it sees.
        return self.locations

    def inspect(self, timeouts: Timeouts) -> list[Inspection]:
        self._watchdog = Watchdog(self._probe, self._config.tp, timeouts)
        self._rendezvous = self._assign_ranks()
        return self._await([self._send(actor.inspect) for actor in self._actors], "loading")

    def find_weights(self, wanted: WantedFiles, timeouts: Timeouts) -> list[NodeCopy]:
        self._watchdog = Watchdog(self._probe, self._config.tp, timeouts)
        return self._await([self._send(actor.find_weights, wanted) for actor in self._actors], "fetching the model")

    def load(
        self, copies: Sequence[NodeCopy], limits: Limits, weights: WeightsVersion, timeouts: Timeouts
    ) -> CacheShape:
        """Returns the cache that all the ranks have room for."""
        self._watchdog = Watchdog(self._probe, self._config.tp, timeouts)
        shared, answers = replace(self._config, limits=limits, weights=weights), []
        for rank, (actor, copy) in enumerate(zip(self._actors, copies, strict=True)):
            config = replace(shared, vocabulary=None if rank else shared.vocabulary)
            answers.append(self._send(actor.load, reading_from(config, copy), self._rendezvous))
        shape: CacheShape = self._await(answers, "loading")[0]
        return shape

    def warm_up(self, shape: CacheShape, timeouts: Timeouts) -> tuple[Rendezvous, list[Ready]]:
        self._watchdog = Watchdog(self._probe, self._config.tp, timeouts)
        return self._rendezvous, self._await([self._send(actor.warm_up, shape) for actor in self._actors], "loading")

    def run(self) -> list[int]:
        """Steps until every rank has stopped, and returns each one's last step. If one fails, this raises at once."""
        self._watchdog = Watchdog(self._probe, self._config.tp, Timeouts(self._config.stall_timeout, math.inf))
        if is_ray_worker():
            # Ray does not let a worker exit while a call of its own is pending, and `run` lasts as long as the pool.
            calls = self._await([self._send(actor.run_as_own_call) for actor in self._actors], "running")
            runs = [self._call(call.future) for (call,) in calls]
        else:
            runs = [self._send(actor.run) for actor in self._actors]
        self._spares_due = time.monotonic() + _SPARE_SECONDS
        return self._await(runs, "running", self._tend)

    def note_progress(self) -> None:
        self._watchdog.note_progress()

    def note_disconnect(self) -> None:
        """The socket to rank 0 has closed. If its node is lost, that shows many seconds before Ray says so."""
        self._disconnected = time.monotonic()

    def last_output(self, failed_rank: int | None) -> str:
        """What the ranks printed last, as lines to add to a message. The rank that failed comes first."""
        outputs: dict[int, Future[list[str]]] = {}
        for rank, location in self._locations.items():
            if location.process.is_within_reach:
                outputs[rank] = Future()
                outputs[rank].set_result(read_last_lines(location.output))
            elif reading := self._run_on_node(location.node, read_last_lines, location.output):
                outputs[rank] = reading
        done, _ = wait(outputs.values(), _OUTPUT_SECONDS)
        ranks = [rank for rank, output in outputs.items() if output in done and not output.exception()]
        ranks.sort(key=lambda rank: rank != failed_rank)
        quotes = [quote_output(rank, lines) for rank in ranks if (lines := outputs[rank].result())]
        return "".join(quotes[:_MAX_RANKS_QUOTED])

    def disband(self, failed_rank: int | None) -> list[int]:
        """The failed rank is ended first, since that frees the ranks that wait for it over gloo."""
        others, self._survivors = [rank for rank in self._locations if rank != failed_rank], {}
        # A lost node closes no socket, so the ranks that wait for it would stay where they are.
        if failed_rank is not None and others and not self._is_lost(self._locations[failed_rank].node):
            self._end_ranks([failed_rank])
            answers = self._connection.try_call(lambda: {rank: self._ask_to_leave(rank) for rank in others}) or {}
            done, _ = wait([each for both in answers.values() for each in both], _LEAVE_SECONDS)
            for rank, both in answers.items():
                if all(each in done and not each.exception() for each in both) and both[1].result():
                    self._survivors[rank] = self._actors[rank]
        self._end_ranks([rank for rank in self._locations if rank not in self._survivors])
        return list(self._survivors)

    def remove(self) -> None:
        self._survivors = {}
        self._end_ranks(range(len(self._actors)))

    def _ask_to_leave(self, rank: int) -> "tuple[Future[Any], Future[Any]]":
        actor = self._actors[rank]
        return actor.interrupt.options(concurrency_group=PROBES).remote().future(), actor.leave_group.remote().future()

    def _end_ranks(self, ranks: Iterable[int]) -> None:
        """Returns when the processes have gone, so that their memory is free for the next."""
        actors = {rank: self._actors[rank] for rank in ranks if self._actors[rank]}
        if not actors:
            return
        self._actors = [None if rank in actors else actor for rank, actor in enumerate(self._actors)]
        locations = [location for rank, location in self._locations.items() if rank in actors]
        have_gone = end_processes([each.process for each in locations], _EXIT_SECONDS)
        self._connection.try_call(lambda: [ray.kill(actor) for actor in actors.values()])
        have_gone &= self._end_remote_processes(locations)
        if not have_gone:
            logger.warning("A rank's process was still there %g s after it was killed.", _EXIT_SECONDS)

    def _assign_ranks(self) -> Rendezvous:
        """Tells each rank its place in the group. Returns where rank 0 listens."""
        locations, demand, config = self.locations, self._demand, replace(self._config, vocabulary=None)
        nodes = {node["NodeID"]: node for node in self._call(ray.nodes) if node["Alive"]}
        if any(each.node not in nodes for each in locations):
            raise PlacementLost
        remote = {each.node for each in locations if not each.process.is_within_reach}
        self._remote_raylets = {node: Host.of(nodes[node]) for node in remote}
        answers = []
        for rank, (actor, location) in enumerate(zip(self._actors, locations, strict=True)):
            neighbours = tuple(index for index, other in enumerate(locations) if other.node == location.node)
            gpus = [locations[other].gpu for other in neighbours] if demand.on_gpus else []
            node, gpu = nodes[location.node]["Resources"], neighbours.index(rank) if gpus else None
            share = demand.share_of_memory(node, len(neighbours))
            cores = demand.count_cores(node)
            placement = RankPlacement(rank, location.host, neighbours, cores, gpu, share, tuple(self._survivors))
            answers.append(self._send(actor.assign, config, placement, gpus, demand.has_own_cores(node)))
        rendezvous: Rendezvous = self._await(answers, "starting")[0]
        return rendezvous

    def _end_remote_processes(self, locations: Sequence[RankLocation]) -> bool:
        """Ends the ranks on other hosts with a task on each one's node, unless that node is lost too."""
        remote = [each for each in locations if not each.process.is_within_reach]
        by_node = {each.node: [other.process for other in remote if other.node == each.node] for each in remote}
        # Without Ray, nothing can be done. A rank ends by itself when its raylet or its driver has gone.
        endings = [self._run_on_node(node, end_processes, own, _EXIT_SECONDS) for node, own in by_node.items()]
        done, pending = wait([ending for ending in endings if ending], _EXIT_SECONDS)
        return not pending and all(ending.exception() or ending.result() for ending in done)

    def _run_on_node(self, node: str, function: Callable[..., T], *arguments: object) -> "Future[T] | None":
        """Returns None if that node or Ray is lost."""
        if self._is_lost(node):
            return None
        on_node = NodeAffinitySchedulingStrategy(node, soft=False)
        task: Any = ray.remote(num_cpus=0, max_retries=0)(function)
        return self._connection.try_call(lambda: task.options(scheduling_strategy=on_node).remote(*arguments).future())

    def _check_placement(self) -> None:
        if self._call(lambda: ray.util.placement_group_table(self._placement))["state"] != "CREATED":
            raise PlacementLost

    def _tend(self) -> None:
        if time.monotonic() > self._spares_due:
            self._spares_due = math.inf
            self._spares.fill(_make_remote(RankActor), self.locations)
        if time.monotonic() - self._disconnected > _DISCONNECT_SECONDS:
            raise GroupFailed("The connection to rank 0 was lost: its process or its node has gone.", 0)

    def _check_nodes(self) -> None:
        if time.monotonic() - self._nodes_checked > _SILENT_SECONDS:
            self._nodes_checked = time.monotonic()
            for rank in self._watchdog.silent(_SILENT_SECONDS) if self._remote_raylets else ():
                if self._is_lost((location := self.locations[rank]).node):
                    raise GroupFailed(f"The node of rank {rank}, {location.host}, cannot be reached.")

    def _is_lost(self, node: str) -> bool:
        if node not in self._unreachable and (raylet := self._remote_raylets.get(node)) and not raylet.answers():
            self._unreachable[node] = raylet
        return node in self._unreachable

    def _probe(self, rank: int) -> "Future[int]":
        return self._send(self._actors[rank].progress.options(concurrency_group=PROBES))

    def _send(self, method: Any, *arguments: object) -> "Future[Any]":
        future: Future[Any] = self._call(lambda: method.remote(*arguments).future())
        return future

    def _call(self, function: Callable[[], Any]) -> Any:
        return self._connection.call(function, self._stopping)

    def _await(self, futures: "list[Future[Any]]", doing: str, check: Callable[[], None] = lambda: None) -> list[Any]:
        """Each rank's answer. When one rank fails, its peers fail too, and the error raised is that of the first.

        This waits on futures, because after a `ray.shutdown` by the user, `ray.wait` would hang or start a new Ray.
        """
        pending, peer_error, deadline = set(futures), None, math.inf
        while pending and time.monotonic() < deadline and self._connection.check(self._stopping):
            if stall := self._watchdog.poll():
                raise GroupFailed(f"{stall} while {doing}.", min(self._watchdog.silent(0), default=None))
            if peer_error is None:
                check()
                self._check_nodes()
            done, pending = wait(pending, self._watchdog.poll_seconds, FIRST_EXCEPTION)
            for future in done:
                if error := future.exception():
                    self._connection.check()
                    if doing == "starting":
                        check()
                    rank = futures.index(future)
                    cause = getattr(error, "cause", None)
                    failure = GroupFailed(_explain(rank, doing, error), None if isinstance(cause, Diverged) else rank)
                    if not isinstance(cause, GroupBroken):
                        raise failure
                    if peer_error is None:
                        peer_error, deadline = failure, time.monotonic() + _BLAME_SECONDS
        if peer_error:
            raise peer_error
        return [future.result() for future in futures]


def _make_remote(actor_class: type) -> Any:
    return ray.remote(concurrency_groups={PROBES: 1})(actor_class)  # type: ignore[call-overload]


def _list_neighbours(locations: Sequence[RankLocation], rank: int) -> list[tuple[int, str | None]]:
    """Each rank on that rank's node, with its GPU."""
    return [(other, each.gpu) for other, each in enumerate(locations) if each.node == locations[rank].node]


def _explain(rank: int, doing: str, error: BaseException) -> str:
    logger.debug("Rank %d failed.", rank, exc_info=error)
    if getattr(error, "actor_init_failed", False):
        cause = str(error).strip().splitlines()[-1]
        return f"Rank {rank} could not start. Its node needs the driver's Shardstep and Python: {cause}"
    if not isinstance(error, RayTaskError):
        return f"Rank {rank} died while {doing}: its process was killed, crashed, ran out of memory or lost its node."
    is_explained = isinstance(error.cause, EngineError | ShardstepError) or not str(error.cause)
    kind = "" if is_explained else f"{type(error.cause).__name__}: "
    return f"Rank {rank} failed while {doing}: {kind}{describe(error.cause, _MAX_CAUSE_LENGTH)}"
