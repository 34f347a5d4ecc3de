"""How the ranks of a group find each other and settle on their collectives."""

import os
import secrets
from contextlib import closing

import psutil
import torch

from shardstep.engine.collectives.distributed import Distributed
from shardstep.engine.collectives.interface import Collectives, Solo
from shardstep.engine.collectives.segment import create_segment, open_segment
from shardstep.engine.errors import EngineError
from shardstep.engine.system.device import CPU
from shardstep.worker.backend import load_native_library
from shardstep.worker.config import GroupConfig, RankPlacement, Rendezvous
from shardstep.worker.link import listen
from shardstep.worker.store import StoreClient, serve_store


class Listeners:
    """The sockets and the shared memory that rank 0 opens, and the `Rendezvous` that tells others where they are."""

    def __init__(self, address: str) -> None:
        self.for_driver = listen(address)
        self.for_ranks = listen(address)
        self._segment, segment_address = create_segment()
        self.rendezvous = Rendezvous(
            host=address,
            driver_port=self.for_driver.getsockname()[1],
            secret=secrets.token_bytes(32),
            store_port=self.for_ranks.getsockname()[1],
            segment=segment_address,
        )

    def close(self) -> None:
        self.for_driver.close()
        self.for_ranks.close()
        os.close(self._segment)


def join_group(
    config: GroupConfig,
    placement: RankPlacement,
    rendezvous: Rendezvous,
    listeners: Listeners | None,
    device: torch.device,
) -> Collectives:
    """CPU ranks use shared memory if all of them can. GPU ranks use NCCL if each has its own GPU. Others use gloo.

    GPU ranks on one host also use shared memory for control messages, and symmetric memory for small all-reduces.
    """
    if config.tp == 1:
        if listeners:
            listeners.for_ranks.close()
        return Solo(device)
    timeout = config.collective_timeout
    if listeners:
        serve_store(listeners.for_ranks, rendezvous.secret, config.tp, timeout)
    with closing(StoreClient(rendezvous.host, rendezvous.store_port, rendezvous.secret)) as store:

        def all_gather(topic: str, own: str) -> list[str]:
            store.set(f"{topic} {placement.rank}", own.encode())
            return [store.get(f"{topic} {rank}").decode() for rank in range(config.tp)]

        shared = _share_memory(config, placement, rendezvous)
        shared = shared if set(all_gather("shares memory", str(shared is not None))) == {"True"} else None
        if shared and device == CPU:
            return shared
        dtype = getattr(torch, config.dtype)
        distributed = Distributed(store, placement.rank, config.tp, placement.host, timeout, device, dtype)
        if shared:
            distributed.use_for_control(shared)
        has_own_gpu = device != CPU and len(set(all_gather("gpu", _name_gpu(device)))) == config.tp
        if has_own_gpu:
            distributed.use_nccl(_interface_of(placement.host))
        distributed.check_all_reduce()
        if has_own_gpu and len(placement.neighbours) == config.tp and not config.exact:
            distributed.use_symmetric_memory()
        return distributed


def _share_memory(config: GroupConfig, placement: RankPlacement, rendezvous: Rendezvous) -> Collectives | None:
    """None unless all the ranks are on this node, and this one has a C++ compiler for the barrier."""
    if len(placement.neighbours) < config.tp:
        return None
    try:
        from shardstep.engine.collectives.shared_memory import SharedMemory  # It needs cffi, which a GPU does not.

        library, _ = load_native_library()
    except (EngineError, ImportError):
        return None
    if (segment := open_segment(rendezvous.segment)) is None:
        return None
    return SharedMemory(segment, placement.rank, config.tp, library, config.collective_timeout)


def _name_gpu(device: torch.device) -> str:
    """NCCL takes two ranks to share a GPU if they have the same host id and the same device UUID."""
    return f"{os.environ.get('NCCL_HOSTID')} {torch.cuda.get_device_properties(device).uuid}"


def _interface_of(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, links in interfaces if any(link.address == address for link in links)), None)
