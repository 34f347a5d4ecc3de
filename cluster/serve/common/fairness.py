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


class Quota:
    """An amount that cannot be taken back once it is given, so a part is always kept for the next owner.

    An owner may hold three quarters of what the others leave, or all of it if the server has no other key. It is used
    on the event loop only.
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


class FairThreads:
    """Threads on which owners take turns. One owner never has them all, so its backlog delays no other."""

    def __init__(self, name: str, num_threads: int, most_for_one: int) -> None:
        self._threads = ThreadPoolExecutor(num_threads, f"shardstep-{name}")
        self._most_for_one = most_for_one
        self._lock = threading.Lock()
        self._waiting: dict[str, dict[Future[Any], Callable[[], Any]]] = {}
        """The owner whose turn is next comes first."""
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
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._lock:
            owner = min(self._waiting, key=self._running.__getitem__, default=None)
            if owner is None or self._running[owner] >= self._most_for_one:
                return False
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
        return True
