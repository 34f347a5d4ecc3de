"""Host memory for the pages of preempted requests.

The swap space is [page][slot][byte], so one copy moves a whole page. Pages pass through a small buffer on the device,
and are copied to and from the host on a separate stream. A step can therefore reuse a swapped-out page as soon as it is
in that buffer, and a swap-in can overlap with the step before.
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
        for pages, swap_pages in self._in_chunks(moves, cache_side=0):
            self._streams.current_stream().wait_stream(self._stream)
            for slot, gathered in zip(self._slots, self._buffer_slots, strict=True):
                gathered[: len(swap_pages)] = slot[pages]
            self._stream.wait_stream(self._streams.current_stream())
            with self._streams.stream(self._stream):
                for index, swap_page in enumerate(swap_pages):
                    self._pages[swap_page].copy_(self._buffer[index], non_blocking=True)

    def swap_in(self, moves: Moves) -> None:
        for pages, swap_pages in self._in_chunks(moves, cache_side=1):
            self._stream.wait_event(self._buffer_was_read)
            with self._streams.stream(self._stream):
                for index, swap_page in enumerate(swap_pages):
                    self._buffer[index].copy_(self._pages[swap_page], non_blocking=True)
            self._streams.current_stream().wait_stream(self._stream)
            for slot, gathered in zip(self._slots, self._buffer_slots, strict=True):
                slot[pages] = gathered[: len(swap_pages)]
            self._buffer_was_read = self._streams.current_stream().record_event()

    def _in_chunks(self, moves: Moves, cache_side: int) -> Iterator[tuple[Tensor, list[int]]]:
        """Yields the cache pages and the swap pages of as many moves at a time as the buffer holds."""
        for start in range(0, len(moves), len(self._buffer)):
            sides = numpy.array(moves[start : start + len(self._buffer)]).T.copy()
            yield upload(sides[cache_side], self._buffer.device), sides[1 - cache_side].tolist()


def _pin(memory: Tensor, owner: object) -> None:
    """Pin `memory` for as long as `owner` lives. torch's pinned allocator would round the size up to a power of two."""
    runtime: Any = torch.cuda.cudart()
    if int(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)):
        raise EngineError(f"Cannot pin {memory.nbytes / (1 << 30):.2f} GiB of host memory. Lower swap_gib.")
    weakref.finalize(owner, lambda: runtime.cudaHostUnregister(memory.data_ptr())).atexit = False
