"""This process's connection to Ray. Pools share it, and the last one to close ends it if a pool began it."""

import os
import secrets
import signal
import sys
import threading
from contextlib import ExitStack
from typing import TYPE_CHECKING, ClassVar

from shardstep.cluster.api.errors import ShardstepError, describe
from shardstep.cluster.launch.environment import nccl_settings
from shardstep.cluster.launch.ray.embedded import EmbeddedRay
from shardstep.cluster.launch.ray.internals import (
    LOOPBACK_ONLY,
    before_shutdown,
    joined_as_driver,
    reaching_embedded_ray,
)

if TYPE_CHECKING:
    from shardstep.cluster.launch.ray.connection import Connection


class Runtime:
    """Get one with `acquire`, and `release` it once."""

    _lock: ClassVar = threading.RLock()
    _current: ClassVar["Runtime | None"] = None

    def __init__(self, address: str | None) -> None:
        self.address = address or os.environ.get("RAY_ADDRESS") or None
        if (self.address or "").startswith("ray://"):
            raise ShardstepError(
                f"{self.address} is a Ray Client address, and the driver must run on the cluster itself. Use "
                "`ray job submit`, or the head's HOST:6379 from one of its nodes."
            )
        self.num_pools = 0
        self._is_joined_by_user = "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())
        if self._is_joined_by_user and address and address != "auto":
            # A host has many names, so only the ports are compared.
            joined = sys.modules["ray"].get_runtime_context().gcs_address
            if "://" not in address and address.rpartition(":")[2] != joined.rpartition(":")[2]:
                raise ShardstepError(f"Cannot join the Ray cluster at {address}: ray.init has joined {joined}.")
        self.is_embedded = not self._is_joined_by_user and self.address is None
        self._variables = LOOPBACK_ONLY | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self._embedded = EmbeddedRay(self._variables) if self.is_embedded else None
        self._connection: Connection | None = None
        self._undo = ExitStack()

    @classmethod
    def acquire(cls, address: str | None) -> "Runtime":
        """Returns at once: an embedded Ray starts in the background until `connect`."""
        with cls._lock:
            runtime = cls._current = cls._current or cls(address)
            if address not in (None, runtime.address):
                raise ShardstepError(f"Cannot join the Ray cluster at {address}: another pool here uses another one.")
            runtime.num_pools += 1
            return runtime

    @property
    def actor_environment(self) -> dict[str, str]:
        """NCCL's settings, and the user's HOME with its caches, since an embedded Ray runs with a private one."""
        return nccl_settings() | ({"HOME": os.path.expanduser("~")} if self.is_embedded else {})

    def connect(self) -> "Connection":
        """Returns a connection that has just answered. If the last was lost, an embedded Ray is started anew."""
        import ray

        with self._lock:
            if self._connection and self._connection.is_lost:
                self._disconnect()
            if (self._connection or self._is_joined_by_user) and not ray.is_initialized():
                raise ShardstepError("Ray was shut down under a pool that is still open. Close that pool first.")
            try:
                connection = self._connection = self._connection or self._open()
            except BaseException:
                self._disconnect()
                raise
        connection.call(ray.nodes)
        return connection

    def release(self) -> None:
        with self._lock:
            self.num_pools -= 1
            if not self.num_pools:
                Runtime._current = None
                self._disconnect()

    def _open(self) -> "Connection":
        from shardstep.cluster.launch.ray.connection import Connection  # It imports Ray.

        if self.is_embedded:
            self._embedded = self._embedded or EmbeddedRay(self._variables)
            self._undo.enter_context(reaching_embedded_ray(self._variables))
            self._join(self._embedded.await_address())
        elif not self._is_joined_by_user:
            self._join(self.address)
        connection = Connection(self.is_embedded)
        self._undo.enter_context(before_shutdown(connection.close))  # The user's code may call it under an open pool.
        return connection

    def _join(self, address: str | None) -> None:
        handler = signal.getsignal(signal.SIGTERM)
        try:
            self._undo.enter_context(joined_as_driver(address))
        except Exception as error:
            raise ShardstepError(f"Cannot join the Ray cluster at {address}: {describe(error)}") from error
        finally:
            if handler is not None and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, handler)  # `ray.init` replaces it.

    def _disconnect(self) -> None:
        connection, embedded = self._connection, self._embedded
        self._connection = self._embedded = None
        with ExitStack() as last:
            if embedded and connection and not connection.is_lost:
                last.callback(embedded.stop)
            elif embedded:
                embedded.stop()  # This comes first, since `ray.shutdown` would wait for a GCS that hangs.
            if connection:
                connection.close()
            self._undo.close()
