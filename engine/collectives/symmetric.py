"""All-reduces between the GPUs of one host, through torch's symmetric memory.

A small all-reduce is bound by latency. NCCL takes several hops, whereas these kernels read the peers' buffers directly.
torch does not promise that they work on every machine, so `Distributed` checks each one before it is used.
"""

import ctypes
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

_ONE_SHOT_BYTES = 256 << 10  # Every rank reads all of every peer's input, so the traffic grows with the group.
_BUFFER_BYTES = 8 << 20  # Above this, bandwidth counts for more than latency, and NCCL is as good.
_ALIGNMENT = 16
_NATIVE_ATOMICS = 3  # CUDA's CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED.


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

        if obstacle := _find_obstacle(dtype, device, size):
            raise RuntimeError(obstacle)
        self._library: Any = library
        self._buffer: Tensor = self._library.empty(_BUFFER_BYTES // dtype.itemsize, dtype=dtype, device=device)

    def connect(self, group: Any, name: str) -> list[Reducer]:
        """Map the peers' buffers. Returns the reducers, those for the smallest tensors first.

        torch holds the interpreter's lock while it waits for the peers, so the group's store must need no Python.
        """
        ops = torch.ops.symm_mem
        self._group = group  # The kernels find the group by its name, in a table that does not keep it alive.
        group._set_group_name(name)
        torch._C._distributed_c10d._register_process_group(torch.distributed.distributed_c10d.GroupName(name), group)
        has_multicast = bool(self._library.rendezvous(self._buffer, name).multicast_ptr)
        reduce_buffer = ops.multimem_all_reduce_ if has_multicast else ops.two_shot_all_reduce_

        def in_one_shot(x: Tensor) -> None:
            # Each thread of this kernel writes only the elements that it has read, so `x` can be its output too.
            ops.one_shot_all_reduce_copy_out(self._buffer[: len(x)], x, "sum", name, x)

        def in_two_shots(x: Tensor) -> None:
            x.copy_(reduce_buffer(self._buffer[: len(x)].copy_(x), "sum", name))

        return [
            Reducer("one-shot", _ONE_SHOT_BYTES, in_one_shot),
            Reducer("multimem" if has_multicast else "two-shot", _BUFFER_BYTES, in_two_shots),
        ]


def _find_obstacle(dtype: torch.dtype, device: torch.device, size: int) -> str | None:
    """The kernels wait for each other by atomics on a peer's memory. Without those, even their check could hang."""
    if dtype == torch.float16:
        return "its kernels have no float16"
    if os.environ.get("NCCL_P2P_DISABLE") == "1" or os.environ.get("NCCL_P2P_LEVEL", "").upper() in ("0", "LOC"):
        return "NCCL's settings turn peer-to-peer access off"
    peers = [index for index in range(torch.cuda.device_count()) if index != device.index]
    if torch.version.hip or len(peers) < size - 1 or not all(_has_atomics(device.index, peer) for peer in peers):
        return "the GPUs are not all joined by NVLink"
    return None


def _has_atomics(gpu: int, peer: int) -> bool:
    """PCIe gives GPUs access to each other's memory, but not atomic access. torch has no call that tells them apart."""
    driver, answer = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    return driver.cuDeviceGetP2PAttribute(ctypes.byref(answer), _NATIVE_ATOMICS, gpu, peer) == 0 and bool(answer.value)
