"""The loop that keeps a pool full of requests, for `generate` and for batch jobs."""

from collections.abc import Callable, Generator, Iterator
from functools import partial
from queue import Empty, SimpleQueue
from typing import TypeVar

from shardstep.cluster.api.errors import InvalidRequest, Overloaded, Unavailable
from shardstep.cluster.api.handle import Handle
from shardstep.cluster.api.results import Error, Result

Key = TypeVar("Key")

_RETRY_SECONDS, _TICK_SECONDS = 0.01, 0.25


def submit_all(
    requests: Iterator[tuple[Key, Callable[[], Handle]]], max_open: int
) -> Generator[tuple[Key, Result] | None, None, None]:
    """Yield each request's key and result as it ends, and None now and then while none does.

    A request is given as the call that submits it. A full queue is waited for, and a refused request gets a result with
    its error. `Unavailable` is raised only for the first request, when no work can be lost. Closing the generator
    cancels the requests that are open.
    """
    running: dict[Handle, Key] = {}
    finished: SimpleQueue[Handle] = SimpleQueue()
    upcoming = first = next(requests, None)
    try:
        while upcoming or running:
            is_queue_full = False
            if upcoming and len(running) < max_open and finished.empty():
                key, submit = upcoming
                try:
                    handle = submit()
                    running[handle] = key
                    handle.buffer.when_done(partial(finished.put, handle))
                except Overloaded:
                    is_queue_full = True
                except (InvalidRequest, Unavailable) as error:
                    if isinstance(error, Unavailable) and upcoming is first:
                        raise
                    yield key, Result(request_id="", choices=[], error=Error.of(error))
                if not is_queue_full:
                    upcoming = next(requests, None)
                    continue
            try:
                handle = finished.get(timeout=_RETRY_SECONDS if is_queue_full else _TICK_SECONDS)
            except Empty:
                yield None
            else:
                yield running.pop(handle), handle.result()
    finally:
        for handle in running:
            handle.cancel()
