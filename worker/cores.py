"""Giving a CPU rank cores that no other rank on the host has, whichever pool it belongs to."""

import os
import socket
from contextlib import suppress

from shardstep.engine.system.host import usable_cores

_CLAIM_NAME = "shardstep-core"
_claims: list[socket.socket] = []


def claim_cores(count: int) -> None:
    """Pin this process to `count` unclaimed cores until it ends. If too few are free, it is not pinned."""
    allowed = sorted(os.sched_getaffinity(0))
    if usable_cores() < len(allowed):
        return  # Under a quota the cores are shared with other containers, whose claims cannot be seen.
    claims: dict[int, socket.socket] = {}
    for core in allowed:
        if len(claims) < count and (claim := _claim(core)):
            claims[core] = claim
    if len(claims) < count:
        for claim in claims.values():
            claim.close()
        return
    _claims.extend(claims.values())
    for thread in os.listdir("/proc/self/task"):
        with suppress(OSError):
            os.sched_setaffinity(int(thread), claims)


def _claim(core: int) -> socket.socket | None:
    """Claim a core by binding an abstract socket, on which nothing listens.

    Such a name needs no file, and the kernel frees it when the process ends.
    """
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(f"\0{_CLAIM_NAME}-{core}")
    except OSError:
        claim.close()
        return None
    return claim
