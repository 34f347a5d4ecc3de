"""Memory that the ranks of one host share: an anonymous file, which the others open through rank 0's descriptor.

It has no name to leak when a rank is killed, and it is not limited by the size of /dev/shm, which is small in
containers.
"""

import os
import secrets
from contextlib import suppress

_SEGMENT_BYTES = 1 << 40  # Sparse: only what is written takes memory.


def create_segment() -> tuple[int, str]:
    """A new segment's descriptor, and the address at which other processes of this host and user can open it."""
    name = f"shardstep-{secrets.token_hex(8)}"
    descriptor = os.memfd_create(name)
    os.ftruncate(descriptor, _SEGMENT_BYTES)
    return descriptor, f"/proc/{os.getpid()}/fd/{descriptor} {name}"


def open_segment(address: str) -> int | None:
    """Returns a descriptor, or None if this process cannot reach the segment.

    The name is checked because on another host, or in another container, the same path may lead to an unrelated file.
    """
    path, name = address.split()
    with suppress(OSError):
        if name in os.readlink(path):
            return os.open(path, os.O_RDWR)
    return None
