"""The Ray actor: a thin shell around a rank."""

import gc
import os
from typing import Any, NamedTuple

import ray

from shardstep.cluster.launch.processes import Process
from shardstep.cluster.launch.ray.devices import reveal_gpus
from shardstep.cluster.models.node_copy import NodeCopy, WantedFiles, find_copy
from shardstep.engine.system import progress
from shardstep.worker.config import GroupConfig, RankPlacement, Ready, Rendezvous
from shardstep.worker.cores import claim_cores


class Place(NamedTuple):
    node: str
    """Only this id tells nodes apart: several can share an address."""
    host: str
    gpu: str | None
    process: Process


class RankActor:
    def locate(self, environment: dict[str, str]) -> Place:
        os.environ.update(environment)
        gpu = next(map(str, ray.get_gpu_ids()), None)
        return Place(ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address(), gpu, Process.own())

    def find_weights(self, wanted: WantedFiles) -> NodeCopy:
        return find_copy(wanted)

    def seat(self, config: GroupConfig, seat: RankPlacement, gpus: list[str], has_own_cores: bool) -> Rendezvous | None:
        """`gpus` are Ray's ids for those of the group on this node."""
        gc.disable()  # Collections would take a tenth of the time to start, and find nothing.
        if gpus:
            reveal_gpus(gpus)
        from shardstep.worker.rendezvous import Listeners  # Imported late, so that the driver need not load torch.

        if has_own_cores and seat.num_cores:
            claim_cores(seat.num_cores)
        self._config, self._placement = config, seat
        self._listeners = Listeners(seat.host) if seat.rank == 0 else None
        return self._listeners.rendezvous if self._listeners else None

    def load(self, rendezvous: Rendezvous) -> Ready:
        from shardstep.worker.session import Session
        from shardstep.worker.shard import Shard

        self._session = Session(Shard(self._config, self._placement), rendezvous, self._listeners)
        return self._session.describe()

    def progress(self) -> int:
        return progress.read()

    def run_as_own_call(self) -> list[Any]:
        """Calls `run` on this actor, and returns the reference in a list, which Ray does not wait for."""
        return [ray.get_runtime_context().current_actor.run.remote()]

    def run(self) -> int:
        gc.freeze()  # Else the collector walks all of torch's objects now and then, in the middle of a step.
        # A full collection walks the prefix index, 0.1 s for a million pages, and would come every few dozen steps.
        # Young ones keep their pace: a cycle that a user's processor leaves behind may hold a row of logits.
        gc.set_threshold(*gc.get_threshold()[:2], 1000)
        gc.enable()
        return self._session.run()
