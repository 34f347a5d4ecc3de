"""gRPC and HTTP over one pool, on one event loop, until the pool ends."""

import asyncio
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from shardstep.cluster.api.errors import ShardstepError
from shardstep.cluster.api.sampling import Sampling
from shardstep.cluster.serve.common.connection_limits import ConnectionLimits
from shardstep.cluster.serve.common.gateway import Gateway
from shardstep.cluster.serve.common.listen_config import ListenConfig
from shardstep.cluster.serve.grpc.server import RpcServer
from shardstep.cluster.serve.http.server import HttpServer

if TYPE_CHECKING:
    from shardstep.cluster.driver import Driver

_WATCH_SECONDS = 0.1
_FLUSH_SECONDS = 2.0


def warm_up(pool: "Driver") -> None:
    """Else first requests would pay for the chat template, a step's buffers and the grammars' index of tokens."""
    with suppress(ShardstepError):  # Not every model has a template.
        pool.tokenize([{"role": "user", "content": "a"}])
    prompts = [[0]] * pool.fleet.num_serving
    for regex in (".*", None):  # Nor does every tokeniser allow grammars.
        if not pool.generate(prompts, Sampling(max_tokens=2, n=1, regex=regex))[0].error:
            break
    pool.phases.end("warm-up")


class Server:
    def __init__(self, pool: "Driver", listen_config: ListenConfig) -> None:
        self._pool = pool
        self._deliver_until = 0.0
        self._gateway = Gateway(pool, listen_config.keys)
        limits = ConnectionLimits.of_this_process(len(pool.status().workers), listen_config.http_port is not None)
        self._rpc = RpcServer(self._gateway, listen_config, limits.grpc)
        self._http = (
            None
            if listen_config.http_port is None
            else HttpServer(self._gateway, listen_config, listen_config.http_port, limits.http)
        )
        self._parts: list[RpcServer | HttpServer] = [self._rpc, self._http] if self._http else [self._rpc]
        self.address, self.http_url = self._rpc.address, self._http.url if self._http else None

    async def start(self) -> None:
        for part in self._parts:
            await part.start()

    def deliver_within(self, seconds: float) -> None:
        """Once the pool has ended, slow readers have until that long from now to take the rest of their answers."""
        self._deliver_until = time.monotonic() + seconds

    async def serve_until_pool_ends(self) -> None:
        """Health follows the pool: NOT_SERVING while it recovers, and from the moment it drains or fails."""
        while (state := self._pool.status().state) not in ("closed", "failed"):
            await self._rpc.show_health(state == "serving")
            await asyncio.sleep(_WATCH_SECONDS)
        delivering = asyncio.gather(*(part.finish() for part in self._parts))
        while not delivering.done() and time.monotonic() < self._deliver_until:
            await asyncio.wait([delivering], timeout=_WATCH_SECONDS)
        await asyncio.wait([delivering], timeout=_FLUSH_SECONDS)
        await self.abort()

    async def abort(self) -> None:
        for part in self._parts:
            await part.abort()
        self._gateway.close()
