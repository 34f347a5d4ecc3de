"""Runs the gRPC and HTTP servers on one event loop, until the driver closes or fails."""

import asyncio
import time
from contextlib import suppress

from shardstep.cluster.api.errors import ShardstepError
from shardstep.cluster.api.results import HEALTHY_STATES
from shardstep.cluster.driver import Driver
from shardstep.cluster.serve.common.connection_limits import max_connections
from shardstep.cluster.serve.common.gateway import Gateway
from shardstep.cluster.serve.common.listen_config import ListenConfig
from shardstep.cluster.serve.grpc.server import GrpcServer
from shardstep.cluster.serve.http.server import HttpServer
from shardstep.engine.core.sampling import Sampling

_WATCH_SECONDS = 0.1
_FLUSH_SECONDS = 2.0


def warm_up(driver: Driver) -> None:
    """Spares the first requests the cost of the chat template, a step's buffers and the grammars' index of tokens."""
    with suppress(ShardstepError):  # Not every model has a template.
        driver.tokenize([{"role": "user", "content": "a"}])
    prompts = [[0]] * driver.fleet.num_serving
    for regex in (".*", None):  # Not every tokeniser allows grammars.
        if not driver.generate(prompts, Sampling(max_tokens=2, n=1, regex=regex))[0].error:
            break
    driver.phases.end("warm-up")


class Server:
    def __init__(self, driver: Driver, config: ListenConfig) -> None:
        self._deliver_until = 0.0
        self._gateway, has_http = Gateway(driver, config.keys), config.http_port is not None
        grpc_limit, http_limit = max_connections(len(driver.status().workers), has_http)
        self._grpc = GrpcServer(self._gateway, config, grpc_limit)
        self._http = HttpServer(self._gateway, config, http_limit) if has_http else None
        self._servers: list[GrpcServer | HttpServer] = [self._grpc, self._http] if self._http else [self._grpc]
        self.address, self.http_url = self._grpc.address, self._http.url if self._http else None

    async def start(self) -> None:
        for server in self._servers:
            await server.start()

    def deliver_within(self, seconds: float) -> None:
        """Once the pool has ended, slow readers have until that long from now to take the rest of their answers."""
        self._deliver_until = time.monotonic() + seconds

    async def serve_until_pool_ends(self) -> None:
        """Health follows the pool: NOT_SERVING while it recovers, and from the moment it drains or fails."""
        while (state := self._gateway.status().state) not in ("closed", "failed"):
            await self._grpc.set_health(state in HEALTHY_STATES)
            await asyncio.sleep(_WATCH_SECONDS)
        delivering = asyncio.gather(*(server.finish() for server in self._servers))
        while not delivering.done() and time.monotonic() < self._deliver_until:
            await asyncio.wait([delivering], timeout=_WATCH_SECONDS)
        await asyncio.wait([delivering], timeout=_FLUSH_SECONDS)
        await self.abort()

    async def abort(self) -> None:
        for server in self._servers:
            await server.abort()
        self._gateway.close()
