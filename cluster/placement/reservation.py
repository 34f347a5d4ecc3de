"""Room on the Ray cluster for a group. It is kept across restarts, so that no other job can take it meanwhile."""

import logging
import time
from contextlib import suppress
from threading import Event
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from shardstep.cluster.api.errors import Unavailable, describe
from shardstep.cluster.placement.faults import GroupFailed, check_wanted

logger = logging.getLogger(__name__)

# An embedded Ray has no one to share with, and there more ranks than cores must still be placed.
_EMBEDDED_CPUS = 0.001
_POLL_SECONDS = 0.25
_QUIET_SECONDS = 3.0


class Reservation:
    def __init__(self, size: int, on_gpus: bool, is_embedded: bool) -> None:
        self.size, self.on_gpus = size, on_gpus
        self._bundle = {"CPU": _EMBEDDED_CPUS if is_embedded else 1} | ({"GPU": 1} if on_gpus else {})
        self._placement: Any = ray.util.placement_group([self._bundle] * size, strategy="PACK")

    def wait(self, timeout: float, stopping: Event) -> None:
        """Ray finds new room by itself when a node is lost, so this is called before each start."""
        start, has_warned = time.monotonic(), False
        while check_wanted(stopping) and not self._is_ready():
            waited = time.monotonic() - start
            if waited > timeout:
                raise GroupFailed(f"The Ray cluster had no room within {timeout:g} s: {self._shortfall()}")
            if waited > _QUIET_SECONDS and not has_warned:
                logger.warning("Waiting up to %g s for room on the Ray cluster: %s", timeout, self._shortfall())
                has_warned = True

    def actor_options(self, rank: int) -> dict[str, Any]:
        return {
            "num_cpus": self._bundle["CPU"],
            "num_gpus": self._bundle.get("GPU", 0),
            "scheduling_strategy": PlacementGroupSchedulingStrategy(self._placement, placement_group_bundle_index=rank),
        }

    def release(self) -> None:
        if self._placement is not None and ray.is_initialized():
            with suppress(RayError):
                ray.util.remove_placement_group(self._placement)
        self._placement = None

    def _is_ready(self) -> bool:
        try:
            return bool(self._placement.wait(_POLL_SECONDS))
        except Exception as error:  # Ray raises no narrower kind.
            raise Unavailable(
                f"Ray has removed the pool's placement group, as it does when the driver's own node fails, so no rank "
                f"can start. Open a new pool. ({describe(error)})"
            ) from error

    def _shortfall(self) -> str:
        free, total = ray.available_resources(), ray.cluster_resources()
        return " ".join(
            f"tp={self.size} needs {self.size} {kind}s, and {free.get(kind, 0):g} of {total.get(kind, 0):g} are free."
            for kind in reversed(self._bundle)
        )
