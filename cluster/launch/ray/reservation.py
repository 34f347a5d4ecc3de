"""Room on the Ray cluster for a group. It is kept across restarts, so that no other job can take it meanwhile."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from shardstep.cluster.api.errors import Unavailable, describe
from shardstep.cluster.launch.faults import Stopping
from shardstep.cluster.launch.ray.connection import Connection
from shardstep.cluster.launch.ray.demand import Demand
from shardstep.cluster.launch.ray.hosts import Host
from shardstep.cluster.launch.ray.internals import available_resources
from shardstep.cluster.launch.ray.keeper import start_keeper

logger = logging.getLogger(__name__)

T = TypeVar("T")

_POLL_SECONDS = 0.25
_QUIET_SECONDS = 3.0
_SETTLING_SECONDS = 3.0  # Ray may take this long to grant a request, during which the room already counts as taken.


def free_resources() -> list[dict[str, float]]:
    """For each node."""
    return available_resources()


class Reservation:
    """Ray's PACK may spread a group that one node could hold, so that is asked for only while no node can."""

    def __init__(self, connection: Connection, demand: Demand, stopping: threading.Event) -> None:
        self.connection, self.demand = connection, demand
        self.is_waiting = False
        self.lost_hosts: dict[str, Host] = {}
        """By node. Room on them is no room, though Ray may not know that yet."""
        self._stopping = stopping
        self._placement: Any = None
        self._strategy, self._asked = "", 0.0

    @property
    def is_held(self) -> bool:
        """False from the moment when Ray knows that one of its nodes is lost."""
        return bool(self._describe()["state"] == "CREATED")

    def wait(self, timeout: float, can_do_without: Callable[[], bool], on_wait: Callable[[], object]) -> None:
        """Before each start. The timeout runs only while the pool cannot do without this group."""
        began = needed_since = time.monotonic()
        has_warned = False
        while not (self._placement and self._is_ready() and self._is_reachable()):
            if self._placement and not self.is_waiting:
                self.is_waiting = True
                on_wait()
            now, is_spare = time.monotonic(), can_do_without()
            needed_since = now if is_spare else needed_since
            if self._placement and now - needed_since > timeout:
                raise Unavailable(f"The Ray cluster had no room within {timeout:g} s: {self._shortfall()}")
            if now - began > _QUIET_SECONDS and not has_warned:
                how = "A replica is waiting" if is_spare else f"Waiting up to {timeout:g} s"
                logger.warning("%s for room on the Ray cluster: %s", how, self._shortfall())
                has_warned = True
            self._ask()
        self.is_waiting = False

    def actor_options(self, rank: int) -> dict[str, Any]:
        return {
            "num_cpus": self.demand.bundle["CPU"],
            "num_gpus": self.demand.bundle.get("GPU", 0),
            "scheduling_strategy": PlacementGroupSchedulingStrategy(self._placement, placement_group_bundle_index=rank),
        }

    def release(self) -> None:
        if self._placement is not None:
            self.connection.try_call(partial(ray.util.remove_placement_group, self._placement))
        self._placement = None

    def _ask(self) -> None:
        """A request stays open while there is no room, since that is what an autoscaler goes by."""
        fits_a_node = any(self.demand.count_ranks(node) >= self.demand.tp for node in self._call(free_resources))
        strategy = "STRICT_PACK" if fits_a_node else "PACK"
        is_outdated = strategy != self._strategy and time.monotonic() - self._asked > _SETTLING_SECONDS
        if self._placement is None or (is_outdated and not self.is_held):
            self.release()
            bundles = [self.demand.bundle] * self.demand.tp
            # Not broken off when the pool stops: a placement group whose handle is dropped would stay reserved.
            self._placement = self.connection.call(partial(ray.util.placement_group, bundles, strategy))
            self.connection.call(partial(start_keeper, self._placement))
            self._strategy, self._asked = strategy, time.monotonic()

    def _is_ready(self) -> bool:
        try:
            return bool(self._call(partial(self._placement.wait, _POLL_SECONDS)))
        except (Unavailable, Stopping):
            raise
        except Exception as error:  # Ray raises no narrower kind.
            self.connection.check_own_node(self._stopping)
            raise Unavailable(
                f"Ray has removed the pool's placement group, so no rank can start. Open a new pool. "
                f"({describe(error)})"
            ) from error

    def _is_reachable(self) -> bool:
        if self.lost_hosts:
            nodes = self._describe()["bundles_to_node_id"].values()
            self.lost_hosts = {
                node: host for node, host in self.lost_hosts.items() if node in nodes and not host.answers()
            }
        if self.lost_hosts:
            self._stopping.wait(_POLL_SECONDS)
        return not self.lost_hosts

    def _shortfall(self) -> str:
        alive = {node["NodeID"] for node in self._call(ray.nodes) if node["Alive"]} if self.lost_hosts else ()
        silent = (host.address for node, host in self.lost_hosts.items() if node in alive)
        return self.demand.explain(self._call(free_resources), self._call(ray.cluster_resources)) + "".join(
            f" Ray still counts {address}, which cannot be reached." for address in silent
        )

    def _describe(self) -> Any:
        return self._call(partial(ray.util.placement_group_table, self._placement))

    def _call(self, function: Callable[[], T]) -> T:
        return self.connection.call(function, self._stopping)
