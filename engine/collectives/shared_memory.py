"""Collectives between the CPU ranks of one host.

The buffers themselves are shared, so a gather copies nothing: it is a barrier.
"""

import mmap
import os
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from shardstep.engine.collectives.interface import MAX_WORDS, Gather
from shardstep.engine.kernels.interface import Op
from shardstep.engine.kernels.native.library import Library, NativeOp
from shardstep.engine.spec.sharding import Split

_MAILBOX_BYTES = 1 << 20


class SharedMemory:
    name = "shared memory"
    can_be_captured = False

    def __init__(self, descriptor: int, rank: int, size: int, library: Library, timeout: float) -> None:
        self.rank = rank
        self.size = size
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        self._num_mapped = 0
        state = self.allocate(1, library.BARRIER_BYTES, torch.uint8)
        self._barrier = NativeOp(library, "barrier", state=state, size=size, timeout=timeout)
        self._mailbox = self.allocate(1, _MAILBOX_BYTES, torch.uint8)[0].numpy().data
        # Two tables alternate, so that a fast rank does not overwrite words that a slow one is still reading.
        self._tables = [self.allocate(size, MAX_WORDS, torch.int64).numpy() for _ in range(2)]

    def allocate(self, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        num_bytes = rows * width * dtype.itemsize
        memory = mmap.mmap(self._descriptor, num_bytes, offset=self._num_mapped)
        self._num_mapped += num_bytes + -num_bytes % mmap.ALLOCATIONGRANULARITY
        return torch.frombuffer(memory, dtype=dtype).view(rows, width)

    def gather_columns(self, buffer: Tensor, split: Split, own: Tensor | None = None) -> Gather:
        return Gather(buffer[..., split[self.rank].start : split[self.rank].stop], [self._barrier])

    def gather_rows(self, buffer: Tensor, keys: Tensor, own_range: range) -> list[Op]:
        return [self._barrier]

    def all_reduce_words(self, words: Sequence[int]) -> list[list[int]]:
        self._tables.reverse()
        table = self._tables[0][:, : len(words)]
        table[self.rank] = words
        self._barrier(0)
        rows: list[list[int]] = table.tolist()
        return rows

    def broadcast(self, payload: bytes, size: int) -> bytes:
        parts = []
        for start in range(0, size, _MAILBOX_BYTES):
            count = min(size - start, _MAILBOX_BYTES)
            if self.rank == 0:
                self._mailbox[:count] = payload[start : start + count]
            self._barrier(0)
            parts.append(bytes(self._mailbox[:count]))
            self._barrier(0)
        return b"".join(parts)

    def abandon(self) -> None:
        self._barrier.library.abandon_barrier(self._barrier.args)

    interrupt = abandon
