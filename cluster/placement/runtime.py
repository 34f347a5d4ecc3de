"""This process's connection to Ray. Pools share it, and the last one to close ends it if a pool began it."""

import logging
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, ClassVar

from shardstep.cluster.api.errors import ShardstepError, describe

logger = logging.getLogger(__name__)

LOOPBACK_ONLY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Else Ray binds every interface, and finds its address by way of DNS.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
}
_MAX_TEMP_PATH = 24  # Ray puts Unix sockets some 65 characters below it, and their paths end at 107.


class Runtime:
    """Get one with `acquire`, and `release` it once."""

    _lock: ClassVar = threading.RLock()
    _current: ClassVar["Runtime | None"] = None

    def __init__(self, address: str | None) -> None:
        self._address = address or os.environ.get("RAY_ADDRESS") or None
        if (self._address or "").startswith("ray://"):
            raise ShardstepError(
                f"{self._address} is a Ray Client address, and the driver must run on the cluster itself. Use "
                "`ray job submit`, or the head's HOST:6379 from one of its nodes."
            )
        self._num_users = 0
        self._is_connected = "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())
        if self._is_connected and address and address != "auto":
            # A host has many names, so only the ports are compared.
            joined = sys.modules["ray"].get_runtime_context().gcs_address
            if "://" not in address and address.rpartition(":")[2] != joined.rpartition(":")[2]:
                raise ShardstepError(f"Cannot join the Ray cluster at {address}: ray.init has joined {joined}.")
        self._undo = ExitStack()
        self._token = secrets.token_hex(32)
        self.is_embedded = not self._is_connected and self._address is None
        if self.is_embedded:
            self._head = self._launch_head()

    @classmethod
    def acquire(cls, address: str | None) -> "Runtime":
        """Returns at once: an embedded Ray starts in the background until `connect`."""
        with cls._lock:
            runtime = cls._current = cls._current or cls(address)
            if address not in (None, runtime._address):
                raise ShardstepError(f"Cannot join the Ray cluster at {address}: another pool here uses another one.")
            runtime._num_users += 1
            return runtime

    @property
    def actor_environment(self) -> dict[str, str]:
        """An embedded Ray runs with a private HOME, and a rank needs the user's caches."""
        return {"HOME": os.path.expanduser("~")} if self.is_embedded else {}

    def connect(self) -> None:
        with self._lock:
            import ray

            if self._is_connected and not ray.is_initialized():
                raise ShardstepError("Ray was shut down under a pool that is still open. Close that pool first.")
            if self._is_connected:
                return
            address = self._await_head() if self.is_embedded else self._address
            handler = signal.getsignal(signal.SIGTERM)
            try:
                ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
            except Exception as error:
                raise ShardstepError(f"Cannot join the Ray cluster at {address}: {describe(error)}") from error
            finally:
                if handler is not None and threading.current_thread() is threading.main_thread():
                    signal.signal(signal.SIGTERM, handler)  # Ray takes it.
            self._divert_notices()
            self._undo.callback(ray.shutdown)
            self._is_connected = True

    def release(self) -> None:
        with self._lock:
            self._num_users -= 1
            if not self._num_users:
                Runtime._current = None
                self._undo.close()

    def _divert_notices(self) -> None:
        """Ray would print that a rank has died, whatever `log_to_driver` says, and among the results on stdout."""
        worker: Any = sys.modules["ray._private.worker"]
        self._undo.callback(setattr, worker, "print_to_stdstream", worker.print_to_stdstream)
        worker.print_to_stdstream = lambda data, ignore_prefix: logger.debug("Ray: %s", " ".join(data["lines"]))

    def _launch_head(self) -> "subprocess.Popen[str]":
        parent = tempfile.gettempdir()
        folder = tempfile.mkdtemp(prefix="ray-", dir=parent if len(parent) <= _MAX_TEMP_PATH else "/tmp")
        # The ranks must find the same modules as this process: ours, and any logits processors.
        path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        inherited = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
        head = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.head", folder],
            env=inherited | self._settings() | {"PYTHONPATH": path},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,  # Ctrl-C is for the driver to handle.
        )
        self._undo.callback(_stop_head, head)
        return head

    def _await_head(self) -> str:
        """Also sets this process up to reach the head, on loopback alone, until the last release."""
        from ray._private import ray_constants
        from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

        forget_token: Callable[[], Any] = AuthenticationTokenLoader.instance().reset_cache
        self._undo.callback(forget_token)
        for name, value in self._settings().items():
            self._undo.callback(_restore_variable, name, os.environ.get(name))
            os.environ[name] = value
        forget_token()
        # Ray read its variable when it was imported, which the user's own code may have done long ago.
        self._undo.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER)
        ray_constants.ENABLE_RAY_CLUSTER = False
        for line in self._head.stdout or ():
            kind, _, rest = line.strip().partition(" ")
            if kind == "address":
                return rest
            if kind == "error":
                raise ShardstepError(f"The embedded Ray did not start: {rest}")
        raise ShardstepError(f"The embedded Ray ended with code {self._head.wait()} as it started.")

    def _settings(self) -> dict[str, str]:
        return LOOPBACK_ONLY | {"RAY_AUTH_TOKEN": self._token}


def _stop_head(head: "subprocess.Popen[str]") -> None:
    # A byte as well as the end of input: a forked child of this process may hold the pipe open.
    head.communicate("\n")


def _restore_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
