"""The way from a server's event loop to the driver. The gRPC and HTTP servers use the driver only through it."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from shardstep.cluster.api.change import Change
from shardstep.cluster.api.checks import Request
from shardstep.cluster.api.errors import ShardstepError
from shardstep.cluster.api.handle import Handle
from shardstep.cluster.driver import Driver
from shardstep.cluster.serve.common.access_log import AccessRecord
from shardstep.cluster.serve.common.fairness import FairExecutor, KeyBudget
from shardstep.cluster.serve.common.keys import Keys
from shardstep.cluster.serve.common.metrics import Metrics
from shardstep.cluster.serve.common.tracing import Tracing

T = TypeVar("T")

_SMALL_BYTES = 1 << 16
_MAX_ARRIVING_BYTES = 256 << 20


@dataclass(frozen=True)
class Caller:
    owner: str
    """Stands for the caller's API key. Each owner has its own request ids, cached prefixes and share of the server."""
    route: str
    headers: Mapping[str, str]
    access: AccessRecord


class Gateway:
    """Checks keys, prepares requests on threads, and records metrics and traces.

    Large requests and grammars have threads of their own, so they delay no small request. The keys share the threads,
    the queue and the memory for requests that are arriving.
    """

    def __init__(self, driver: Driver, keys: Keys) -> None:
        self._driver, self._keys = driver, keys
        driver.has_remote_callers = True
        self.served_names, self.tokenizer = driver.served_names, driver.tokenizer
        self.accepted_names = (*driver.served_names, driver.model_name)
        self.max_context, self.max_queue = driver.layout.max_context, driver.options.max_queue
        self.status, self.tokenize = driver.status, driver.tokenize
        self.metrics = driver.dispatcher.meter = Metrics(driver)
        self._tracing = Tracing(driver.model_name)
        self._small, self._large, self._grammars = (FairExecutor(name, 4) for name in ("small", "large", "grammars"))
        self._replies = FairExecutor("replies", 2)
        self._handles: dict[tuple[str, str], Handle] = {}
        self._arrivals: defaultdict[str, set[object]] = defaultdict(set)
        unit = "bytes of large requests that are arriving or wait to be tokenised"
        self._arriving_bytes = KeyBudget(_MAX_ARRIVING_BYTES, len(keys), unit, "Try again later.")

    def authenticate(
        self, route: str, headers: Mapping[str, str], access: AccessRecord, as_admin: bool = False
    ) -> Caller:
        find_owner = self._keys.admin_of if as_admin else self._keys.owner_of
        with self._counting_refusals():
            owner = find_owner(headers.get("authorization"), headers.get("x-api-key"))
        return Caller(owner, route, headers, access)

    @contextmanager
    def holding(self, resource: AbstractContextManager[None]) -> Iterator[None]:
        """Like `with resource`, but a refusal to give the resource is counted in the metrics."""
        with ExitStack() as held:
            with self._counting_refusals():
                held.enter_context(resource)
            yield

    @contextmanager
    def receiving(self, caller: Caller) -> Iterator[Callable[[int], None]]:
        """Refuses at once if the queue is full. Yields a function that is told how many bytes have arrived so far."""
        with self._counting_refusals(), self._arriving_bytes.holding(caller.owner) as hold:
            self._driver.dispatcher.check_room(caller.owner, len(self._arrivals[caller.owner]))
            yield lambda num_bytes: hold(num_bytes if num_bytes > _SMALL_BYTES else 0)

    async def prepare(self, function: Callable[[], T], caller: Caller, num_bytes: int) -> T:
        """Runs a function that parses or tokenises a request of that size, on a thread."""
        with self._arriving(caller, num_bytes):
            return await asyncio.wrap_future(self._executor(num_bytes, False).submit(caller.owner, function))

    async def encode_reply(self, function: Callable[[], T], caller: Caller) -> T:
        """Runs a function that encodes one part of a long reply, on a thread. Replies take turns part by part."""
        return await asyncio.wrap_future(self._replies.submit(caller.owner, function))

    @asynccontextmanager
    async def submit(
        self, make_request: Callable[[], Request], caller: Caller, num_bytes: int, has_grammar: bool
    ) -> AsyncIterator[Handle]:
        """Starts a request, and cancels it at the end of the block."""

        def start(arrival: object) -> Handle:
            self._arrivals[caller.owner].discard(arrival)  # Otherwise it would count twice in the queue for a moment.
            return self._driver.start(replace(make_request(), owner=caller.owner))

        with self._tracing.span(caller.route, caller.headers) as record_outcome:
            with self._arriving(caller, num_bytes) as arrival:
                starting = self._executor(num_bytes, has_grammar).submit(caller.owner, partial(start, arrival))
                try:
                    handle = await asyncio.wrap_future(starting)
                except asyncio.CancelledError:
                    starting.add_done_callback(_cancel_if_started)
                    raise
            key = caller.owner, handle.request_id
            self._handles[key] = handle
            try:
                yield handle
            finally:
                handle.cancel()
                record_outcome(handle)
                if summary := handle.buffer.summary:
                    caller.access.add_request(summary)
                if self._handles.get(key) is handle:
                    del self._handles[key]

    async def change(self, change: Change) -> int:
        """Each has its own thread, so that changes that wait cannot keep out the one that they wait for."""
        outcome = Future[int]()
        outcome.set_running_or_notify_cancel()

        def run() -> None:
            try:
                outcome.set_result(self._driver.change(change))
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=run, name="shardstep-change", daemon=True).start()
        return await asyncio.wrap_future(outcome)

    @property
    def adapters(self) -> Collection[str]:
        return self._driver.dispatcher.adapters.keys()

    def cancel(self, request_id: str, caller: Caller) -> None:
        if handle := self._handles.get((caller.owner, request_id)):
            handle.cancel()

    def release(self, request_id: str, caller: Caller) -> None:
        self._driver.release(request_id, caller.owner)

    def close(self) -> None:
        for part in (self._small, self._large, self._grammars, self._replies, self._tracing):
            part.close()

    @contextmanager
    def _counting_refusals(self) -> Iterator[None]:
        try:
            yield
        except ShardstepError as error:
            self.metrics.note_refusal(error.code)
            raise

    @contextmanager
    def _arriving(self, caller: Caller, num_bytes: int) -> Iterator[object]:
        """A request that waits to be parsed or tokenised counts in the queue too. Yields its entry in `_arrivals`."""
        with self.receiving(caller) as hold:
            hold(num_bytes)
            self._arrivals[caller.owner].add(arrival := object())
            try:
                yield arrival
            finally:
                self._arrivals[caller.owner].discard(arrival)

    def _executor(self, num_bytes: int, has_grammar: bool) -> FairExecutor:
        return self._large if num_bytes > _SMALL_BYTES else self._grammars if has_grammar else self._small


def _cancel_if_started(starting: Future[Handle]) -> None:
    if not starting.cancelled() and starting.exception() is None:
        starting.result().cancel()
