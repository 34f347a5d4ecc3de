"""All-reduces between the GPUs of one host, through torch's symmetric memory.

A small all-reduce is bound by latency. NCCL takes several hops, whereas these kernels read the peers' buffers directly.
torch does not promise that they work on every machine, so `Distributed` checks each one before it is used.
"""

import secrets
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

_ONE_SHOT_BYTES = 256 << 10  # Every rank reads all of every peer's input, so the traffic grows with the group.
_BUFFER_BYTES = 8 << 20  # Above this, bandwidth counts for more than latency, and NCCL is as good.
_ALIGNMENT = 16


class Reducer(NamedTuple):
    """A way to sum a flat tensor over the ranks, in place."""

    name: str
    max_bytes: int
    run: Callable[[Tensor], object]

    def takes(self, x: Tensor) -> bool:
        return x.nbytes <= self.max_bytes and x.nbytes % _ALIGNMENT == 0


class SymmetricMemory:
    """The constructor is local, and may raise on some ranks only. All ranks must then call `connect`, or none."""

    def __init__(self, dtype: torch.dtype, device: torch.device, size: int) -> None:
        import torch.distributed._symmetric_memory as library

        if dtype == torch.float16:
            raise RuntimeError("its kernels have no float16")
        peers = [index for index in range(torch.cuda.device_count()) if index != device.index]
        if len(peers) < size - 1 or not all(torch.cuda.can_device_access_peer(device.index, each) for each in peers):
            raise RuntimeError("the GPUs cannot reach each other's memory")
        self._library: Any = library
        self._buffer: Tensor = self._library.empty(_BUFFER_BYTES // dtype.itemsize, dtype=dtype, device=device)

    def connect(self, group: Any) -> list[Reducer]:
        """Map the peers' buffers. Returns the reducers, those for the smallest tensors first."""
        name, ops, buffer = f"shardstep-{secrets.token_hex(8)}", torch.ops.symm_mem, self._buffer
        group._set_group_name(name)
        torch._C._distributed_c10d._register_process_group(name, group)  # The kernels find the group by its name.
        has_multicast = bool(self._library.rendezvous(buffer, name).multicast_ptr)
        reduce_buffer = ops.multimem_all_reduce_ if has_multicast else ops.two_shot_all_reduce_

        def in_one_shot(x: Tensor) -> None:
            # Each thread of this kernel writes only the elements that it has read, so `x` can be its output too.
            ops.one_shot_all_reduce_copy_out(buffer[: len(x)], x, "sum", name, x)

        def in_two_shots(x: Tensor) -> None:
            x.copy_(reduce_buffer(buffer[: len(x)].copy_(x), "sum", name))

        return [
            Reducer("one-shot", _ONE_SHOT_BYTES, in_one_shot),
            Reducer("multimem" if has_multicast else "two-shot", _BUFFER_BYTES, in_two_shots),
        ]
