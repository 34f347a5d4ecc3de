"""The Ray actor: a thin shell around a rank."""

import gc
import os

import ray

from shardstep.worker.config import GroupConfig, Ready, Rendezvous, Seat


class RankActor:
    def locate(self, environment: dict[str, str]) -> tuple[str, str]:
        """Its node's id and address. Only the id tells nodes apart: several can share an address."""
        os.environ.update(environment)
        return ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()

    def seat(self, config: GroupConfig, seat: Seat) -> Rendezvous | None:
        from shardstep.worker.rank import Rank  # Here, so that the driver need not load the engine.

        self._rank = Rank(config, seat)
        return self._rank.open() if seat.rank == 0 else None

    def load(self, rendezvous: Rendezvous) -> Ready:
        return self._rank.load(rendezvous)

    def run(self) -> int:
        gc.freeze()  # Else the collector walks all of torch's objects now and then, in the middle of a step.
        return self._rank.run()
