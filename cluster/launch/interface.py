"""What a replica needs from whatever runs its ranks. ray/ holds the one implementation."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from shardstep.cluster.api.errors import Unavailable
from shardstep.cluster.launch.output import OutputFile
from shardstep.cluster.launch.processes import Process
from shardstep.cluster.launch.watchdog import Timeouts
from shardstep.cluster.models.node_copy import NodeCopy, WantedFiles
from shardstep.engine.core.limits import CacheShape, Limits
from shardstep.worker.changes import WeightsVersion
from shardstep.worker.config import GroupConfig, Inspection, Ready, Rendezvous


class GroupFailed(Unavailable):
    """A fault that a new group may not have."""

    def __init__(self, message: str = "", rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank
        """The rank that failed first, if that is known."""


class PlacementLost(GroupFailed):
    """A node of the group had died, and the cluster had not noticed that when the group was started."""


class Stopping(Exception):
    """The pool is closing or has failed."""


class RankLocation(NamedTuple):
    node: str
    """Only this id tells nodes apart: several can share an address."""
    host: str
    gpu: str | None
    process: Process
    output: tuple[OutputFile, ...]


class Group(Protocol):
    """The ranks of one replica. The first six methods are called in this order, and raise the errors above."""

    def start(self, timeouts: Timeouts) -> list[RankLocation]: ...
    def inspect(self, timeouts: Timeouts) -> list[Inspection]: ...
    def find_weights(self, wanted: WantedFiles, timeouts: Timeouts) -> list[NodeCopy]: ...
    def load(
        self, copies: Sequence[NodeCopy], limits: Limits, weights: WeightsVersion, timeouts: Timeouts
    ) -> CacheShape: ...
    def warm_up(self, shape: CacheShape, timeouts: Timeouts) -> tuple[Rendezvous, list[Ready]]: ...
    def run(self) -> list[int]: ...
    def note_progress(self) -> None: ...
    def note_disconnect(self) -> None: ...
    def last_output(self, failed_rank: int | None) -> str: ...
    def remove(self) -> None: ...

    def disband(self, failed_rank: int | None) -> list[int]:
        """After `run` has failed, ends the ranks that cannot go on. Returns the others, which keep their weights."""


class Launcher(Protocol):
    """Holds room on the cluster for one replica, and fills it with one group after another."""

    is_local: bool
    """Whether every rank runs on the driver's machine."""
    is_waiting: bool
    """Whether `reserve` is waiting for room."""

    def reconnect(self) -> bool: ...
    def reserve(self, can_do_without: Callable[[], bool], on_wait: Callable[[], object]) -> None: ...
    def release(self) -> None: ...

    def new_group(self, config: GroupConfig) -> Group:
        """It takes over the ranks that the last group still has."""
