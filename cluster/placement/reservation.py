"""Room on the Ray cluster for a group. It is kept across restarts, so that no other job can take it meanwhile."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from shardstep.cluster.api.errors import Unavailable, describe
from shardstep.cluster.placement.demand import Demand
from shardstep.cluster.placement.faults import check_wanted
from shardstep.cluster.placement.hosts import Host

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_QUIET_SECONDS = 3.0
_SETTLING_SECONDS = 3.0  # Ray may take this long to grant a request, during which the room already counts as taken.


def free_resources() -> list[dict[str, float]]:
    """For each node."""
    return list(available_resources_per_node().values())


class Reservation:
    """Ray's PACK may spread a group that one node could hold, so that is asked for only while no node can."""

    def __init__(self, demand: Demand, stopping: threading.Event) -> None:
        self.demand = demand
        self.is_waiting = False
        self.lost_hosts: dict[str, Host] = {}
        """By node. Room on them is no room, though Ray may not know that yet."""
        self._stopping = stopping
        self._placement: Any = None
        self._strategy, self._asked = "", 0.0

    @property
    def is_held(self) -> bool:
        """False from the moment when Ray knows that one of its nodes is lost."""
        return bool(ray.util.placement_group_table(self._placement)["state"] == "CREATED")

    def wait(self, timeout: float, can_do_without: Callable[[], bool], on_wait: Callable[[], object]) -> None:
        """Before each start. The timeout runs only while the pool cannot do without this group."""
        began = needed_since = time.monotonic()
        has_warned = False
        while check_wanted(self._stopping) and not (self._placement and self._is_ready() and self._is_reachable()):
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
        if self._placement is not None and ray.is_initialized():
            with suppress(RayError):
                ray.util.remove_placement_group(self._placement)
        self._placement = None

    def _ask(self) -> None:
        """A request stays open while there is no room, since that is what an autoscaler goes by."""
        fits_a_node = any(self.demand.count_ranks(node) >= self.demand.tp for node in free_resources())
        strategy = "STRICT_PACK" if fits_a_node else "PACK"
        is_outdated = strategy != self._strategy and time.monotonic() - self._asked > _SETTLING_SECONDS
        if self._placement is None or (is_outdated and not self.is_held):
            self.release()
            self._placement = ray.util.placement_group([self.demand.bundle] * self.demand.tp, strategy)
            self._strategy, self._asked = strategy, time.monotonic()

    def _is_ready(self) -> bool:
        try:
            return bool(self._placement.wait(_POLL_SECONDS))
        except Exception as error:  # Ray raises no narrower kind.
            raise Unavailable(
                f"Ray has removed the pool's placement group, as it does when the driver's own node fails, so no rank "
                f"can start. Open a new pool. ({describe(error)})"
            ) from error

    def _is_reachable(self) -> bool:
        if self.lost_hosts:
            nodes = ray.util.placement_group_table(self._placement)["bundles_to_node_id"].values()
            self.lost_hosts = {
                node: host for node, host in self.lost_hosts.items() if node in nodes and not host.answers()
            }
        if self.lost_hosts:
            self._stopping.wait(_POLL_SECONDS)
        return not self.lost_hosts

    def _shortfall(self) -> str:
        alive = {node["NodeID"] for node in ray.nodes() if node["Alive"]} if self.lost_hosts else ()
        silent = (host.address for node, host in self.lost_hosts.items() if node in alive)
        return self.demand.explain(free_resources(), ray.cluster_resources()) + "".join(
            f" Ray still counts {address}, which cannot be reached." for address in silent
        )
