"""Accepting HTTP connections. uvicorn by itself takes any number, and waits for ever for a request's headers."""

import asyncio
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from shardstep.cluster.serve.common.connection_limits import HEADER_SECONDS, connection_budget

_GRACE_SECONDS = 0.5  # Enough for a client that means to send a request to do so, TLS included.
_PAUSE_SECONDS = 0.01


class HttpConnections:
    """At the limit, the connection that has been unused for longest makes way for a new one."""

    def __init__(self, server: uvicorn.Server, limit: int, num_keys: int) -> None:
        self._server, self._limit = server, limit
        self._busy = connection_budget(limit, num_keys)
        self._open: dict[HttpConnection, asyncio.Task[None]] = {}
        self._unused_since: dict[HttpConnection, float] = {}
        """When each connection without a call was last used. The oldest comes first."""

    async def accept(self, listener: socket.socket) -> None:
        """Runs until it is cancelled. Clients that find no room wait in the backlog, which takes no descriptor."""
        listener.setblocking(False)
        while True:
            try:
                accepted, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # The client has gone already, or something else has used up the descriptors.
                await asyncio.sleep(_PAUSE_SECONDS)
                continue
            connection = HttpConnection(self._server, accepted, self)
            self._open[connection] = asyncio.create_task(self._serve(connection))
            self._unused_since[connection] = time.monotonic()
            await self._make_room()

    @contextmanager
    def carrying_call(self, connection: "HttpConnection", owner: str) -> Iterator[None]:
        with self._busy.holding(owner, 1):
            self._unused_since.pop(connection, None)
            try:
                yield
            finally:
                if connection in self._open:
                    self._unused_since[connection] = time.monotonic()

    def note_response(self, connection: "HttpConnection") -> None:
        if self._unused_since.pop(connection, None) is not None:
            self._unused_since[connection] = time.monotonic()

    async def drop_all(self) -> None:
        for connection in self._open:
            connection.drop()
        await asyncio.gather(*self._open.values())

    async def _serve(self, connection: "HttpConnection") -> None:
        try:
            await connection.serve()
        finally:
            del self._open[connection]
            self._unused_since.pop(connection, None)

    async def _make_room(self) -> None:
        while len(self._open) > self._limit:
            oldest, since = next(iter(self._unused_since.items()), (None, 0.0))
            if oldest and time.monotonic() - since >= _GRACE_SECONDS:
                oldest.drop()
                await asyncio.wait([self._open[oldest]])
            else:
                await asyncio.sleep(_PAUSE_SECONDS)


class HttpConnection(H11Protocol):
    """The server drops it if a request's headers, or the rest of a refused request's body, arrive too late."""

    def __init__(self, server: uvicorn.Server, accepted: socket.socket, connections: HttpConnections) -> None:
        # The routes find this in each request's state.
        state = {"carrying_call": partial(connections.carrying_call, self)}
        super().__init__(server.config, server.server_state, state)
        self._socket, self._connections = accepted, connections
        self._closed = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = self.loop.call_later(HEADER_SECONDS, self.drop)

    async def serve(self) -> None:
        """Returns when the connection has closed."""
        try:
            await self.loop.connect_accepted_socket(lambda: self, self._socket, ssl=self.config.ssl)
            await self._closed.wait()
        except OSError:  # The TLS handshake failed.
            pass
        finally:
            self._stop_timer()

    def drop(self) -> None:
        if self.transport:
            self.transport.abort()
        else:  # During the TLS handshake, the protocol has no transport yet.
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._is_between_requests() and not self._timer:
            self._timer = self.loop.call_later(HEADER_SECONDS, self.drop)

    def handle_events(self) -> None:
        super().handle_events()
        if not self._is_between_requests():
            self._stop_timer()

    def on_response_complete(self) -> None:
        self._connections.note_response(self)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._closed.set()
        self.app_state.clear()  # The state refers back to this connection, which would make a cycle.
        super().connection_lost(exc)

    def _is_between_requests(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
