"""Fewer and larger chunks while many streams are open, since sending a chunk costs far more than a token."""

import asyncio
from collections.abc import AsyncIterator

from shardstep.cluster.api.buffer import ResultBuffer
from shardstep.cluster.api.results import Chunk
from shardstep.cluster.api.waking import from_any_thread

_FEW_STREAMS = 8
_SECONDS_PER_STREAM = 0.0004
_MAX_PAUSE_SECONDS = 0.05


class Pacer:
    """For one event loop. No pause comes before a stream's first chunk, and the end of its request cuts one short."""

    def __init__(self) -> None:
        self._num_streams = 0

    async def read(self, buffer: ResultBuffer) -> AsyncIterator[Chunk]:
        woken, cursors = asyncio.Event(), buffer.new_cursors()
        wake = from_any_thread(woken.set)
        self._num_streams += 1
        try:
            while cursors:
                with buffer.listening(wake):
                    while not (chunks := buffer.read_chunks(cursors)):
                        await woken.wait()
                        woken.clear()
                for chunk in chunks:
                    yield chunk
                if (pause := self._choose_pause()) > 0:
                    with buffer.listening(wake, only_to_the_end=True):
                        if buffer.summary is None:
                            await _wait(woken, pause)
        finally:
            self._num_streams -= 1

    def _choose_pause(self) -> float:
        return min((self._num_streams - _FEW_STREAMS) * _SECONDS_PER_STREAM, _MAX_PAUSE_SECONDS)


async def _wait(event: asyncio.Event, seconds: float) -> None:
    event.clear()
    timer = asyncio.get_running_loop().call_later(seconds, event.set)
    try:
        await event.wait()
    finally:
        timer.cancel()
