"""How the ranks of a group find each other and settle on their collectives."""

import os
import secrets
from contextlib import closing

from shardstep.engine.collectives.distributed import Distributed
from shardstep.engine.collectives.interface import Collectives
from shardstep.engine.collectives.shared_memory import SharedMemory, create_segment, open_segment
from shardstep.engine.kernels.native.library import Library
from shardstep.worker.config import GroupConfig, Rendezvous, Seat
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
    config: GroupConfig, seat: Seat, rendezvous: Rendezvous, host: Host | None, library: Library | None
) -> Collectives:
    """Shared memory if every rank can use it, else torch.distributed."""
    timeout = config.collective_timeout
    if host:
        serve_store(host.store_listener, rendezvous.secret, config.tp, timeout)
    segment = open_segment(rendezvous.segment) if library and len(seat.neighbours) == config.tp else None
    with closing(StoreClient(rendezvous.host, rendezvous.store_port, rendezvous.secret)) as store:
        store.set(f"shares memory {seat.rank}", b"no" if segment is None else b"yes")
        if segment is not None and all(store.get(f"shares memory {rank}") == b"yes" for rank in range(config.tp)):
            return SharedMemory(segment, seat.rank, config.tp, library, timeout)
        if segment is not None:
            os.close(segment)
        return Distributed(store, seat.rank, config.tp, seat.host, timeout)
