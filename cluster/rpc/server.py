"""The gRPC server: the service, health and reflection, from start to shutdown."""

import asyncio
import logging
import socket
import time
from typing import TYPE_CHECKING, Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from shardstep.cluster.api.errors import ShardstepError
from shardstep.cluster.rpc.convert import MAX_REQUEST_BYTES
from shardstep.cluster.rpc.service import GenerationService
from shardstep.proto.v1 import generation_pb2, generation_pb2_grpc

if TYPE_CHECKING:
    from shardstep.cluster.pool import Pool

logger = logging.getLogger(__name__)

SERVICE_NAME = generation_pb2.DESCRIPTOR.services_by_name["Generation"].full_name
_OPTIONS = (
    ("grpc.so_reuseport", 0),  # Else two servers share a port without a word.
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    # The defaults drop part of a burst of a few thousand streams.
    ("grpc.server.max_pending_requests", 1 << 16),
    ("grpc.server.max_pending_requests_hard_limit", 1 << 16),
    # Without these, a frozen client is never noticed.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    # Let clients check on us in the same way.
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
)
_WATCH_SECONDS = 0.1
_FLUSH_SECONDS = 2.0
_UNBOUNDED_SECONDS = 1e6


def check_port(host: str, port: int) -> None:
    """Find a taken port before the model loads, and with the system's own words for the cause."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise ShardstepError(f"Cannot listen on {_address(host, port)}: {error.strerror}.") from None


class Server:
    def __init__(self, pool: "Pool", host: str, port: int) -> None:
        self._pool = pool
        self._deliver_until = 0.0
        self._server = grpc.aio.server(options=_OPTIONS)
        self._health: Any = health.aio.HealthServicer()
        service: Any = GenerationService(pool)
        generation_pb2_grpc.add_GenerationServicer_to_server(service, self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection([SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server)
        try:
            self.address = _address(host, self._server.add_insecure_port(_address(host, port)))
        except RuntimeError:
            raise ShardstepError(f"Cannot listen on {_address(host, port)}.") from None

    async def start(self) -> None:
        await self._health.set(SERVICE_NAME, health_pb2.HealthCheckResponse.SERVING)
        await self._server.start()

    def deliver_within(self, seconds: float) -> None:
        """Once the pool has ended, slow readers have until that long from now to take the rest of their answers."""
        self._deliver_until = time.monotonic() + seconds

    async def serve_until_pool_ends(self) -> None:
        """Health follows the pool: NOT_SERVING while it recovers, and from the moment it drains or fails."""
        shown = "serving"
        while (state := self._pool.status().state) not in ("closed", "failed"):
            if state != shown:
                shown, statuses = state, health_pb2.HealthCheckResponse
                for name in (health.OVERALL_HEALTH, SERVICE_NAME):
                    await self._health.set(name, statuses.SERVING if state == "serving" else statuses.NOT_SERVING)
            await asyncio.sleep(_WATCH_SECONDS)
        await self._health.enter_graceful_shutdown()
        delivering = asyncio.ensure_future(self._server.stop(_UNBOUNDED_SECONDS))
        while not delivering.done() and time.monotonic() < self._deliver_until:
            await asyncio.wait([delivering], timeout=_WATCH_SECONDS)
        await asyncio.wait([delivering], timeout=_FLUSH_SECONDS)
        await self._server.stop(0)


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
