"""One replica's placement group on Ray. It is kept across restarts, so that no other job takes the room meanwhile."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import ray

from shardstep.cluster.api.errors import ShardstepError, Unavailable, describe
from shardstep.cluster.launch.interface import GroupFailed, Stopping
from shardstep.cluster.launch.ray.demand import Demand
from shardstep.cluster.launch.ray.group import RayGroup, Reservation, Survivors
from shardstep.cluster.launch.ray.hosts import Host
from shardstep.cluster.launch.ray.internals import available_resources
from shardstep.cluster.launch.ray.keeper import start_keeper
from shardstep.cluster.launch.ray.runtime import Runtime
from shardstep.cluster.launch.ray.spares import Spares
from shardstep.worker.config import GroupConfig

logger = logging.getLogger(__name__)

T = TypeVar("T")

_POLL_SECONDS = 0.25
_QUIET_SECONDS = 3.0
_SETTLING_SECONDS = 3.0  # Ray may take this long to grant a request, during which the room already counts as taken.


class RayLauncher:
    """Implements `Launcher`. Once `stopping` is set, whatever waits raises `Stopping`."""

    def __init__(self, runtime: Runtime, demand: Demand, timeout: float, stopping: threading.Event) -> None:
        self.is_local, self.is_waiting = runtime.is_embedded, False
        self._runtime, self._demand, self._timeout, self._stopping = runtime, demand, timeout, stopping
        self._connection, self._environment = runtime.connect(), runtime.actor_environment
        self._unreachable: dict[str, Host] = {}
        """Nodes that no longer answer, though Ray may still count them. Groups add to it."""
        self._placement: Any = None
        self._group: RayGroup | None = None
        self._spares: Spares | None = None
        self._strategy, self._asked = "", 0.0

    def reconnect(self) -> bool:
        """Moves to a new embedded Ray if the last one has died. The first replica to ask, of any pool, starts it."""
        if not (self.is_local and self._connection.is_lost):
            return False
        try:
            self._connection, self._placement = self._runtime.connect(), None
        except ShardstepError as error:
            raise GroupFailed(str(error)) from error
        return True

    def reserve(self, can_do_without: Callable[[], bool], on_wait: Callable[[], object]) -> None:
        """Waits for room for a group. The timeout runs only while the pool cannot do without this replica."""
        began = needed_since = time.monotonic()
        has_warned = False
        while not (self._placement and self._is_ready() and self._is_reachable()):
            if self._placement and not self.is_waiting:
                self.is_waiting = True
                on_wait()
            now, is_spare = time.monotonic(), can_do_without()
            needed_since = now if is_spare else needed_since
            if self._placement and now - needed_since > self._timeout:
                raise Unavailable(f"The Ray cluster had no room within {self._timeout:g} s: {self._shortfall()}")
            if now - began > _QUIET_SECONDS and not has_warned:
                how = "A replica is waiting" if is_spare else f"Waiting up to {self._timeout:g} s"
                logger.warning("%s for room on the Ray cluster: %s", how, self._shortfall())
                has_warned = True
            self._request()
        self.is_waiting = False

    def new_group(self, config: GroupConfig) -> RayGroup:
        assert self._spares
        reserved = Reservation(self._connection, self._placement, self._demand, self._unreachable, self._spares)
        survivors = self._group.hand_over() if self._group else Survivors({}, [])
        self._group = RayGroup(reserved, config, self._environment, self._stopping, survivors)
        return self._group

    def release(self) -> None:
        """Whatever still runs in the placement group ends with it."""
        if self._group:
            self._group.remove()
        if self._spares:
            self._spares.close()
        if self._placement is not None:
            self._connection.try_call(partial(ray.util.remove_placement_group, self._placement))
        self._placement = None

    def _request(self) -> None:
        """A request stays open while there is no room, since that is what an autoscaler goes by."""
        # Ray's PACK may spread a group that one node could hold, so it is asked for only while no node can.
        fits_a_node = any(self._demand.count_ranks(node) >= self._demand.tp for node in self._call(available_resources))
        strategy = "STRICT_PACK" if fits_a_node else "PACK"
        is_outdated = strategy != self._strategy and time.monotonic() - self._asked > _SETTLING_SECONDS
        if self._placement is None or (is_outdated and self._describe()["state"] != "CREATED"):
            self.release()
            bundles = [self._demand.bundle] * self._demand.tp
            # Not broken off when the pool stops: a placement group whose handle is dropped would stay reserved.
            self._placement = self._connection.call(partial(ray.util.placement_group, bundles, strategy))
            self._spares = Spares(self._connection, self._placement)
            self._connection.call(partial(start_keeper, self._placement))
            self._strategy, self._asked = strategy, time.monotonic()

    def _is_ready(self) -> bool:
        try:
            return bool(self._call(partial(self._placement.wait, _POLL_SECONDS)))
        except (Unavailable, Stopping):
            raise
        except Exception as error:  # Ray raises no narrower kind.
            self._connection.check_own_node(self._stopping)
            raise Unavailable(
                f"Ray has removed the pool's placement group, so no rank can start. Open a new pool. "
                f"({describe(error)})"
            ) from error

    def _is_reachable(self) -> bool:
        if self._unreachable:
            nodes = self._describe()["bundles_to_node_id"].values()
            self._unreachable = {
                node: raylet for node, raylet in self._unreachable.items() if node in nodes and not raylet.answers()
            }
        if self._unreachable:
            self._stopping.wait(_POLL_SECONDS)
        return not self._unreachable

    def _shortfall(self) -> str:
        alive = {node["NodeID"] for node in self._call(ray.nodes) if node["Alive"]} if self._unreachable else ()
        silent = (raylet.address for node, raylet in self._unreachable.items() if node in alive)
        return self._demand.explain(self._call(available_resources), self._call(ray.cluster_resources)) + "".join(
            f" Ray still counts {address}, which cannot be reached." for address in silent
        )

    def _describe(self) -> Any:
        return self._call(partial(ray.util.placement_group_table, self._placement))

    def _call(self, function: Callable[[], T]) -> T:
        return self._connection.call(function, self._stopping)
