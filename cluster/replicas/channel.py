"""The driver's end of the socket to rank 0."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import SimpleQueue

from shardstep.cluster.launch.interface import GroupFailed
from shardstep.engine.core.messages import Report
from shardstep.worker.changes import Answer
from shardstep.worker.config import Rendezvous
from shardstep.worker.wire import AnyCommand, Reader, pack_pieces

_CONNECT_SECONDS = 30.0
_READ_BYTES, _WRITE_BYTES = 1 << 18, 1 << 16
_KEEPALIVE = {"TCP_KEEPIDLE": 1, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": 4}


class Channel:
    """`send` never waits: rank 0 reads only between steps, so a thread does the writing."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        address = (rendezvous.host, rendezvous.driver_port)
        try:
            self._socket = socket.create_connection(address, _CONNECT_SECONDS)
            self._socket.sendall(rendezvous.secret)
        except OSError as error:
            raise GroupFailed(f"Cannot reach rank 0 at {address[0]}:{address[1]}: {error}") from error
        self._socket.settimeout(None)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # A host that loses power or its network closes no socket. A live one answers keepalives even in a long step.
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            self._socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        self._unsent: SimpleQueue[list[bytes]] = SimpleQueue()
        threading.Thread(target=self._write, name="shardstep-commands", daemon=True).start()

    def send(self, command: AnyCommand) -> None:
        self._unsent.put(pack_pieces(command))

    def reports(self, on_answer: Callable[[Answer], object] = lambda _: None) -> Iterator[Report]:
        """Yields until rank 0 or `close` ends the connection."""
        reader = Reader()
        with suppress(OSError):
            while data := self._socket.recv(_READ_BYTES):
                for message in reader.reports(data):
                    if isinstance(message, Answer):
                        on_answer(message)
                    else:
                        yield message

    def close(self) -> None:
        # In this order: only a shutdown wakes the reader, and it cannot be done once the writer has closed the socket.
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._unsent.put([])

    def _write(self) -> None:
        """The file gathers small commands, and passes a large one, such as an adapter, through without a copy."""
        # The reader sees any failure too, and reports it.
        with self._socket, suppress(OSError), self._socket.makefile("wb", _WRITE_BYTES) as file:
            while pieces := self._unsent.get():
                file.writelines(pieces)
                if self._unsent.empty():
                    file.flush()
