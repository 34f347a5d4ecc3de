"""A spare process on each node of a group. It has imported torch, and takes the place of the next rank that dies.

A spare reserves nothing. The placement group still holds the dead rank's bundle, so the spare may use that one's GPU.
"""

from collections.abc import Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from shardstep.cluster.launch.interface import RankLocation
from shardstep.cluster.launch.processes import end_processes
from shardstep.cluster.launch.ray.actor import PROBES
from shardstep.cluster.launch.ray.connection import Connection

_ANSWER_SECONDS = 1.0
_EXIT_SECONDS = 30.0


class _Spare(NamedTuple):
    actor: Any
    location: "Future[RankLocation]"


class Spares:
    """Those of one placement group. Nothing here fails: without a spare, a rank gets a new process."""

    def __init__(self, connection: Connection, placement: Any) -> None:
        self._connection, self._placement = connection, placement
        self._spares: dict[str, _Spare] = {}
        self._ranks: Sequence[RankLocation] = ()

    def fill(self, actor_class: Any, ranks: Sequence[RankLocation]) -> None:
        """`ranks` are those of a group that serves."""
        self._ranks, bundles = ranks, {each.node: rank for rank, each in enumerate(ranks)}
        for node in self._spares.keys() - bundles.keys():
            self._end(self._spares.pop(node))
        for node in bundles.keys() - self._spares.keys():
            if spare := self._connection.try_call(partial(self._start, actor_class, bundles[node])):
                self._spares[node] = spare

    def take(self, rank: int) -> tuple[Any, str | None] | None:
        """A live actor on the node of that rank's bundle, and the bundle's GPU."""
        if not self._ranks or not (spare := self._spares.pop(self._ranks[rank].node, None)):
            return None
        table = self._connection.try_call(partial(ray.util.placement_group_table, self._placement)) or {}
        if table.get("bundles_to_node_id", {}).get(rank) == self._ranks[rank].node:
            probe = spare.actor.progress.options(concurrency_group=PROBES)
            answer = self._connection.try_call(lambda: probe.remote().future())
            if answer and wait([answer], _ANSWER_SECONDS).done and not answer.exception():
                return spare.actor, self._ranks[rank].gpu
        self._end(spare)
        return None

    def close(self) -> None:
        while self._spares:
            self._end(self._spares.popitem()[1])

    def _start(self, actor_class: Any, bundle: int) -> _Spare:
        beside = PlacementGroupSchedulingStrategy(self._placement, placement_group_bundle_index=bundle)
        actor = actor_class.options(scheduling_strategy=beside, num_cpus=0).remote()
        spare = _Spare(actor, actor.locate.remote({}).future())
        actor.stand_by.remote()
        return spare

    def _end(self, spare: _Spare) -> None:
        if spare.location.done() and not spare.location.exception():
            end_processes([spare.location.result().process], _EXIT_SECONDS)
        self._connection.try_call(partial(ray.kill, spare.actor))
