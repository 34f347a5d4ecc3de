"""uvicorn, on an event loop whose signals are not its own."""

import asyncio
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from shardstep.cluster.http.app import make_app
from shardstep.cluster.serving.doors import BACKLOG, Doors
from shardstep.cluster.serving.gateway import STALLED_READER_SECONDS, Gateway

_KEEP_ALIVE_SECONDS = 75  # Longer than clients and load balancers keep an idle connection, so that they close first.


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


class HttpServer:
    def __init__(self, gateway: Gateway, doors: Doors, port: int) -> None:
        self._listener, tls = doors.listen(port), doors.tls
        for level, option, value in (  # Connections inherit these.
            (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),  # Else a reply's body waits 40 ms behind its head.
            (socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(STALLED_READER_SECONDS * 1000)),
            (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEP_ALIVE_SECONDS),
            (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
        ):
            self._listener.setsockopt(level, option, value)
        self.url = f"{'https' if tls.cert else 'http'}://{doors.address(self._listener.getsockname()[1])}"
        config = uvicorn.Config(
            make_app(gateway),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            ssl_certfile=tls.cert,
            ssl_keyfile=tls.key,
            ssl_ca_certs=tls.ca,
            ssl_cert_reqs=ssl.CERT_REQUIRED if tls.ca else ssl.CERT_NONE,
        )
        self._uvicorn = _Uvicorn(config)

    async def start(self) -> None:
        """The socket is listening already, so a connection that comes early only waits."""
        self._serving = asyncio.create_task(self._uvicorn.serve([self._listener]))

    async def finish(self) -> None:
        """Takes no more requests, and returns when the open ones have ended."""
        self._uvicorn.should_exit = True
        await self._serving

    async def abort(self) -> None:
        self._uvicorn.force_exit = True
        for connection in list(self._uvicorn.server_state.connections):
            connection.transport.abort()
        await self.finish()
