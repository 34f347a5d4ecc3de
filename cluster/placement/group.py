"""A group of ranks as Ray actors in one placement group."""

import logging
import time
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from shardstep.cluster.api.errors import ShardstepError, Unavailable, describe
from shardstep.cluster.placement.actor import RankActor
from shardstep.cluster.placement.runtime import Runtime
from shardstep.engine.errors import EngineError, GroupBroken
from shardstep.worker.config import GroupConfig, Ready, Rendezvous, Seat

logger = logging.getLogger(__name__)

# An embedded Ray has no one to share with, and there more ranks than cores must still be placed.
_EMBEDDED_CPUS = 0.001
_POLL_SECONDS = 0.25
_BLAME_SECONDS = 2.0


class Group:
    def __init__(self, runtime: Runtime, on_gpus: bool) -> None:
        self.nodes: list[str] = []
        self.ready: list[Ready] = []
        self.last_steps: list[int] = []
        self._runtime = runtime
        self._on_gpus = on_gpus
        self._placement: Any = None
        self._actors: list[Any] = []
        self._runs: list[Any] = []

    @property
    def is_exact(self) -> bool:
        return all(rank.is_exact and rank.kernels == self.ready[0].kernels for rank in self.ready)

    def place(self, tp: int, timeout: float) -> None:
        """Reserve room, and start the processes. They are not waited for."""
        cpus = _EMBEDDED_CPUS if self._runtime.is_embedded else 1
        bundle = {"CPU": cpus, "GPU": 1} if self._on_gpus else {"CPU": cpus}
        self._placement = ray.util.placement_group([bundle] * tp, strategy="PACK")
        deadline = time.monotonic() + timeout
        if not self._placement.wait(min(timeout, 3)):
            logger.warning("Waiting up to %g s for room on the Ray cluster: %s", timeout, self._shortfall(tp))
            while not self._placement.wait(_POLL_SECONDS):
                if time.monotonic() > deadline:
                    raise Unavailable(f"The Ray cluster had no room within {timeout:g} s: {self._shortfall(tp)}")
        actor_class: Any = ray.remote(RankActor)
        for rank in range(tp):
            strategy = PlacementGroupSchedulingStrategy(self._placement, placement_group_bundle_index=rank)
            shares = {"num_cpus": cpus, "num_gpus": bundle.get("GPU", 0)}
            self._actors.append(actor_class.options(**shares, scheduling_strategy=strategy).remote())

    def seat(self, config: GroupConfig) -> Rendezvous:
        """Tell each rank its place in the group. Returns where rank 0 waits."""
        environment = self._runtime.actor_environment
        places = self._gather([actor.locate.remote(environment) for actor in self._actors], "starting")
        self.nodes = [place.node for place in places]
        cores = {node["NodeID"]: int(node["Resources"].get("CPU", 1)) for node in ray.nodes()}
        seating = []
        for rank, (actor, place) in enumerate(zip(self._actors, places, strict=True)):
            neighbours = tuple(other for other, node in enumerate(self.nodes) if node == place.node)
            gpus = [places[other].gpu for other in neighbours] if self._on_gpus else []
            seat = Seat(rank, place.host, neighbours, cores[place.node], neighbours.index(rank) if gpus else None)
            seating.append(actor.seat.remote(config, seat, gpus))
        rendezvous: Rendezvous = self._gather(seating, "starting")[0]
        return rendezvous

    def start(self, config: GroupConfig) -> Rendezvous:
        """Load the model and begin to step. Returns where to connect to rank 0."""
        rendezvous = self.seat(config)
        self.ready = self._gather([actor.load.remote(rendezvous) for actor in self._actors], "loading")
        self._runs = [actor.run.remote() for actor in self._actors]
        self._run_futures = [run.future() for run in self._runs]
        return rendezvous

    def wait(self) -> None:
        """Until every rank has stopped. If one fails, this raises at once, naming it."""
        self.last_steps = self._await(self._run_futures, "running")

    def remove(self) -> None:
        if not ray.is_initialized():
            return
        for actor in self._actors:
            with suppress(RayError):
                ray.kill(actor)
        if self._placement is not None:
            with suppress(RayError):
                ray.util.remove_placement_group(self._placement)
        self._actors, self._placement = [], None

    def _shortfall(self, tp: int) -> str:
        free, total = ray.available_resources(), ray.cluster_resources()
        return " ".join(
            f"tp={tp} needs {tp} {kind}s, and {free.get(kind, 0):g} of {total.get(kind, 0):g} are free."
            for kind in (("GPU", "CPU") if self._on_gpus else ("CPU",))
        )

    def _gather(self, calls: list[Any], doing: str) -> list[Any]:
        return self._await([call.future() for call in calls], doing)

    def _await(self, futures: "list[Future[Any]]", doing: str) -> list[Any]:
        """Each rank's answer. Of several failures, the one reported is the cause, not the others' noticing it.

        Futures, not `ray.wait`: if the user shuts Ray down, that would hang, or start a new Ray without our settings.
        """
        pending, echo, deadline = set(futures), None, 0.0
        while pending and (echo is None or time.monotonic() < deadline):
            if not ray.is_initialized():
                raise Unavailable("Ray was shut down while the pool was open.")
            done, pending = wait(pending, _POLL_SECONDS, FIRST_EXCEPTION)
            for future in done:
                if error := future.exception():
                    failure = _explain(futures.index(future), doing, error)
                    if not isinstance(getattr(error, "cause", None), GroupBroken):
                        raise failure
                    if echo is None:
                        echo, deadline = failure, time.monotonic() + _BLAME_SECONDS
        if echo:
            raise echo
        return [future.result() for future in futures]


def _explain(rank: int, doing: str, error: BaseException) -> ShardstepError:
    logger.debug("Rank %d failed.", rank, exc_info=error)
    if not isinstance(error, RayTaskError):
        return Unavailable(
            f"Rank {rank} died while {doing}: its process was killed, ran out of memory or lost its node."
        )
    kind = "" if isinstance(error.cause, EngineError) else f"{type(error.cause).__name__}: "
    return Unavailable(f"Rank {rank} failed while {doing}: {kind}{describe(error.cause)}")
