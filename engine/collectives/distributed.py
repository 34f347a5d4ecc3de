"""Collectives over torch.distributed, for ranks that share no memory."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardstep.engine.errors import GroupBroken
from shardstep.engine.kernels.interface import Op
from shardstep.engine.model.sharding import Split


class Distributed:
    def __init__(self, store: Any, rank: int, size: int, host: str, timeout: float) -> None:
        self.rank = rank
        self.size = size
        # Left to itself, gloo would listen on whatever the host's name resolves to.
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=host)]
        options._timeout = timedelta(seconds=timeout)
        self._store = store  # torch keeps no reference to a store that is written in Python.
        self._group = gloo(store, rank, size, options)

    def allocate(self, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(rows, width, dtype=dtype)

    def gather_columns(self, buffer: Tensor, split: Split) -> list[Op]:
        widest, mine = max(map(len, split)), split[self.rank]

        def run(rows: int) -> None:
            own = buffer.new_zeros(rows, *buffer.shape[1:-1], widest)  # All-gather wants shares of one size.
            shares = own.new_empty(self.size, *own.shape)
            own[..., : len(mine)] = buffer[:rows, ..., mine.start : mine.stop]
            _wait(self._group.allgather([list(shares)], [own]))
            for share, columns in zip(shares, split, strict=True):
                buffer[:rows, ..., columns.start : columns.stop] = share[..., : len(columns)]

        return [run]

    def gather_rows(self, buffer: Tensor, keys: Tensor, mine: range) -> list[Op]:
        def run(rows: int) -> None:
            bits = buffer[:rows].view(torch.int32)  # Adding zeros as integers changes no bit.
            bits[(keys[:rows] < mine.start) | (keys[:rows] >= mine.stop)] = 0
            _wait(self._group.allreduce([bits]))

        return [run]

    def all_reduce_words(self, words: Sequence[int]) -> list[list[int]]:
        table = torch.zeros(self.size, len(words), dtype=torch.int64)
        table[self.rank] = torch.tensor(words)
        _wait(self._group.allreduce([table]))
        return table.tolist()

    def broadcast(self, payload: bytes, size: int) -> bytes:
        received = bytearray(payload if self.rank == 0 else size)
        _wait(self._group.broadcast(torch.frombuffer(received, dtype=torch.uint8), 0))
        return bytes(received)

    def abandon(self) -> None:
        """The other ranks notice when this process ends and its sockets close."""


def _wait(work: Any) -> None:
    try:
        work.wait()
    except RuntimeError as error:
        raise GroupBroken(f"Lost another rank: {error}") from error
