"""uvicorn, on an event loop whose signals are not its own."""

import asyncio
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from shardstep.cluster.serve.common.connection_limits import IDLE_SECONDS
from shardstep.cluster.serve.common.gateway import STALLED_READER_SECONDS, Gateway
from shardstep.cluster.serve.common.listen_config import ListenConfig
from shardstep.cluster.serve.http.connections import Connections
from shardstep.cluster.serve.http.routes import make_app


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


class HttpServer:
    def __init__(self, gateway: Gateway, listen_config: ListenConfig, port: int, max_connections: int) -> None:
        self._listener, tls = listen_config.listen(port), listen_config.tls
        for level, option, value in (  # Connections inherit these.
            (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),  # Else a reply's body waits 40 ms behind its head.
            (socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(STALLED_READER_SECONDS * 1000)),
            (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, IDLE_SECONDS),
            (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
        ):
            self._listener.setsockopt(level, option, value)
        self.url = f"{'https' if tls.cert else 'http'}://{listen_config.address(self._listener.getsockname()[1])}"
        config = uvicorn.Config(
            make_app(gateway),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=IDLE_SECONDS,
            ssl_certfile=tls.cert,
            ssl_keyfile=tls.key,
            ssl_ca_certs=tls.ca,
            ssl_cert_reqs=ssl.CERT_REQUIRED if tls.ca else ssl.CERT_NONE,
        )
        config.load()
        self._uvicorn = _Uvicorn(config)
        self._connections = Connections(self._uvicorn, max_connections, len(listen_config.keys))

    async def start(self) -> None:
        """uvicorn gets no socket to listen on, only the connections that have been accepted for it."""
        self._serving = asyncio.create_task(self._uvicorn.serve([]))
        self._accepting = asyncio.create_task(self._connections.accept(self._listener))

    async def finish(self) -> None:
        """Takes no more requests, and returns when the open ones have ended."""
        await self._stop_accepting()
        self._uvicorn.should_exit = True
        await self._serving

    async def abort(self) -> None:
        await self._stop_accepting()
        self._uvicorn.force_exit = True
        await self._connections.drop_all()
        await self.finish()

    async def _stop_accepting(self) -> None:
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        self._listener.close()
