"""What all the groups of a pool have in common, so that any request can move to any of them."""

import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from shardstep.cluster.launch.interface import GroupFailed, Launcher
from shardstep.worker.config import GroupConfig, Ready

if TYPE_CHECKING:
    from shardstep.cluster.models.pinned import PinnedModel

logger = logging.getLogger(__name__)


@dataclass
class PoolLayout:
    make_launcher: Callable[[threading.Event], Launcher]
    """Called once for each replica, with the event that breaks off its waits."""
    config: GroupConfig
    model: "PinnedModel"
    num_replicas: int
    max_context: int
    first: list[Ready] = field(default_factory=list)
    """The first group that loaded. Requests are admitted by the size of its cache."""
    is_exact: bool = True
    _kernels: set[str] = field(default_factory=set)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def max_cached(self) -> int:
        return self.first[0].shape.max_length(self.max_context)

    def accept(self, group: Sequence[Ready]) -> bool:
        """Records a group that has loaded. Returns False if its cache is smaller than the first group's."""
        with self._lock:
            kernels = self._kernels | {rank.kernels for rank in group}
            if len(kernels) > 1:
                unlike = f"the ranks run on unlike kernels, {' and '.join(sorted(kernels))}"
                if self.config.exact:
                    raise GroupFailed(f"exact=True cannot hold: {unlike}.")
                if kernels != self._kernels:
                    logger.warning("Results are not exact: %s.", unlike)
            self._kernels, self.first = kernels, self.first or list(group)
            self.is_exact &= len(kernels) == 1 and all(rank.is_exact for rank in group)
            return group[0].shape.max_length(self.max_context) >= self.max_cached
