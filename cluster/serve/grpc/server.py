"""The gRPC server: the service, health and reflection."""

import asyncio
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from shardstep.cluster.api.errors import ShardstepError
from shardstep.cluster.api.sizes import MAX_REQUEST_BYTES
from shardstep.cluster.serve.common.connection_limits import HEADER_SECONDS, IDLE_SECONDS
from shardstep.cluster.serve.common.gateway import Gateway
from shardstep.cluster.serve.common.listen_config import ListenConfig
from shardstep.cluster.serve.grpc.connections import GrpcConnections
from shardstep.cluster.serve.grpc.service import SERVICE_NAME, GenerationService
from shardstep.cluster.transport.tls import read_pem

_OPTIONS = (
    ("grpc.so_reuseport", 0),  # Otherwise two servers could silently share a port.
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    # The defaults drop part of a burst of a few thousand streams.
    ("grpc.server.max_pending_requests", 1 << 16),
    ("grpc.server.max_pending_requests_hard_limit", 1 << 16),
    # Without these, a frozen client is never noticed.
    ("grpc.keepalive_time_ms", 5_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    # Clients may ping the server in the same way.
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
)
_UNBOUNDED_SECONDS = 1e6


class GrpcServer:
    def __init__(self, gateway: Gateway, config: ListenConfig, max_connections: int) -> None:
        connection_options = (
            ("grpc.max_allowed_incoming_connections", max_connections),
            ("grpc.server_handshake_timeout_ms", round(HEADER_SECONDS * 1000)),
            ("grpc.http2.settings_timeout", round(HEADER_SECONDS * 1000)),
            ("grpc.max_connection_idle_ms", round(IDLE_SECONDS * 1000)),
        )
        self._server = grpc.aio.server(options=(*_OPTIONS, *connection_options))
        self._connections = GrpcConnections(max_connections, len(config.keys))
        self._health: Any = health.aio.HealthServicer()
        self._is_healthy: bool | None = None
        handlers = GenerationService(gateway, self._connections).handlers()
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)])
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection([SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server)
        address = config.address(config.port)
        key, cert, ca = map(read_pem, (config.tls.key, config.tls.cert, config.tls.ca))
        try:
            if key and cert:
                port = self._server.add_secure_port(address, grpc.ssl_server_credentials([(key, cert)], ca, bool(ca)))
            else:
                port = self._server.add_insecure_port(address)
        except RuntimeError:
            raise ShardstepError(f"Cannot listen on {address}.") from None
        self.address, self._port = config.address(port), port

    async def start(self) -> None:
        await self.set_health(True)
        await self._server.start()
        self._dropping = asyncio.create_task(self._connections.drop_idle(self._port))

    async def set_health(self, is_healthy: bool) -> None:
        if is_healthy != self._is_healthy:
            self._is_healthy, statuses = is_healthy, health_pb2.HealthCheckResponse
            for name in (health.OVERALL_HEALTH, SERVICE_NAME):
                await self._health.set(name, statuses.SERVING if is_healthy else statuses.NOT_SERVING)

    async def finish(self) -> None:
        """Takes no more calls, and returns when the open ones have ended."""
        await self._health.enter_graceful_shutdown()
        await self._server.stop(_UNBOUNDED_SECONDS)

    async def abort(self) -> None:
        self._dropping.cancel()
        await self._server.stop(0)
