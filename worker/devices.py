"""A rank's device, and the free memory on it."""

import torch

from shardstep.engine.errors import EngineError
from shardstep.engine.system.device import CPU
from shardstep.engine.system.host import free_memory
from shardstep.worker.config import RankPlacement


def open_device(placement: RankPlacement) -> torch.device:
    """Returns the rank's device, and makes it this thread's current one."""
    if placement.gpu is None:
        return CPU
    advice = "Install a build for this node's GPUs and their driver, or set device=cpu."
    if placement.gpu >= torch.cuda.device_count():
        has_support = torch.version.cuda or torch.version.hip
        cause = f"sees {torch.cuda.device_count()} GPUs" if has_support else "is built for CPUs only"
        raise EngineError(f"torch {torch.__version__} {cause}. {advice}")
    try:
        torch.cuda.set_device(placement.gpu)
    except RuntimeError as error:  # torch can count GPUs whose driver is too old for it to use.
        cause = str(error).partition("\n")[0].partition(" Please ")[0].rstrip(".")
        raise EngineError(f"torch {torch.__version__} cannot use this node's GPU: {cause}. {advice}") from error
    return torch.device("cuda", placement.gpu)


def free_bytes(device: torch.device) -> int:
    """Memory that torch's allocator has cached counts as used, so after a step the result excludes that step's peak."""
    return free_memory() if device == CPU else torch.cuda.mem_get_info(device)[0]


def settle(device: torch.device) -> None:
    """Waits for a GPU's work to end, and gives back the memory that torch has cached."""
    if device != CPU:
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()


def total_bytes(gpu: torch.device) -> int:
    return torch.cuda.mem_get_info(gpu)[1]
