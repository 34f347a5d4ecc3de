"""Replaying a program from CUDA graphs. A graph has a fixed number of rows, so a step is padded to a bucket size."""

import gc
from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch

from shardstep.engine.kernels.interface import Op

Replay = Callable[[], None]
Capture = Callable[[Callable[[], None]], Replay]
"""Records what a function gives the device to do. The function may not read a tensor on the host."""


def bucket_sizes(limit: int) -> list[int]:
    """Powers of two up to 16, then steps of 16 and, from 128 on, eight sizes to each doubling."""
    sizes = [1]
    while sizes[-1] < limit:
        size = sizes[-1]
        sizes.append(min(size + (size if size < 16 else max(16, 1 << (size.bit_length() - 4))), limit))
    return sizes


class BucketedProgram:
    """A program for up to `limit` rows. Until it is captured, it runs directly and needs no padding."""

    def __init__(self, program: Op, limit: int) -> None:
        self._program = program
        self.sizes = bucket_sizes(limit)
        self._replays: dict[int, Replay] = {}

    def warm_up(self, capture: Capture | None) -> None:
        """Run or capture every bucket size.

        The largest goes first, so that the others can reuse its memory. All ranks must call this at the same point,
        because the program holds collectives.
        """
        for size in reversed(self.sizes):
            if capture:
                self._replays[size] = capture(partial(self._program, size))
            else:
                self._program(size)

    def padded(self, rows: int) -> int:
        return self.sizes[bisect_left(self.sizes, rows)] if self._replays else rows

    def __call__(self, rows: int) -> None:
        if self._replays:
            self._replays[self.padded(rows)]()
        else:
            self._program(rows)


class CudaGraphs:
    """A `Capture` whose graphs share one pool of memory, which is safe because none leaves a result there."""

    def __init__(self, before_capture: Callable[[], None] | None = None) -> None:
        self._before_capture = before_capture
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def __call__(self, run: Callable[[], None]) -> Replay:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            run()  # Kernels compile and libraries allocate on first use, which cannot be captured.
            self._stream.synchronize()
            if self._before_capture:
                self._before_capture()
            collects = gc.isenabled()
            gc.disable()  # Freeing an old graph would spoil the capture.
            try:
                # NCCL's watchdog thread polls its events meanwhile, which the global mode would take for a fault.
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    run()
                finally:
                    graph.capture_end()
            finally:
                if collects:
                    gc.enable()
        return graph.replay
