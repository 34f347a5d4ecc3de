"""The life of a rank's process. Whatever runs it calls `assign`, `inspect`, `load`, `warm_up` and `run`, in order.

When another rank dies, `interrupt` and `leave_group` make this one ready for the same calls again, in a new group.
"""

import gc
import os
import threading
import traceback

from shardstep.engine.core.limits import CacheShape
from shardstep.engine.errors import GroupBroken
from shardstep.engine.system import progress
from shardstep.worker.config import GroupConfig, Inspection, RankPlacement, Ready, Rendezvous
from shardstep.worker.cores import claim_cores
from shardstep.worker.effort import count_effort


class Rank:
    """Its methods import torch late, so that the driver can import this module without it."""

    _is_running = _is_sound = _is_survivor = False
    _interrupting = threading.Lock()

    def assign(self, config: GroupConfig, placement: RankPlacement, gpus: list[str], pin: bool) -> Rendezvous | None:
        """`gpus` are the ids of the group's GPUs on this node. With `pin`, the rank claims cores for itself."""
        gc.disable()  # Garbage collections would take a tenth of the time to start, and find nothing.
        if gpus:  # Ray shows a rank only its own GPU, and NCCL must see those of its peers before CUDA starts.
            names = [name for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES") if name in os.environ]
            os.environ.update(dict.fromkeys(names or ["CUDA_VISIBLE_DEVICES"], ",".join(gpus)))
        from shardstep.worker.rendezvous import Listeners

        if pin and placement.num_cores and not self._is_survivor:
            claim_cores(placement.num_cores)
        self._config, self._placement = config, placement
        self._listeners = Listeners(placement.host) if placement.rank == 0 else None
        return self._listeners.rendezvous if self._listeners else None

    def inspect(self) -> Inspection:
        from shardstep.worker.shard import Shard

        if not self._is_survivor:
            self._shard = Shard(self._config, self._placement)
        return self._shard.inspect()

    def load(self, config: GroupConfig, rendezvous: Rendezvous) -> CacheShape:
        """`config` is that of `assign`, completed with the weights' paths, the step size and the vocabulary."""
        from shardstep.worker.session import Session

        if not self._is_survivor:
            gc.freeze()  # Else the collector walks all of torch's objects now and then, in the middle of a step.
        self._shard.config = config
        self._session = Session(self._shard, rendezvous, self._listeners)
        return self._session.shape

    def warm_up(self, shape: CacheShape) -> Ready:
        return self._session.warm_up(shape)

    def run(self) -> int:
        self._is_running = True
        if self._config.tp == 1:  # In a larger group, the session must be collected if another rank dies.
            gc.freeze()
        # A full collection walks the prefix index, 0.1 s for a million pages, and would come every few dozen steps.
        # Young collections stay as frequent: a cycle that a user's processor leaves behind may hold a row of logits.
        gc.set_threshold(*gc.get_threshold()[:2], 1000)
        gc.enable()
        try:
            last_step = self._session.run()
        except GroupBroken as error:
            self._is_sound = True
            traceback.clear_frames(error.__traceback__)  # They would keep the session for whoever keeps the error.
            raise
        self._is_sound = True
        return last_step

    def interrupt(self) -> None:
        """Another thread calls this, to end `run`."""
        with self._interrupting:
            if hasattr(self, "_session"):  # `leave_group` may have come first.
                self._session.interrupt()

    def leave_group(self) -> bool:
        """Lets go of all but the shard. Returns False if the rank has itself failed, or sleeps without weights."""
        from shardstep.worker.devices import settle

        if not self._is_sound or self._shard.is_asleep:
            return False
        self._is_running, self._is_sound, self._is_survivor = False, False, True
        with self._interrupting:  # Else that thread could keep the session, and its cache, through the collection.
            del self._session
        self._shard.release_cache()
        if self._listeners:
            self._listeners.close()
        gc.collect()  # This closes gloo's sockets, which frees any rank that waits for this one.
        settle(self._shard.device)
        return True

    def progress(self) -> int:
        """Another thread calls this, to tell a slow rank from a hung one."""
        return progress.read() + (0 if self._is_running else count_effort())
