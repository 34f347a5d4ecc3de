"""What each group asks of the cluster, and what share of its node a rank then has."""

import logging
import runpy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import distribution

import ray

from shardstep.cluster.api.errors import InvalidOption
from shardstep.cluster.api.options import Options
from shardstep.cluster.launch.ray.internals import available_resources

logger = logging.getLogger(__name__)

Resources = Mapping[str, float]

# An embedded Ray runs no other jobs, and must place even more ranks than it has cores.
_EMBEDDED_CPUS = 0.001


@dataclass(frozen=True)
class Demand:
    tp: int
    replicas: int
    on_gpus: bool
    is_embedded: bool
    cpus_per_rank: int | None = None
    """With None, the ranks divide the node's cores among them, and each reserves one CPU on a cluster."""

    @property
    def bundle(self) -> dict[str, float]:
        """What one rank reserves, as a bundle of Ray's placement group."""
        cpus = _EMBEDDED_CPUS if self.is_embedded else self.cpus_per_rank or 1
        return {"CPU": cpus} | ({"GPU": 1} if self.on_gpus else {})

    def count_ranks(self, free: Resources) -> int:
        return min(int(free.get(kind, 0) / amount) for kind, amount in self.bundle.items())

    def count_cores(self, node: Resources) -> int:
        """A rank's threads, on a node with these resources in all."""
        sharers = node.get("GPU", 1) if self.on_gpus else self.tp * self.replicas
        return self.cpus_per_rank or max(int(node.get("CPU", 1) // sharers), 1)

    def has_own_cores(self, node: Resources) -> bool:
        has_enough = not self.is_embedded or self.count_cores(node) * self.tp * self.replicas <= node.get("CPU", 1)
        return has_enough and not self.on_gpus

    def share_of_memory(self, node: Resources, num_ranks: int) -> float:
        """The share of a node's memory for that many ranks of one group, so that all its caches fit together."""
        if self.on_gpus:
            return 1.0
        return 1 / self.replicas if self.is_embedded else min(num_ranks * self.bundle["CPU"] / node.get("CPU", 1), 1.0)

    def explain(self, free: Sequence[Resources], total: Resources) -> str:
        """Says what a group needs and what is free, for a user who is waiting for room."""
        sentences = [
            f"tp={self.tp} needs {self.tp * amount:g} {kind}s, and "
            f"{sum(node.get(kind, 0) for node in free):g} of {total.get(kind, 0):g} are free."
            for kind, amount in reversed(self.bundle.items())
            if amount >= 1
        ]
        if self.bundle["CPU"] > 1:
            most = max((node.get("CPU", 0) for node in free), default=0)
            sentences.append(
                f"A rank takes {self.bundle['CPU']:g} CPUs on one node (cpus_per_rank); the most is {most:g}."
            )
        return " ".join(sentences)


def choose_demand(options: Options, is_embedded: bool) -> Demand:
    """The driver needs no GPU of its own: it goes by what Ray's nodes declare."""
    tp, replicas, cpus = options.tp, options.replicas, options.cpus_per_rank
    on_gpus = options.device != "cpu" and _takes_gpus(options.device, tp, replicas, is_embedded)
    if cpus is None and not (on_gpus or is_embedded):
        # The most with which each group fits one node and half the free CPUs are left, for other jobs and restarts.
        free = [int(node.get("CPU", 0)) for node in available_resources()]
        counts = range(sum(free) // (2 * tp * replicas), 1, -1)
        cpus = next((count for count in counts if sum(each // (count * tp) for each in free) >= replicas), 1)
        logger.info("Each rank takes %d of the cluster's CPUs. cpus_per_rank sets another number.", cpus)
    return Demand(tp, replicas, on_gpus, is_embedded, cpus)


def _takes_gpus(device: str, tp: int, replicas: int, is_embedded: bool) -> bool:
    """A cluster that we join may yet grow, so only an embedded Ray refuses at once."""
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


def _torch_has_gpu_support() -> bool:
    """Runs only the file with torch's version, since importing torch takes seconds."""
    version = runpy.run_path(str(distribution("torch").locate_file("torch/version.py")))
    return bool(version.get("cuda") or version.get("hip"))
