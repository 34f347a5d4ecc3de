"""The Ray actor: a thin shell around a rank."""

import os
from typing import Any

import ray

from shardstep.cluster.launch.environment import adopt_environment
from shardstep.cluster.launch.imports import import_rank_modules
from shardstep.cluster.launch.interface import RankLocation
from shardstep.cluster.launch.output import find_own_output
from shardstep.cluster.launch.processes import Process
from shardstep.cluster.models.node_copy import NodeCopy, WantedFiles, find_copy
from shardstep.engine.system.host import free_memory
from shardstep.worker.rank import Rank

PROBES = "probes"
"""The name of a second thread in each actor, which answers while the first loads or steps."""
_MIN_FREE_BYTES = 2 << 30


class RankActor(Rank):
    def locate(self, environment: dict[str, str], gpu: str | None = None) -> RankLocation:
        """`gpu` is for a process that began as a spare, to which Ray has given none."""
        adopt_environment(environment)
        node, gpu = ray.get_runtime_context().get_node_id(), next(map(str, ray.get_gpu_ids()), gpu)
        return RankLocation(node, ray.util.get_node_ip_address(), gpu, Process.own(), find_own_output())

    def stand_by(self) -> None:
        """Makes this process a spare, or ends it if its node is short of memory."""
        if free_memory() < _MIN_FREE_BYTES:
            os._exit(0)
        import_rank_modules()

    def find_weights(self, wanted: WantedFiles) -> NodeCopy:
        return find_copy(wanted)

    def run_as_own_call(self) -> list[Any]:
        """Calls `run` on this actor, and returns the reference in a list, which Ray does not wait for."""
        return [ray.get_runtime_context().current_actor.run.remote()]
