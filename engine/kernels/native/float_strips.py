"""Writing new floats over a packed matrix, in the strips that `csrc/abi.h` describes.

`NativeKernels.pack` makes several copies of a whole matrix. Here a few strips at a time pass through the CPU's cache,
which is five times as fast.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardstep.engine.kernels.native.kernels import NativeKernels

_STRIPS_AT_ONCE = 4
_ROW_GAP = 64  # At a stride of a power of two, the staged rows would compete for the same sets of the cache.


class FloatStrips:
    def __init__(self, kernels: NativeKernels, num_threads: int) -> None:
        self._strip: int = kernels._library.strip_width()  # noqa: SLF001
        self._num_threads = num_threads

    def overwrite(self, matrix: dict[str, Any], parts: Sequence[Tensor], bias: Tensor | None) -> None:
        """`parts` are [width, depth], and together have the shape of the floats that `matrix` was packed from."""
        if bias is not None:
            self._stage(matrix, [bias[:, None]], 0, matrix["bias"][:, None])
        dtype = torch.bfloat16 if matrix["is_bf16"] else torch.float32
        num_words = -(-matrix["depth"] * dtype.itemsize // 4)
        if not matrix["words"].numel():
            return
        chunks = matrix["words"].view(-1, num_words).split(at_once := _STRIPS_AT_ONCE * self._strip)

        def write(first: int) -> None:
            staged = torch.zeros(at_once, num_words + _ROW_GAP // 4, dtype=torch.int32)
            for number in range(first, len(chunks), self._num_threads):
                out, count = chunks[number], len(chunks[number])
                self._stage(matrix, parts, number * at_once, staged[:count].view(dtype)[:, : matrix["depth"]])
                words, whole = staged[:count, :num_words], count - count % self._strip
                out[:whole].view(-1, num_words, self._strip).copy_(words[:whole].unflatten(0, (-1, self._strip)).mT)
                out[whole:].view(num_words, count - whole).copy_(words[whole:].T)  # The last strip may be a half.

        firsts = range(min(self._num_threads, len(chunks)))
        with ThreadPoolExecutor(self._num_threads) as threads:
            list(threads.map(write, firsts) if len(firsts) > 1 else map(write, firsts))

    def _stage(self, matrix: dict[str, Any], parts: Sequence[Tensor], first: int, out: Tensor) -> None:
        """Fills `out` with the packed columns from `first` on. A gated matrix's halves take turns, in short runs."""
        width, run = matrix["width"], self._strip // 4
        if not matrix["is_gated"]:
            out.copy_(_take(parts, first, width, len(out)))
            return
        runs = out.unflatten(0, (-1, 2, run))
        for half in (0, 1):
            columns = _take(parts, half * width + first // 2, (half + 1) * width, len(out) // 2)
            runs[:, half].copy_(columns.unflatten(0, (-1, run)))


def _take(parts: Sequence[Tensor], start: int, end: int, count: int) -> Tensor:
    """That many rows of the parts from `start` on, with zeros from `end` on. It is a view if they lie in one part."""
    stop, offsets = min(start + count, end), accumulate(map(len, parts), initial=0)
    pieces = [part[max(start - at, 0) : max(stop - at, 0)] for part, at in zip(parts, offsets, strict=False)]
    pieces = [piece for piece in pieces if len(piece)] or pieces[:1]
    rows = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
    return rows if len(rows) == count else functional.pad(rows, (0, 0, 0, count - len(rows)))
