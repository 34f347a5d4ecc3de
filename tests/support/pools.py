import asyncio
import os
import shutil
import socket
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import uvloop

from shardstep import Sampling
from shardstep.cluster.serve.common.listen_config import ListenConfig
from shardstep.cluster.serve.server import Server

PROCESSORS = [
    "support.processors:force",
    "support.processors:slow",
    "support.processors:fail",
    "support.processors:report_collections",
    "support.scripted:say",
    "transformers:NoRepeatNGramLogitsProcessor",
]
SLOW = Sampling(ignore_eos=True, processor_args={"slow": {"seconds": 0.05}})
"""Runs for over ten seconds, so that a test can act while it is open."""
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "pattern": "^[a-z]{20,30}$"},
        "kind": {"enum": ["one", "two", None]},
        "sizes": {"type": "array", "items": {"type": "integer", "minimum": 1, "maximum": 999}, "maxItems": 4},
    },
    "required": ["name", "kind", "sizes"],
    "additionalProperties": False,
}
"""Whatever fits it is short."""


def greedy(max_tokens, **fields):
    return Sampling(**{"temperature": 0, "max_tokens": max_tokens, "ignore_eos": True, **fields})


def plain_environment(**variables):
    """Without what the tests' own Ray has set, so that a command has to set it itself."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    return inherited | {"PYTHONPATH": str(Path(__file__).parents[1]), **variables}


def program(name):
    """CI installs these programs. Elsewhere a test that lacks one is skipped."""
    if not (path := shutil.which(name)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def is_empty(pool):
    status = pool.status()
    return (status.running, status.waiting, status.pages_in_use) == (0, 0, 0)


@contextmanager
def serving(pool, **listen_config):
    """The real server on free loopback ports, on a thread of its own. The pool's meter is its own for that long."""
    meter = pool._driver.dispatcher.meter

    async def start():
        server = Server(pool._driver, ListenConfig(http_port=0, **listen_config))
        await server.start()
        return server

    loop = uvloop.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    server = asyncio.run_coroutine_threadsafe(start(), loop).result()
    health = asyncio.run_coroutine_threadsafe(server.serve_until_pool_ends(), loop)
    try:
        yield server
    finally:
        health.cancel()
        asyncio.run_coroutine_threadsafe(server.abort(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        pool._driver.dispatcher.meter = meter
