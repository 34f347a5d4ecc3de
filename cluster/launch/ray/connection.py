"""Calling Ray, which may die at any moment.

A call to a Ray whose GCS has died never returns, and nothing can interrupt it. So each call runs on a thread of its
own, which the caller can abandon. The loss itself shows at this process's raylet: Ray is of no use to a driver without
it, and it exits when it gives up on the GCS. A lost connection stays lost; `Runtime.connect` makes the next one.
"""

import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError

from shardstep.cluster.api.errors import Unavailable
from shardstep.cluster.launch.interface import GroupFailed, Stopping
from shardstep.cluster.launch.ray.hosts import Host

T = TypeVar("T")

_POLL_SECONDS = 0.1
_ANSWER_SECONDS = 60.0
_CLEANUP_SECONDS = 5.0
_SETTLE_SECONDS = 2.0  # A call that has not returned by then is waiting for the GCS, where it does no harm.
_RETRY_SECONDS = 1.0
_SHUT_DOWN = "Ray was shut down while the pool was open."


class Connection:
    """Make one after `ray.init`, and `close` it before `ray.shutdown`."""

    def __init__(self, is_embedded: bool) -> None:
        self._is_embedded = is_embedded
        self._loss: str | None = None
        self._lock = threading.Lock()
        self._calls: set[Future[Any]] = set()
        self._socket: socket.socket | None = None
        self._node = ray.get_runtime_context().get_node_id()
        raylet = next(Host.of(node) for node in self.call(ray.nodes) if node["NodeID"] == self._node)
        threading.Thread(target=self._watch, args=(raylet,), name="shardstep-raylet", daemon=True).start()

    @property
    def is_lost(self) -> bool:
        """Whether Ray has died, which is not the same as being shut down."""
        return self._loss not in (None, _SHUT_DOWN)

    def check(self, stopping: threading.Event | None = None) -> bool:
        """Raises if Ray has gone or the pool is ending. Only an embedded Ray's loss is one to recover from."""
        if self._loss:
            raise (GroupFailed if self._is_embedded and self.is_lost else Unavailable)(self._loss)
        if stopping and stopping.is_set():
            raise Stopping
        return True

    def check_own_node(self, stopping: threading.Event) -> None:
        """Ray can give up on a node whose raylet has not exited, because it hangs or is still shutting down."""
        if not any(node["Alive"] and node["NodeID"] == self._node for node in self.call(ray.nodes, stopping)):
            self._note_raylet_gone()
        self.check()

    def call(self, function: Callable[[], T], stopping: threading.Event | None = None) -> T:
        """Waits for the function's result, but only for as long as `check` passes."""
        answer = self._begin(function, stopping)
        for _ in range(round(_ANSWER_SECONDS / _POLL_SECONDS)):  # Not by the clock: this process may be suspended.
            if wait([answer], _POLL_SECONDS).done:
                if answer.exception():
                    self.check()
                return answer.result()
            self.check(stopping)
        silence = f"Ray did not answer for {_ANSWER_SECONDS:g} s."
        if self._is_embedded:
            self._lose(silence)
        raise GroupFailed(silence)

    def try_call(self, function: Callable[[], T]) -> T | None:
        """For cleaning up. Returns None if Ray has gone, fails or is slow to answer."""
        # Python 3.12.0 to 3.12.2 raise a RuntimeError for a thread that is started at exit.
        with suppress(Unavailable, RayError, TimeoutError, RuntimeError):
            return self._begin(function, None).result(_CLEANUP_SECONDS)
        return None

    def close(self) -> None:
        """No call begins after this. During `ray.shutdown` one would end the process, and later start another Ray."""
        self._lose(_SHUT_DOWN)
        if self._socket:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
        wait(self._calls.copy(), _SETTLE_SECONDS)

    def _begin(self, function: Callable[[], T], stopping: threading.Event | None) -> "Future[T]":
        answer: Future[T] = Future()

        def run() -> None:
            try:
                answer.set_result(function())
            except Exception as error:
                answer.set_exception(error)

        with self._lock:
            self.check(stopping)
            threading.Thread(target=run, name="shardstep-ray-call", daemon=True).start()
            self._calls.add(answer)
        answer.add_done_callback(self._calls.discard)
        return answer

    def _watch(self, raylet: Host) -> None:
        """Sleeps on a connection to the raylet, and connects again when that ends. Only a refusal proves a death."""
        while not self._loss:
            try:
                with socket.create_connection(raylet) as self._socket:
                    while not self._loss and self._socket.recv(4096):
                        pass
            except ConnectionRefusedError:
                self._note_raylet_gone()
            except ConnectionResetError:
                continue
            except OSError:  # Such as a lack of file descriptors.
                time.sleep(_RETRY_SECONDS)

    def _note_raylet_gone(self) -> None:
        if self._is_embedded:
            self._lose("A process of the embedded Ray was killed or crashed.")
        else:
            self._lose(
                "This process has lost the Ray cluster: the raylet of its node has died, or has given up on the "
                "cluster's head. Open a new pool when Ray runs on this node again."
            )

    def _lose(self, cause: str) -> None:
        with self._lock:
            self._loss = self._loss or cause
