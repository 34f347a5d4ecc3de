"""Asynchronous copies to and from a rank's device. On a CPU the same calls are synchronous."""

import time
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from shardstep.engine.errors import GroupBroken

CPU = torch.device("cpu")


def host_buffer(device: torch.device, *shape: int) -> Tensor:
    """Host memory for int32 values. It is pinned for a GPU, so that copies need not block the host."""
    return torch.empty(shape, dtype=torch.int32, device=CPU, pin_memory=device != CPU)


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    """Copy `values` to the device without waiting. torch keeps the pinned copy alive until it has been read."""
    tensor = torch.from_numpy(values)
    return tensor if device == CPU else tensor.pin_memory().to(device, non_blocking=True)


class Copier:
    """Copies the first rows of one tensor into another. On a CPU it uses numpy, whose calls cost less than torch's."""

    def __init__(self, source: Tensor, target: Tensor) -> None:
        self._source, self._target = source, target
        self._arrays = (source.numpy(), target.numpy()) if source.device == target.device == CPU else None

    def __call__(self, count: int, offset: int = 0) -> None:
        if self._arrays:
            self._arrays[1][offset : offset + count] = self._arrays[0][:count]
        else:
            self._target[offset : offset + count].copy_(self._source[:count], non_blocking=True)


class DeviceEvent:
    """Marks the end of the work that has been queued on the device so far."""

    def __init__(self, device: torch.device) -> None:
        self._event = None if device == CPU else torch.cuda.current_stream(device).record_event()

    def wait(self, timeout: float) -> None:
        """Polls the event, because NCCL's own timeout does not cover collectives inside a CUDA graph."""
        deadline = time.monotonic() + timeout
        while self._event and not self._event.query():
            if time.monotonic() > deadline:
                raise GroupBroken(f"The GPU did not finish a step within {timeout:g} s.")
            time.sleep(0)
