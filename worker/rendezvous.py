"""How the ranks of a group find each other and settle on their collectives."""

import os
import secrets
from datetime import timedelta

from torch.distributed import TCPStore  # type: ignore[attr-defined]

from shardstep.engine.collectives.distributed import Distributed
from shardstep.engine.collectives.interface import Collectives
from shardstep.engine.collectives.shared_memory import SharedMemory, create_segment, open_segment
from shardstep.engine.kernels.native.library import Library
from shardstep.worker.config import GroupConfig, Rendezvous, Seat
from shardstep.worker.link import listen


class Host:
    """What rank 0 opens for the others and for the driver."""

    def __init__(self, address: str) -> None:
        self.driver_listener = listen(address)
        # Given only a port, the store would listen on every interface.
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
    store = TCPStore(
        rendezvous.host,
        rendezvous.store_port,
        config.tp,
        is_master=host is not None,
        timeout=timedelta(seconds=config.collective_timeout),
        master_listen_fd=host.store_listener.detach() if host else None,
    )
    segment = open_segment(rendezvous.segment) if library and len(seat.neighbours) == config.tp else None
    store.set(f"shares memory {seat.rank}", "no" if segment is None else "yes")
    votes = [store.get(f"shares memory {rank}") for rank in range(config.tp)]
    if segment is not None and b"no" not in votes:
        group = SharedMemory(segment, seat.rank, config.tp, library, config.collective_timeout)
        group.all_reduce_words([0])  # Rank 0 keeps the store open until all have read the votes.
        return group
    if segment is not None:
        os.close(segment)
    return Distributed(store, seat.rank, config.tp, seat.host, config.collective_timeout)
