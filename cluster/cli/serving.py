"""A pool behind a server, until a signal or a failure."""

import asyncio
import gc
import logging
import resource
import signal
import threading
from contextlib import suppress

import uvloop

from shardstep.cluster.api.errors import ShardstepError, Unavailable
from shardstep.cluster.api.options import Options
from shardstep.cluster.cli.tables import format_size
from shardstep.cluster.driver import Driver
from shardstep.cluster.serve.common.listen_config import ListenConfig
from shardstep.cluster.serve.common.tracing import choose_protocol
from shardstep.cluster.serve.server import Server, warm_up

logger = logging.getLogger(__name__)


def serve_pool(options: Options, listen_config: ListenConfig, drain_timeout: float) -> None:
    choose_protocol()
    if warning := listen_config.check():
        logger.warning("%s", warning)
    logger.info("Starting %s with tp=%d and replicas=%d.", options.model, options.tp, options.replicas)
    # The pool comes first: it forks, and forking beside a live gRPC server can abort.
    with Driver(options) as driver:
        warm_up(driver)
        _log_pool(driver)
        logger.info("Ready after %s.", driver.phases)
        with suppress(ValueError, OSError):  # Each HTTP stream takes a descriptor, and the usual limit is 1,024.
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        gc.freeze()  # Else the collector walks all of transformers' objects now and then, and every stream waits.
        signals = uvloop.run(_serve(driver, listen_config, drain_timeout))
        if driver.status().state == "failed":
            raise ShardstepError("The pool has failed, so the server has stopped.")
    if signal.SIGINT in signals:
        raise KeyboardInterrupt


def _log_pool(driver: Driver) -> None:
    layout, status = driver.layout, driver.status()
    logger.info(
        "The model is %s in %s, with a context of %s tokens. Results are %s.",
        driver.model_name,
        layout.config.dtype,
        f"{layout.max_context:,}",
        "exact" if status.exact else "not exact",
    )
    for worker in status.workers:
        logger.info(
            "Replica %d, rank %d: process %d on node %.8s, device %s, %s kernels; %s of weights and up to %s of cache.",
            *(worker.replica, worker.rank, worker.pid, worker.node, worker.device, worker.kernels),
            *(format_size(worker.weight_bytes), format_size(worker.cache_bytes)),
        )
    logger.info("The cache of a replica holds %s tokens.", f"{driver.fleet.shown[0].cache_tokens:,}")


async def _serve(driver: Driver, listen_config: ListenConfig, drain_timeout: float) -> list[signal.Signals]:
    """Returns the signals that stopped the server."""
    server, signals = Server(driver, listen_config), list[signal.Signals]()

    def stop(received: signal.Signals) -> None:
        signals.append(received)
        grace = drain_timeout if signals == [signal.SIGTERM] else 0
        logger.info(f"Letting open requests finish, for up to {grace:g} s." if grace else "Stopping.")
        server.deliver_within(grace)
        retry = Unavailable("The server is shutting down. Retry the request on another, or later.")
        threading.Thread(target=driver.close, args=(True, grace, retry)).start()

    for each in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(each, stop, each)
    await server.start()
    if server.http_url:
        logger.info("OpenAI's HTTP is at %s", server.http_url)
    else:
        logger.info("Only gRPC is served. --http-port adds OpenAI's and Anthropic's APIs.")
    logger.info("Serving on %s", server.address)
    await server.serve_until_pool_ends()
    return signals
