"""Sharing a server's threads, bytes and connections between its API keys."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from shardstep.cluster.api.errors import Overloaded

T = TypeVar("T")

_LARGEST_SHARE = 0.75


class KeyBudget:
    """Bytes or connections that API keys share. Only the event loop may use it.

    What a key holds cannot be taken back, so a part is always kept for the next key: each may hold three quarters of
    what the others leave. A server's only key may hold everything.
    """

    def __init__(self, capacity: int, num_keys: int, unit: str, advice: str) -> None:
        self._capacity, self._unit, self._advice = capacity, unit, advice
        self._share = _LARGEST_SHARE if num_keys > 1 else 1
        self._held: Counter[str] = Counter()
        self.total = 0

    @contextmanager
    def holding(self, owner: str, amount: int = 0) -> Iterator[Callable[[int], None]]:
        """Yields a function that raises the amount held to a new figure. Either may raise `Overloaded`."""
        held = 0

        def grow(wanted: int) -> None:
            nonlocal held
            own, more = self._held[owner], wanted - held
            allowed = int((self._capacity - (self.total - own)) * self._share)
            if more > 0 and own + more > allowed:
                whose = "This key's share" if self._share < 1 else "The limit"
                raise Overloaded(f"{whose} is {allowed:,} {self._unit}, and {own:,} are taken. {self._advice}")
            self._held[owner] += more
            self.total, held = self.total + more, wanted

        try:
            grow(amount)
            yield grow
        finally:
            grow(0)


class FairExecutor:
    """A thread pool in which owners take turns. One gets at most half the threads, so its backlog delays no other."""

    def __init__(self, name: str, num_threads: int) -> None:
        self._threads = ThreadPoolExecutor(num_threads, f"shardstep-{name}")
        self._max_per_owner = max(num_threads // 2, 1)
        self._lock = threading.Lock()
        self._waiting: dict[str, dict[Future[Any], Callable[[], Any]]] = {}
        """Each owner's jobs. The owner whose turn is next comes first."""
        self._running: Counter[str] = Counter()

    def submit(self, owner: str, function: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            self._waiting.setdefault(owner, {})[future] = function
        future.add_done_callback(partial(self._forget, owner))
        self._threads.submit(self._work)
        return future

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            futures = [future for jobs in self._waiting.values() for future in jobs]
        for future in futures:
            future.cancel()

    def _forget(self, owner: str, future: Future[Any]) -> None:
        """A cancelled job no longer counts against its owner, so it must not keep its request in memory."""
        with self._lock:
            if self._waiting.get(owner, {}).pop(future, None) and not self._waiting[owner]:
                del self._waiting[owner]

    def _work(self) -> None:
        while True:
            with self._lock:
                owner = min(self._waiting, key=self._running.__getitem__, default=None)
                if owner is None or self._running[owner] >= self._max_per_owner:
                    return
                jobs = self._waiting.pop(owner)
                function = jobs.pop(future := next(iter(jobs)))
                if jobs:
                    self._waiting[owner] = jobs
                self._running[owner] += 1
            try:
                if future.set_running_or_notify_cancel():
                    future.set_result(function())
            except BaseException as error:  # A panic in a library's Rust code is no Exception.
                future.set_exception(error)
            with self._lock:
                self._running[owner] -= 1
