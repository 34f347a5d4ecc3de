"""A request that lasts as long as someone reads it."""

import _thread
import gc
from collections import OrderedDict
from collections.abc import AsyncIterator, Iterator

from shardstep.cluster.api.handle import Handle
from shardstep.cluster.api.results import Chunk

# The last key is the garbage collector's phase. A callback in Python would swallow a Ctrl-C during a collection.
_collector_phases = OrderedDict.fromkeys(("start", "stop"))
gc.callbacks.append(_collector_phases.move_to_end)  # type: ignore[arg-type]


class Stream:
    """One request's chunks, for `for` or `async for`. Leaving the loop, or dropping the stream, cancels the request."""

    def __init__(self, handle: Handle) -> None:
        self.request_id = handle.request_id
        self._handle = handle
        self._chunks = iter(handle)
        self._async_chunks = aiter(handle)

    def __next__(self) -> Chunk:
        return next(self._chunks)

    async def __anext__(self) -> Chunk:
        return await anext(self._async_chunks)

    def __iter__(self) -> Iterator[Chunk]:
        try:
            yield from self._chunks
        finally:
            self.close()

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        try:
            async for chunk in self._async_chunks:
                yield chunk
        finally:
            self.close()

    def close(self) -> None:
        # The garbage collector interrupts any thread anywhere, even inside the locks that a cancel takes.
        if list(_collector_phases)[-1] == "start" and not self._handle.done():
            _thread.start_new_thread(self._handle.cancel, ())
        else:
            self._handle.cancel()

    __del__ = close
