"""The Ray actor: a thin shell around a rank."""

from typing import Any

import ray

from shardstep.cluster.launch.environment import adopt_environment
from shardstep.cluster.launch.interface import RankLocation
from shardstep.cluster.launch.output import find_own_output
from shardstep.cluster.launch.processes import Process
from shardstep.cluster.models.node_copy import NodeCopy, WantedFiles, find_copy
from shardstep.worker.rank import Rank


class RankActor(Rank):
    def locate(self, environment: dict[str, str]) -> RankLocation:
        adopt_environment(environment)
        node, gpu = ray.get_runtime_context().get_node_id(), next(map(str, ray.get_gpu_ids()), None)
        return RankLocation(node, ray.util.get_node_ip_address(), gpu, Process.own(), find_own_output())

    def find_weights(self, wanted: WantedFiles) -> NodeCopy:
        return find_copy(wanted)

    def run_as_own_call(self) -> list[Any]:
        """Calls `run` on this actor, and returns the reference in a list, which Ray does not wait for."""
        return [ray.get_runtime_context().current_actor.run.remote()]
