"""Whether the ranks take GPUs, and which. The driver needs none: it goes by what Ray's nodes declare."""

import logging
import os
from collections.abc import Sequence

from shardstep.cluster.api.errors import InvalidOption

logger = logging.getLogger(__name__)


def takes_gpus(device: str, tp: int, replicas: int, is_embedded: bool) -> bool:
    """A cluster that we join may yet grow, so only an embedded Ray refuses at once."""
    import ray

    if device == "cpu":
        return False
    count = int(ray.cluster_resources().get("GPU", 0))
    if device == "auto" and not count:
        return False
    if is_embedded and count and device == "auto" and not _torch_has_gpu_support():
        logger.warning("This machine has GPUs, but its torch is built for CPUs only, so the ranks run on the CPU.")
        return False
    if is_embedded and count < tp * replicas:
        raise InvalidOption(
            f"tp={tp}{f' with replicas={replicas}' * (replicas > 1)} needs a GPU for each rank, and this machine has "
            f"{count}. {'Ask for fewer, or set' if count else 'Set'} device=cpu."
        )
    return True


def reveal_gpus(ids: Sequence[str]) -> None:
    """Before CUDA starts in a rank. Ray shows it only its own GPU, and NCCL needs to see its peers'."""
    names = [name for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES") if name in os.environ]
    os.environ.update(dict.fromkeys(names or ["CUDA_VISIBLE_DEVICES"], ",".join(ids)))


def _torch_has_gpu_support() -> bool:
    import torch

    return bool(torch.version.cuda or torch.version.hip)
