"""Real gloo groups whose ranks are threads of this process."""

from concurrent.futures import ThreadPoolExecutor

import torch

from shardstep.engine.collectives.distributed import Distributed
from shardstep.engine.system.device import CPU


def on_each_rank(size, work, dtype=torch.float32, device=CPU):
    """Returns what `work(group)` gives on each rank."""
    store = torch.distributed.HashStore()
    with ThreadPoolExecutor(size) as threads:
        groups = list(
            threads.map(lambda rank: Distributed(store, rank, size, "127.0.0.1", 20, device, dtype), range(size))
        )
        return list(threads.map(work, groups))


def recordable(group):
    """Makes each collective one step of a recording, as NCCL's are of a CUDA graph."""
    from support.gpu import as_one_kernel

    group._sum, group._all_gather = as_one_kernel(group._sum), as_one_kernel(group._all_gather)
    return group
