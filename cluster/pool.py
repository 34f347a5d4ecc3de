"""The public face of a pool in this process. driver.py does the work."""

import _thread
import os
import weakref
from typing import Any

from shardstep.cluster.api.change import Change
from shardstep.cluster.api.checks import Request
from shardstep.cluster.api.frontend import Frontend
from shardstep.cluster.api.handle import Handle
from shardstep.cluster.api.options import resolve_options
from shardstep.cluster.api.results import Status
from shardstep.cluster.driver import Driver


class Pool(Frontend):
    """A model on groups of Ray actors. The constructor returns once one is ready. Safe to use from any thread.

    `options` are those of the command line, with underscores. One that is not given is read from its SHARDSTEP_*
    variable. A pool that nothing refers to any more finishes its requests and closes.
    """

    def __init__(self, model: "str | os.PathLike[str] | None" = None, **options: Any) -> None:
        self._driver = Driver(resolve_options({"model": model, **options}))
        self._max_in_flight = self._driver.options.max_open_requests
        self._finalizer = weakref.finalize(self, _close_in_background, self._driver)
        self._finalizer.atexit = False

    def release(self, request_id: str) -> None:
        self._driver.release(request_id)

    def status(self) -> Status:
        return self._driver.status()

    def close(self, drain: bool = True, timeout: float | None = None) -> None:
        self._finalizer.detach()
        self._driver.close(drain, timeout)

    def _start(self, request: Request) -> Handle:
        return self._driver.start(request)

    def _change(self, change: Change) -> int:
        return self._driver.change(change)


def _close_in_background(driver: Driver) -> None:
    """The garbage collector may call this inside any lock, even one that starting a `threading.Thread` takes."""
    _thread.start_new_thread(driver.close, ())
