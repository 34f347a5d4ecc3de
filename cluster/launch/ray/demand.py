"""What each group asks of the cluster, and what share of its node a rank then has."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

Resources = Mapping[str, float]

# An embedded Ray has no one to share with, and there more ranks than cores must still be placed.
_EMBEDDED_CPUS = 0.001


@dataclass(frozen=True)
class Demand:
    tp: int
    replicas: int
    on_gpus: bool
    is_embedded: bool
    cpus_per_rank: int | None = None
    """None shares out an embedded Ray's cores, and is 1 on a cluster."""

    @property
    def bundle(self) -> dict[str, float]:
        """For one rank."""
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
        """What that many ranks of one group may count on, so that the caches on a host do not outgrow it."""
        if self.on_gpus:
            return 1.0
        return 1 / self.replicas if self.is_embedded else min(num_ranks * self.bundle["CPU"] / node.get("CPU", 1), 1.0)

    def explain(self, free: Sequence[Resources], total: Resources) -> str:
        """Needed against available."""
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


def choose_cpus_per_rank(tp: int, replicas: int, free: Sequence[Resources]) -> int:
    """The most with which each group fits one node and half the free CPUs are left, for other jobs and for repairs."""
    cpus = [int(node.get("CPU", 0)) for node in free]
    counts = range(sum(cpus) // (2 * tp * replicas), 1, -1)
    return next((count for count in counts if sum(each // (count * tp) for each in cpus) >= replicas), 1)
