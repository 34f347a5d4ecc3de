"""Reading a request's chunks on an event loop."""

import asyncio
from collections.abc import AsyncIterator

from shardstep.cluster.api.buffer import ResultBuffer
from shardstep.cluster.api.results import Chunk
from shardstep.cluster.api.waking import from_any_thread


async def follow(buffer: ResultBuffer, interval: float = 0) -> AsyncIterator[Chunk]:
    """After each reading, tokens gather for `interval` seconds, or until the request ends."""
    changed, cursors, wants_tokens = asyncio.Event(), buffer.new_cursors(), False
    wake = from_any_thread(changed.set)

    def on_change() -> None:
        nonlocal wants_tokens
        if wants_tokens or buffer.summary is not None:
            wants_tokens = False
            wake()

    with buffer.listening(on_change):
        while cursors:
            changed.clear()
            wants_tokens = True
            for chunk in (chunks := buffer.read_chunks(cursors)):
                yield chunk
            if buffer.summary is not None:
                continue
            if chunks and interval:
                changed.clear()
                wants_tokens, timer = False, asyncio.get_running_loop().call_later(interval, changed.set)
                try:
                    await changed.wait()
                finally:
                    timer.cancel()
            else:
                await changed.wait()
