"""A pool behind a server, until a signal or a failure."""

import asyncio
import ipaddress
import logging
import signal
import socket
import threading
from typing import Any

from shardstep.cluster.api.errors import ShardstepError, Unavailable
from shardstep.cluster.pool import Pool
from shardstep.cluster.rpc.server import Server, check_port

logger = logging.getLogger(__name__)


def serve_pool(options: dict[str, Any], host: str, port: int, drain_timeout: float) -> None:
    check_port(host, port)
    if not ipaddress.ip_address(socket.getaddrinfo(host or None, port, flags=socket.AI_PASSIVE)[0][4][0]).is_loopback:
        logger.warning("Listening on %s with no encryption or keys: anyone who can reach it can use it.", host)
    # The pool comes first: it forks, and forking beside a live gRPC server can abort.
    with Pool(**options) as pool:
        asyncio.run(_serve(pool, host, port, drain_timeout))
        if pool.status().state == "failed":
            raise ShardstepError("The pool has failed, so the server has stopped.")


async def _serve(pool: Pool, host: str, port: int, drain_timeout: float) -> None:
    server, was_signalled = Server(pool, host, port), False

    def stop(may_drain: bool) -> None:
        nonlocal was_signalled
        grace, was_signalled = drain_timeout if may_drain and not was_signalled else 0, True
        logger.info(f"Letting open requests finish, for up to {grace:g} s." if grace else "Stopping.")
        server.deliver_within(grace)
        retry = Unavailable("The server is shutting down. Retry the request on another, or later.")
        threading.Thread(target=pool._close, args=(grace, retry)).start()

    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop, True)
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, stop, False)
    await server.start()
    logger.info("Serving on %s", server.address)
    await server.serve_until_pool_ends()
