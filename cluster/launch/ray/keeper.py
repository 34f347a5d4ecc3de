"""Giving a placement group back when the Ray worker that reserved it ends.

Ray removes a placement group only when its whole job ends, even if an actor or a task made it. A pool that is opened
in one, and never closed, would hold its room until then. So a detached actor outlives the worker and removes it.
"""

import threading
import time
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shardstep.cluster.launch.processes import Process
from shardstep.cluster.launch.ray.internals import is_ray_worker

_POLL_SECONDS = 1.0


def start_keeper(placement: Any) -> None:
    """Does nothing in a job's driver, since Ray removes the placement group when that ends."""
    if not is_ray_worker():
        return
    node = ray.get_runtime_context().get_node_id()
    # If this node dies, and the keeper with it, Ray restarts the keeper on another.
    beside_owner = NodeAffinitySchedulingStrategy(node, soft=True)
    keeper: Any = ray.remote(PlacementKeeper)
    options = {"num_cpus": 0, "lifetime": "detached", "max_restarts": -1, "scheduling_strategy": beside_owner}
    keeper.options(**options).remote(placement, Process.own(), node)


class PlacementKeeper:
    """The actor exits once the placement group has been removed, by itself or by anyone else."""

    def __init__(self, placement: Any, owner: Process, owner_node: str) -> None:
        self._placement, self._owner, self._owner_node = placement, owner, owner_node
        threading.Thread(target=self._keep, args=(ray.get_runtime_context().current_actor,), daemon=True).start()

    def _keep(self, own_handle: Any) -> None:
        while ray.util.placement_group_table(self._placement).get("state", "REMOVED") != "REMOVED":
            if not self._owner_lives():
                ray.util.remove_placement_group(self._placement)
            time.sleep(_POLL_SECONDS)
        ray.kill(own_handle)

    def _owner_lives(self) -> bool:
        if self._owner.is_within_reach:
            return self._owner.exists
        return any(node["Alive"] and node["NodeID"] == self._owner_node for node in ray.nodes())
