"""Rank 0's end of the socket to the driver. The step loop polls it: a reader thread would fight for the GIL."""

import hmac
import select
import socket
import time
from collections.abc import Iterator
from contextlib import suppress

from shardstep.engine.core.messages import Report
from shardstep.engine.errors import GroupBroken
from shardstep.worker.changes import Answer
from shardstep.worker.wire import AnyCommand, Reader, Stop, pack_frame

_HANDSHAKE_SECONDS = 5.0
_FLUSH_SECONDS = 30.0
_READ_BYTES = 1 << 16


def listen(host: str) -> socket.socket:
    return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def accept_members(listener: socket.socket, secret: bytes, count: int, timeout: float) -> Iterator[socket.socket]:
    """Yields the first `count` connections that start by sending the secret, then closes the listener."""
    deadline = time.monotonic() + timeout
    with listener:
        while count:
            if not _is_ready(listener, select.POLLIN, max(deadline - time.monotonic(), 0)):
                raise GroupBroken(f"Nobody connected to rank 0 within {timeout:g} s.")
            connection, _ = listener.accept()
            if _sends_secret(connection, secret):
                count -= 1
                yield connection
            else:
                connection.close()


def _sends_secret(connection: socket.socket, secret: bytes) -> bool:
    try:
        connection.settimeout(_HANDSHAKE_SECONDS)
        offered = b""
        while len(offered) < len(secret) and (piece := connection.recv(len(secret) - len(offered))):
            offered += piece
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    except OSError:
        return False
    return hmac.compare_digest(offered, secret)


class DriverLink:
    """Never blocks on the driver, so a slow driver cannot make the other ranks time out.

    If the connection is lost, `receive` returns `Stop.ABORT`.
    """

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._connection = connection
        self._reader = Reader()
        self._unsent = bytearray()

    def receive(self, wait: float) -> list[AnyCommand]:
        """The commands that have arrived, after waiting up to `wait` seconds for the first."""
        self._flush()
        if wait:
            _is_ready(self._connection, select.POLLIN | (select.POLLOUT if self._unsent else 0), wait)
        commands: list[AnyCommand] = []
        try:
            while data := self._connection.recv(_READ_BYTES):
                commands += self._reader.commands(data)
        except BlockingIOError:
            return commands
        except OSError:
            pass
        return [*commands, Stop.ABORT]

    def send(self, report: Report | Answer) -> None:
        self._unsent += pack_frame(report)
        self._flush()

    def close(self) -> None:
        """Send what is left, and wait for the driver to close first.

        Closing with unread input would reset the connection, and the driver could lose the last reports.
        """
        with self._connection, suppress(OSError):
            self._connection.settimeout(_FLUSH_SECONDS)
            self._connection.sendall(self._unsent)
            self._connection.shutdown(socket.SHUT_WR)
            while self._connection.recv(_READ_BYTES):
                pass

    def _flush(self) -> None:
        if self._unsent:
            with suppress(OSError):  # A full socket is tried again later, and `receive` notices a closed one.
                del self._unsent[: self._connection.send(self._unsent)]


def _is_ready(connection: socket.socket, events: int, wait: float) -> bool:
    poll = select.poll()
    poll.register(connection, events)
    return bool(poll.poll(wait * 1000))
