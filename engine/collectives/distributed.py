"""Collectives over torch.distributed, for GPUs and for CPU ranks that share no memory."""

import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore

from shardstep.engine.errors import GroupBroken
from shardstep.engine.kernels.interface import Op
from shardstep.engine.spec.sharding import Split


class Distributed:
    """Control messages always use gloo, on the host. Activations use gloo too, unless `use_nccl` is called."""

    def __init__(self, store: Any, rank: int, size: int, host: str, timeout: float, device: torch.device) -> None:
        self.rank = rank
        self.size = size
        self.can_be_captured = False
        self._device = device
        self._timeout = timedelta(seconds=timeout)
        # Left to itself, gloo would listen on whatever the host's name resolves to.
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=host)]
        options._timeout = self._timeout
        self._store = store  # torch keeps no reference to a store that is written in Python.
        self._control_backend = self._activation_backend = gloo(store, rank, size, options)

    def use_nccl(self, interface: str | None) -> None:
        """Move activations to NCCL, or RCCL on ROCm. It connects at once, because the store closes soon after."""
        if interface:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        os.environ["TORCH_NCCL_DUMP_ON_TIMEOUT"] = "0"  # Else NCCL would poll the store after it has closed.
        nccl: Any = dist.ProcessGroupNCCL
        options = nccl.Options()
        options._timeout = self._timeout
        self._activation_backend = nccl(PrefixStore("nccl", self._store), self.rank, self.size, options)
        self._activation_backend.eager_connect_single_device(self._device)
        self.can_be_captured = True

    def allocate(self, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(rows, width, dtype=dtype, device=self._device)

    def gather_columns(self, buffer: Tensor, split: Split) -> list[Op]:
        widest, own_range = max(map(len, split)), split[self.rank]

        def run(rows: int) -> None:
            own = buffer.new_empty(rows, *buffer.shape[1:-1], widest)  # All-gather wants shares of one size.
            shares = own.new_empty(self.size, *own.shape)
            own[..., : len(own_range)] = buffer[:rows, ..., own_range.start : own_range.stop]
            _wait(self._activation_backend._allgather_base(shares.view(-1), own.view(-1)))
            if widest * self.size == buffer.shape[-1]:
                buffer[:rows].unflatten(-1, (self.size, widest)).copy_(shares.movedim(0, -2))
            else:
                parts = [share[..., : len(columns)] for share, columns in zip(shares, split, strict=True)]
                torch.cat(parts, dim=-1, out=buffer[:rows])

        return [run]

    def gather_rows(self, buffer: Tensor, keys: Tensor, own_range: range) -> list[Op]:
        def run(rows: int) -> None:
            bits = buffer[:rows].view(torch.int32)  # Adding zeros as integers changes no bit.
            bits.masked_fill_(((keys[:rows] < own_range.start) | (keys[:rows] >= own_range.stop))[:, None], 0)
            _wait(self._activation_backend.allreduce([bits]))

        return [run]

    def all_reduce_words(self, words: Sequence[int]) -> list[list[int]]:
        table = torch.zeros(self.size, len(words), dtype=torch.int64)
        table[self.rank] = torch.tensor(words)
        _wait(self._control_backend.allreduce([table]))
        return table.tolist()

    def broadcast(self, payload: bytes, size: int) -> bytes:
        received = bytearray(payload if self.rank == 0 else size)
        _wait(self._control_backend.broadcast(torch.frombuffer(received, dtype=torch.uint8), 0))
        return bytes(received)

    def abandon(self) -> None:
        """The other ranks notice when this process ends and its sockets close."""


def _wait(work: Any) -> None:
    """Wait for a collective. With NCCL this makes the stream wait, and the host goes on."""
    try:
        work.wait()
    except RuntimeError as error:
        raise GroupBroken(f"Lost another rank: {error}") from error
