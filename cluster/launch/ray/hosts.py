"""Telling a host that has gone from a rank that is busy. Ray takes a minute to give up on one that falls silent."""

import socket
from typing import Any, NamedTuple

_CONNECT_SECONDS = 4.0  # Time for three tries at the handshake.


class Host(NamedTuple):
    """Where a node's raylet listens."""

    address: str
    port: int

    @classmethod
    def of(cls, node: dict[str, Any]) -> "Host":
        return cls(node["NodeManagerAddress"], node["NodeManagerPort"])

    def answers(self) -> bool:
        """The remote kernel answers a TCP connect even when its processes are stalled."""
        try:
            socket.create_connection(self, _CONNECT_SECONDS).close()
        except OSError:
            return False
        return True
