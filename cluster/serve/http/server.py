"""The HTTP server: uvicorn, with our own listening socket and limits on connections."""

import asyncio
import socket
import ssl
from contextlib import nullcontext

import uvicorn

from shardstep.cluster.serve.common.connection_limits import IDLE_SECONDS, STALLED_READER_SECONDS
from shardstep.cluster.serve.common.gateway import Gateway
from shardstep.cluster.serve.common.listen_config import ListenConfig
from shardstep.cluster.serve.http.connections import HttpConnections
from shardstep.cluster.serve.http.middleware import add_middleware
from shardstep.cluster.serve.http.routes import make_app


class HttpServer:
    def __init__(self, gateway: Gateway, config: ListenConfig, max_connections: int) -> None:
        self._listener, tls = config.listen(config.http_port or 0), config.tls
        for level, option, value in (  # Connections inherit these.
            (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),  # Otherwise a body waits 40 ms behind its headers.
            (socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(STALLED_READER_SECONDS * 1000)),
            (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, IDLE_SECONDS),
            (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
        ):
            self._listener.setsockopt(level, option, value)
        self.url = f"{'https' if tls.cert else 'http'}://{config.address(self._listener.getsockname()[1])}"
        settings = uvicorn.Config(
            add_middleware(make_app(gateway), config.cors_origins),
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
        settings.load()
        self._uvicorn = uvicorn.Server(settings)
        self._uvicorn.capture_signals = nullcontext  # type: ignore[assignment]  # The command line handles signals.
        self._connections = HttpConnections(self._uvicorn, max_connections, len(config.keys))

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
