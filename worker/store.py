"""A small key-value store on rank 0, through which the ranks exchange addresses as they start.

torch's TCPStore would do, but it admits anyone, and it asks DNS for the name of every address, even of loopback.
"""

import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
from torch._C._distributed_c10d import Store

from shardstep.engine.errors import GroupBroken
from shardstep.worker.link import accept_members
from shardstep.worker.wire import Reader, pack_frame

_READ_BYTES = 1 << 16


def serve_store(listener: socket.socket, secret: bytes, num_ranks: int, timeout: float) -> None:
    """Serves on threads until every rank has disconnected. A rank sends [key] to get, [key, value] to set."""
    values: dict[str, bytes] = {}
    changed = threading.Condition()

    def answer(key: str, value: bytes | None = None) -> bytes | None:
        with changed:
            if value is not None:
                values[key] = value
                changed.notify_all()
            changed.wait_for(lambda: key in values, timeout)
            return values.get(key)

    def serve(connection: socket.socket) -> None:
        reader = Reader()
        with connection, suppress(OSError):
            while data := connection.recv(_READ_BYTES):
                for body in reader.frames(data):
                    connection.sendall(pack_frame(answer(*msgspec.msgpack.decode(body))))

    def admit() -> None:
        with suppress(GroupBroken):  # The ranks that did connect will time out waiting for a key.
            for connection in accept_members(listener, secret, num_ranks, timeout):
                threading.Thread(target=serve, args=(connection,), daemon=True).start()

    threading.Thread(target=admit, daemon=True).start()


class StoreClient(Store):
    """The part of torch's `Store` interface that forming a process group needs."""

    def __init__(self, host: str, port: int, secret: bytes) -> None:
        super().__init__()
        self._connection = socket.create_connection((host, port))
        self._connection.sendall(secret)
        self._reader = Reader()

    def set(self, key: str, value: Any) -> None:
        self._ask(key, value)

    def get(self, key: str) -> bytes:
        return self._ask(key)

    def wait(self, keys: Sequence[str], timeout: object = None) -> None:
        for key in keys:
            self._ask(key)

    def check(self, keys: Sequence[str]) -> bool:
        """Only NCCL's monitor thread calls this, to look for signals that our ranks never send."""
        return False

    def close(self) -> None:
        self._connection.close()

    def _ask(self, *message: object) -> bytes:
        with suppress(OSError):
            self._connection.sendall(pack_frame(message))
            while data := self._connection.recv(_READ_BYTES):
                for body in self._reader.frames(data):
                    if (value := msgspec.msgpack.decode(body)) is None:
                        raise GroupBroken("Timed out waiting for another rank to start.")
                    return bytes(value)
        raise GroupBroken("Lost rank 0 while the group was forming.")
