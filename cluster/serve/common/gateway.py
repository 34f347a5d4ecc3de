"""The way from a server's event loop into the pool, for gRPC and HTTP alike."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from shardstep.cluster.api.checks import Request
from shardstep.cluster.api.errors import ShardstepError
from shardstep.cluster.api.handle import Handle
from shardstep.cluster.serve.common.fairness import FairThreads, Quota
from shardstep.cluster.serve.common.keys import Keys
from shardstep.cluster.serve.common.metrics import Metrics
from shardstep.cluster.serve.common.tracing import Tracing

if TYPE_CHECKING:
    from shardstep.cluster.driver import Driver

T = TypeVar("T")

STALLED_READER_SECONDS = 300.0
"""A reader that takes nothing for this long is dropped. Its answer cannot be kept for ever."""
UPLOAD_SECONDS = 30.0
"""For a gRPC message to arrive, or the next part of an HTTP body."""
_SMALL_BYTES = 1 << 16
_MAX_ARRIVING_BYTES = 256 << 20


@dataclass(frozen=True)
class Caller:
    owner: str
    route: str
    headers: Mapping[str, str]


class Gateway:
    """Checking and tokenising happen on threads. What may take long has threads of its own, and so delays no other.

    Threads, places in the queue and the bytes that are arriving are all shared out between the keys.
    """

    def __init__(self, pool: "Driver", keys: Keys) -> None:
        self.pool = pool
        self.metrics = Metrics(pool)
        self._keys = keys
        self._tracing = Tracing(pool.model_name)
        self._quick = FairThreads("quick", num_threads=4, most_for_one=2)
        self._large = FairThreads("large", num_threads=4, most_for_one=2)
        self._grammars = FairThreads("grammars", num_threads=4, most_for_one=2)
        self._replies = FairThreads("replies", num_threads=2, most_for_one=1)
        self._handles: dict[tuple[str, str], Handle] = {}
        self._arrivals: defaultdict[str, set[object]] = defaultdict(set)
        unit = "bytes of large requests that are arriving or wait to be tokenised"
        self._arriving_bytes = Quota(_MAX_ARRIVING_BYTES, len(keys), unit, "Try again later.")

    def identify(self, route: str, headers: Mapping[str, str]) -> Caller:
        with self.counting_refusals():
            return Caller(self._keys.owner_of(headers.get("authorization")), route, headers)

    @contextmanager
    def counting_refusals(self) -> Iterator[None]:
        try:
            yield
        except ShardstepError as error:
            self.metrics.note_refusal(error.code)
            raise

    def admitting(self, place: AbstractContextManager[None]) -> ExitStack:
        """Takes a place, to be given back at the end of a `with` block. A refusal of it is counted."""
        with self.counting_refusals():
            held = ExitStack()
            held.enter_context(place)
            return held

    @contextmanager
    def holding(self, caller: Caller) -> Iterator[Callable[[int], None]]:
        """Refuses at once if the queue is full. Yields a function that is told how many bytes have arrived so far."""
        with self.counting_refusals(), self._arriving_bytes.holding(caller.owner) as hold:
            self.pool.dispatcher.check_room(caller.owner, len(self._arrivals[caller.owner]))
            yield lambda num_bytes: hold(num_bytes if num_bytes > _SMALL_BYTES else 0)

    async def prepare(self, function: Callable[[], T], caller: Caller, num_bytes: int) -> T:
        """Parse or tokenise a request of that size."""
        with self._arriving(caller, num_bytes):
            return await asyncio.wrap_future(self._threads(num_bytes, False).submit(caller.owner, function))

    async def encode_reply(self, function: Callable[[], T], caller: Caller) -> T:
        """Encode one part of a long reply. Replies take turns part by part."""
        return await asyncio.wrap_future(self._replies.submit(caller.owner, function))

    @asynccontextmanager
    async def open(
        self, make_request: Callable[[], Request], caller: Caller, num_bytes: int, has_grammar: bool
    ) -> AsyncIterator[Handle]:
        """The request lasts no longer than the block."""

        def start(place: object) -> Handle:
            self._arrivals[caller.owner].discard(place)  # Else it would count twice for a moment.
            return self.pool.start(replace(make_request(), owner=caller.owner))

        with self._tracing.span(caller.route, caller.headers) as note_handle:
            with self._arriving(caller, num_bytes) as place:
                starting = self._threads(num_bytes, has_grammar).submit(caller.owner, partial(start, place))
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
                note_handle(handle)
                if self._handles.get(key) is handle:
                    del self._handles[key]

    def cancel(self, request_id: str, caller: Caller) -> None:
        if handle := self._handles.get((caller.owner, request_id)):
            handle.cancel()

    def close(self) -> None:
        for threads in (self._quick, self._large, self._grammars, self._replies):
            threads.close()
        self._tracing.close()

    @contextmanager
    def _arriving(self, caller: Caller, num_bytes: int) -> Iterator[object]:
        """A request that waits to be parsed or tokenised takes a place in the queue too. Yields that place."""
        with self.holding(caller) as hold:
            hold(num_bytes)
            self._arrivals[caller.owner].add(place := object())
            try:
                yield place
            finally:
                self._arrivals[caller.owner].discard(place)

    def _threads(self, num_bytes: int, has_grammar: bool) -> FairThreads:
        return self._large if num_bytes > _SMALL_BYTES else self._grammars if has_grammar else self._quick


def _cancel_if_started(starting: "Future[Handle]") -> None:
    if not starting.cancelled() and starting.exception() is None:
        starting.result().cancel()
