"""What all the groups of a pool have in common, so that any request can move to any of them."""

import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from shardstep.cluster.launch.interface import GroupFailed, Launcher
from shardstep.engine.core.limits import CacheShape
from shardstep.worker.config import GroupConfig, Inspection, Ready

if TYPE_CHECKING:
    from shardstep.cluster.models.node_copy import WantedFiles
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
    chooses_step_size: bool
    """Whether the first group is still to set `config.limits.max_batch_tokens`, because the user has not."""
    draft_files: "WantedFiles | None" = None
    max_cached: int = 0
    """The longest request that the first group's cache can carry. Requests are admitted by it."""
    first: list[Ready] = field(default_factory=list)
    """The first group that was ready."""
    is_exact: bool = True
    _kernels: set[str] = field(default_factory=set)
    _warned_of: set[str] = field(default_factory=set)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def note_inspection(self, group: Sequence[Inspection]) -> None:
        """Settles the step size, and warns of slow kernels while the user can still be spared the download."""
        with self._lock:
            if self.chooses_step_size:
                limits = replace(self.config.limits, max_batch_tokens=min(rank.step_tokens for rank in group))
                self.config, self.chooses_step_size = replace(self.config, limits=limits), False
            slow = {" ".join(rank.passed_over) for rank in group if rank.passed_over and rank.kernels == "sdpa"}
            for reasons in () if self.config.compile else sorted(slow - self._warned_of):
                logger.warning(
                    "%s Plain torch stands in, which is several times slower and does not give the same bits in every "
                    "batch.",
                    reasons,
                )
            self._warned_of |= slow

    def settle_cache(self, shape: CacheShape) -> CacheShape:
        """Returns a group's own shape, with more pages if it could not carry every request that the pool admits."""
        with self._lock:
            self.max_cached = self.max_cached or shape.max_length(self.max_context)
            return replace(shape, num_pages=max(shape.num_pages, shape.pages_needed(self.max_cached)))

    def accept(self, group: Sequence[Ready]) -> None:
        """Records a group that is ready."""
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
