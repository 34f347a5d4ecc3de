"""Host memory for the pages of preempted requests.

A page lies there whole, as all its slots side by side. Pages pass through a small buffer on the device, and cross to
the host on a stream of their own. So a step can reuse pages that go out as soon as they have been gathered, and those
that come in cross while the step before still runs.
"""

import weakref
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch import Tensor

from shardstep.engine.errors import EngineError
from shardstep.engine.system.device import CPU, upload
from shardstep.engine.system.host import reserve

Moves = list[tuple[int, int]]

_BUFFER_BYTES = {"cpu": 4 << 20, "cuda": 256 << 20}


class SwapSpace:
    def __init__(self, slots: list[Tensor], num_pages: int) -> None:
        self._slots, device = slots, slots[0].device
        sizes = [slot.shape[1] for slot in slots]
        memory = torch.frombuffer(reserve(num_pages * sum(sizes)), dtype=torch.uint8)
        self._pages = memory.view(num_pages, -1)
        self._buffer = slots[0].new_empty(max(_BUFFER_BYTES[device.type] // sum(sizes), 1), sum(sizes))
        self._buffer_slots = self._buffer.split(sizes, dim=1)
        self._streams: Any = torch.get_device_module(device)
        self._stream = self._streams.Stream()
        self._buffer_was_read = self._streams.current_stream().record_event()
        if device != CPU:
            _pin(memory, self)

    def swap_out(self, moves: Moves) -> None:
        for pages, places in self._turns(moves, cache_side=0):
            self._streams.current_stream().wait_stream(self._stream)
            for slot, gathered in zip(self._slots, self._buffer_slots, strict=True):
                gathered[: len(places)] = slot[pages]
            self._stream.wait_stream(self._streams.current_stream())
            with self._streams.stream(self._stream):
                for index, place in enumerate(places):
                    self._pages[place].copy_(self._buffer[index], non_blocking=True)

    def swap_in(self, moves: Moves) -> None:
        for pages, places in self._turns(moves, cache_side=1):
            self._stream.wait_event(self._buffer_was_read)
            with self._streams.stream(self._stream):
                for index, place in enumerate(places):
                    self._buffer[index].copy_(self._pages[place], non_blocking=True)
            self._streams.current_stream().wait_stream(self._stream)
            for slot, gathered in zip(self._slots, self._buffer_slots, strict=True):
                slot[pages] = gathered[: len(places)]
            self._buffer_was_read = self._streams.current_stream().record_event()

    def _turns(self, moves: Moves, cache_side: int) -> Iterator[tuple[Tensor, list[int]]]:
        """As many as the buffer holds at a time: the pages of the cache, and their places here."""
        for start in range(0, len(moves), len(self._buffer)):
            sides = numpy.array(moves[start : start + len(self._buffer)]).T.copy()
            yield upload(sides[cache_side], self._buffer.device), sides[1 - cache_side].tolist()


def _pin(memory: Tensor, owner: object) -> None:
    """In place: torch's pinned allocator would round the size up to a power of two."""
    runtime: Any = torch.cuda.cudart()
    if int(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)):
        raise EngineError(f"Cannot pin {memory.nbytes / (1 << 30):.2f} GiB of host memory. Lower swap_gib.")
    weakref.finalize(owner, lambda: runtime.cudaHostUnregister(memory.data_ptr())).atexit = False
