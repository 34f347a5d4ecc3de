"""The collectives of a group. Every rank must make the same calls in the same order."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from shardstep.engine.kernels.interface import Op
from shardstep.engine.spec.sharding import Split
from shardstep.engine.system.device import CPU

MAX_WORDS = 8


class Gather(NamedTuple):
    own: Tensor
    """Where this rank writes its columns."""
    ops: list[Op]
    """After these, every rank has all the columns."""


class Collectives(Protocol):
    rank: int
    size: int
    name: str
    """What carries the activations, for the log."""
    can_be_captured: bool
    """Whether a CUDA graph can hold its gathers."""

    def allocate(self, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Allocate a buffer that can be gathered. `gather_rows` needs a 32-bit dtype.

        Ranks may share its memory. So a rank writes only its own part, and only when another collective has come
        between that write and the last read of the buffer.
        """

    def gather_columns(self, buffer: Tensor, split: Split, own: Tensor | None = None) -> Gather:
        """An all-gather into `buffer`, of which each rank computes its range of the last axis.

        Without `own`, the collectives choose where this rank's columns go, so that they need no copy before they are
        sent. That place is good only until the next gather. Ranks that share memory must give `own` within `buffer`.
        """

    def gather_rows(self, buffer: Tensor, keys: Tensor, own_range: range) -> list[Op]:
        """Returns ops for an all-gather in place. Each rank must have written the rows whose key is in its range."""

    def all_reduce_words(self, words: Sequence[int]) -> list[list[int]]:
        """Returns every rank's int64 words, in rank order. It all-reduces a table in which each rank fills one row."""

    def broadcast(self, payload: bytes, size: int) -> bytes:
        """Returns rank 0's payload on every rank. All ranks must know its size."""

    def abandon(self) -> None:
        """Release the ranks that wait for this one, if that is possible.

        One rank calls it alone, and it never blocks.
        """

    def interrupt(self) -> None:
        """Like `abandon`, but it also ends this rank's own wait, from another thread. It may block."""


class Solo:
    """The collectives of a group of one."""

    rank = 0
    size = 1
    name = "none"
    can_be_captured = True

    def __init__(self, device: torch.device = CPU) -> None:
        self._device = device

    def allocate(self, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(rows, width, dtype=dtype, device=self._device)

    def gather_columns(self, buffer: Tensor, split: Split, own: Tensor | None = None) -> Gather:
        return Gather(buffer, [])

    def gather_rows(self, buffer: Tensor, keys: Tensor, own_range: range) -> list[Op]:
        return []

    def all_reduce_words(self, words: Sequence[int]) -> list[list[int]]:
        return [list(words)]

    def broadcast(self, payload: bytes, size: int) -> bytes:
        return payload

    def abandon(self) -> None:
        pass

    interrupt = abandon
