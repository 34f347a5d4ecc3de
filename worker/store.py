"""A small key-value store on rank 0, through which the ranks swap addresses as they start.

torch's TCPStore would do, but it admits anyone, and it asks DNS for the name of every address, even of loopback.
"""

import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgpack
from torch._C._distributed_c10d import Store

from shardstep.engine.errors import GroupBroken
from shardstep.worker.link import accept_members

_READ_BYTES = 1 << 16


def serve_store(listener: socket.socket, secret: bytes, num_ranks: int, timeout: float) -> None:
    """In the background, until each rank has come and gone. A message is [key] to get, or [key, value] to set."""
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
        unpacker = msgpack.Unpacker()
        with connection, suppress(OSError):
            while data := connection.recv(_READ_BYTES):
                unpacker.feed(data)
                for message in unpacker:
                    connection.sendall(msgpack.packb(answer(*message)))

    def admit() -> None:
        with suppress(GroupBroken):  # The ranks that did come find out when they wait for a key.
            for connection in accept_members(listener, secret, num_ranks, timeout):
                threading.Thread(target=serve, args=(connection,), daemon=True).start()

    threading.Thread(target=admit, daemon=True).start()


class StoreClient(Store):
    """As much of torch's store interface as it takes to form a process group."""

    def __init__(self, host: str, port: int, secret: bytes) -> None:
        super().__init__()
        self._connection = socket.create_connection((host, port))
        self._connection.sendall(secret)
        self._unpacker = msgpack.Unpacker()

    def set(self, key: str, value: Any) -> None:
        self._ask(key, value)

    def get(self, key: str) -> bytes:
        return self._ask(key)

    def wait(self, keys: Sequence[str], timeout: object = None) -> None:
        for key in keys:
            self._ask(key)

    def check(self, keys: Sequence[str]) -> bool:
        """Only NCCL's monitor asks, for signals that no rank of ours sends."""
        return False

    def close(self) -> None:
        self._connection.close()

    def _ask(self, *message: object) -> bytes:
        with suppress(OSError):
            self._connection.sendall(msgpack.packb(message))
            while data := self._connection.recv(_READ_BYTES):
                self._unpacker.feed(data)
                for value in self._unpacker:
                    if value is None:
                        raise GroupBroken("Timed out waiting for another rank to start.")
                    return bytes(value)
        raise GroupBroken("Lost rank 0 while the group was forming.")
