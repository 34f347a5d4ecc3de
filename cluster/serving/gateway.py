"""The way from a server's event loop into the pool, for gRPC and HTTP alike."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeVar

from shardstep.cluster.api.checks import Request
from shardstep.cluster.api.errors import Overloaded, ShardstepError
from shardstep.cluster.api.handle import Handle
from shardstep.cluster.serving.keys import Keys
from shardstep.cluster.serving.metrics import Metrics
from shardstep.cluster.serving.tracing import Tracing

if TYPE_CHECKING:
    from shardstep.cluster.pool import Pool

T = TypeVar("T")

STALLED_READER_SECONDS = 300.0
"""A reader that takes nothing for this long is dropped. Its answer cannot be kept for ever."""
_SMALL_BYTES = 1 << 16
_MAX_ARRIVING_BYTES = 256 << 20


@dataclass(frozen=True)
class Caller:
    owner: str
    route: str
    headers: Mapping[str, str]


class Gateway:
    """Checking and tokenising happen on threads. What may take long has threads of its own, and so delays no other."""

    def __init__(self, pool: "Pool", keys: Keys) -> None:
        self.pool = pool
        self.metrics = Metrics(pool)
        self._keys = keys
        self._tracing = Tracing(pool._model_name)
        self._quick = ThreadPoolExecutor(2, "shardstep-quick")
        self._large = ThreadPoolExecutor(2, "shardstep-large")
        self._grammars = ThreadPoolExecutor(2, "shardstep-grammars")
        self._handles: dict[tuple[str, str], Handle] = {}
        self._arrivals: set[object] = set()
        self._arriving_bytes = 0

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

    @contextmanager
    def holding(self) -> Iterator[Callable[[int], None]]:
        """Refuses at once if the queue is full. Yields a function that is told how many bytes have arrived so far."""
        held = 0

        def hold(num_bytes: int) -> None:
            nonlocal held
            more = num_bytes - held if num_bytes > _SMALL_BYTES else 0
            if self._arriving_bytes + more > _MAX_ARRIVING_BYTES:
                raise Overloaded(f"{self._arriving_bytes:,} bytes of large requests are waiting to be tokenised.")
            self._arriving_bytes, held = self._arriving_bytes + more, held + more

        with self.counting_refusals():
            self.pool._check_room(len(self._arrivals))
            try:
                yield hold
            finally:
                self._arriving_bytes -= held

    @contextmanager
    def arriving(self, num_bytes: int) -> Iterator[object]:
        """A request that waits to be parsed or tokenised takes a place in the queue too. Yields that place."""
        with self.holding() as hold:
            hold(num_bytes)
            self._arrivals.add(place := object())
            try:
                yield place
            finally:
                self._arrivals.discard(place)

    async def work(self, function: Callable[[], T], num_bytes: int) -> T:
        return await asyncio.wrap_future(self._threads(num_bytes, False).submit(function))

    @asynccontextmanager
    async def open(
        self, make_request: Callable[[], Request], caller: Caller, num_bytes: int, has_grammar: bool
    ) -> AsyncIterator[Handle]:
        """The request lasts no longer than the block."""

        def start(place: object) -> Handle:
            self._arrivals.discard(place)  # Else it would count twice for a moment, and turn others away.
            return self.pool._start(replace(make_request(), owner=caller.owner))

        with self._tracing.span(caller.route, caller.headers) as note_handle:
            with self.arriving(num_bytes) as place:
                starting = self._threads(num_bytes, has_grammar).submit(start, place)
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
        for threads in (self._quick, self._large, self._grammars):
            threads.shutdown(wait=False, cancel_futures=True)
        self._tracing.close()

    def _threads(self, num_bytes: int, has_grammar: bool) -> ThreadPoolExecutor:
        return self._large if num_bytes > _SMALL_BYTES else self._grammars if has_grammar else self._quick


def _cancel_if_started(starting: "Future[Handle]") -> None:
    if not starting.cancelled() and starting.exception() is None:
        starting.result().cancel()
