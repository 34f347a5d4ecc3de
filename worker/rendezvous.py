"""How the ranks of a group find each other and settle on their collectives."""

import os
import secrets
from contextlib import closing

import psutil
import torch

from shardstep.engine.collectives.distributed import Distributed
from shardstep.engine.collectives.interface import Collectives
from shardstep.engine.collectives.segment import create_segment, open_segment
from shardstep.engine.errors import EngineError
from shardstep.engine.system.device import CPU
from shardstep.worker.backend import load_native_library
from shardstep.worker.config import GroupConfig, RankPlacement, Rendezvous
from shardstep.worker.link import listen
from shardstep.worker.store import StoreClient, serve_store


class Host:
    """What rank 0 opens for the others and for the driver."""

    def __init__(self, address: str) -> None:
        self.driver_listener = listen(address)
        self.store_listener = listen(address)
        self._segment, segment_address = create_segment()
        self.rendezvous = Rendezvous(
            host=address,
            driver_port=self.driver_listener.getsockname()[1],
            secret=secrets.token_bytes(32),
            store_port=self.store_listener.getsockname()[1],
            segment=segment_address,
        )


def join_group(
    config: GroupConfig, seat: RankPlacement, rendezvous: Rendezvous, host: Host | None, device: torch.device
) -> Collectives:
    """On CPUs, shared memory if every rank can use it. On GPUs, NCCL if each has its own. Otherwise gloo."""
    timeout = config.collective_timeout
    if host:
        serve_store(host.store_listener, rendezvous.secret, config.tp, timeout)
    with closing(StoreClient(rendezvous.host, rendezvous.store_port, rendezvous.secret)) as store:

        def compare(topic: str, own: str) -> list[str]:
            store.set(f"{topic} {seat.rank}", own.encode())
            return [store.get(f"{topic} {rank}").decode() for rank in range(config.tp)]

        if device == CPU:
            shared = _share_memory(config, seat, rendezvous)
            if set(compare("shares memory", str(shared is not None))) == {"True"} and shared:
                return shared
        group = Distributed(store, seat.rank, config.tp, seat.host, timeout, device)
        if device != CPU and len(set(compare("gpu", _name_gpu(device)))) == config.tp:
            group.use_nccl(_interface_of(seat.host))
        return group


def _share_memory(config: GroupConfig, seat: RankPlacement, rendezvous: Rendezvous) -> Collectives | None:
    from shardstep.engine.collectives.shared_memory import SharedMemory  # It needs cffi, which a GPU does not.

    try:
        library, _ = load_native_library()
    except EngineError:
        return None
    segment = open_segment(rendezvous.segment) if len(seat.neighbours) == config.tp else None
    return None if segment is None else SharedMemory(segment, seat.rank, config.tp, library, config.collective_timeout)


def _name_gpu(device: torch.device) -> str:
    """As NCCL tells GPUs apart."""
    return f"{os.environ.get('NCCL_HOSTID')} {torch.cuda.get_device_properties(device).uuid}"


def _interface_of(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, links in interfaces if any(link.address == address for link in links)), None)
