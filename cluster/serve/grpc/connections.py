"""Dropping idle gRPC connections when the port is crowded.

At its limit of connections gRPC refuses every new one, a health check's too, while silent ones wait for their timeout.
gRPC has no call that closes one connection, so this module shuts the socket down, which gRPC sees as a hang-up.
"""

import asyncio
import socket
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import psutil

from shardstep.cluster.serve.common.connection_limits import connection_budget

_CHECK_SECONDS = 0.25


class GrpcConnections:
    """While the port is three quarters full, it drops the connections that carried no call between two checks."""

    def __init__(self, limit: int, num_keys: int) -> None:
        self._busy = connection_budget(limit, num_keys)
        self._held: dict[int, ExitStack] = {}
        self._crowded_at = limit * 3 // 4
        self._calls: Counter[int] = Counter()
        """Open calls by the client's port, which tells connections apart well enough."""
        self._ended: set[int] = set()

    @contextmanager
    def carrying_call(self, peer: str, owner: str) -> Iterator[None]:
        port = int(peer.rpartition(":")[2]) if peer.startswith("ipv") else 0
        if port not in self._calls:
            held = ExitStack()
            held.enter_context(self._busy.holding(owner, 1))
            self._held[port] = held
        self._calls[port] += 1
        try:
            yield
        finally:
            self._calls[port] -= 1
            if not self._calls[port]:
                del self._calls[port]
                self._held.pop(port).close()
            self._ended.add(port)

    async def drop_idle(self, port: int) -> None:
        """Runs until it is cancelled."""
        earlier: set[Any] = set()
        while True:
            self._ended.clear()
            await asyncio.sleep(_CHECK_SECONDS)
            with suppress(OSError, psutil.Error):
                crowd = set(await asyncio.to_thread(self._find_crowd, port))
                for connection in crowd & earlier:
                    if connection.raddr.port not in self._calls and connection.raddr.port not in self._ended:
                        _hang_up(connection)
                earlier = crowd

    def _find_crowd(self, port: int) -> list[Any]:
        """The port's connections, or none if there is room."""
        process = psutil.Process()
        if process.num_fds() < self._crowded_at:
            return []
        connections = [each for each in process.net_connections("tcp") if each.raddr and each.laddr.port == port]
        return connections if len(connections) >= self._crowded_at else []


def _hang_up(connection: Any) -> None:
    """The descriptor may have been reused since it was listed, so a copy is checked first."""
    with suppress(OSError), socket.fromfd(connection.fd, connection.family, connection.type) as copy:
        if (copy.getsockname()[1], copy.getpeername()[1]) == (connection.laddr.port, connection.raddr.port):
            copy.shutdown(socket.SHUT_RDWR)
