"""The life of a rank's process. Whatever runs it calls `assign`, `inspect`, `load`, `warm_up` and `run`, in order."""

import gc
import os

from shardstep.engine.core.limits import CacheShape
from shardstep.engine.system import progress
from shardstep.worker.config import GroupConfig, Inspection, RankPlacement, Ready, Rendezvous
from shardstep.worker.cores import claim_cores
from shardstep.worker.effort import count_effort


class Rank:
    """Its methods import torch late, so that the driver can import this module without it."""

    _is_running = False

    def assign(self, config: GroupConfig, placement: RankPlacement, gpus: list[str], pin: bool) -> Rendezvous | None:
        """`gpus` are the ids of the group's GPUs on this node. With `pin`, the rank claims cores for itself."""
        gc.disable()  # Garbage collections would take a tenth of the time to start, and find nothing.
        if gpus:  # Ray shows a rank only its own GPU, and NCCL must see those of its peers before CUDA starts.
            names = [name for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES") if name in os.environ]
            os.environ.update(dict.fromkeys(names or ["CUDA_VISIBLE_DEVICES"], ",".join(gpus)))
        from shardstep.worker.rendezvous import Listeners

        if pin and placement.num_cores:
            claim_cores(placement.num_cores)
        self._config, self._placement = config, placement
        self._listeners = Listeners(placement.host) if placement.rank == 0 else None
        return self._listeners.rendezvous if self._listeners else None

    def inspect(self) -> Inspection:
        from shardstep.worker.shard import Shard

        self._shard = Shard(self._config, self._placement)
        return self._shard.inspect()

    def load(self, config: GroupConfig, rendezvous: Rendezvous) -> CacheShape:
        """`config` is that of `assign`, completed with the weights' paths, the step size and the vocabulary."""
        from shardstep.worker.session import Session

        self._shard.config = config
        self._session = Session(self._shard, rendezvous, self._listeners)
        return self._session.shape

    def warm_up(self, shape: CacheShape) -> Ready:
        return self._session.warm_up(shape)

    def run(self) -> int:
        self._is_running = True
        gc.freeze()  # Else the collector walks all of torch's objects now and then, in the middle of a step.
        # A full collection walks the prefix index, 0.1 s for a million pages, and would come every few dozen steps.
        # Young collections stay as frequent: a cycle that a user's processor leaves behind may hold a row of logits.
        gc.set_threshold(*gc.get_threshold()[:2], 1000)
        gc.enable()
        return self._session.run()

    def progress(self) -> int:
        """Another thread calls this, to tell a slow rank from a hung one."""
        return progress.read() + (0 if self._is_running else count_effort())
