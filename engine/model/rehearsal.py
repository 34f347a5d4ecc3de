"""A dry run of loading, which finds a checkpoint's faults from its headers alone."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from shardstep.engine.model.checkpoint import Checkpoint
from shardstep.engine.model.weights import WeightLoader
from shardstep.engine.spec.model import FallbackSpec, ModelSpec
from shardstep.engine.spec.sharding import Sharding
from shardstep.engine.system.device import CPU


class _EmptyRuns(Checkpoint):
    """Checks each tensor that is asked for, and gives none of its values."""

    def read(self, name: str, shape: tuple[int, ...], run: range | None = None, axis: int = 0) -> Tensor:
        return super().read(name, shape, range(0), axis)


class _NoKernels:
    device = CPU

    def pack(self, *_: object, **__: object) -> None:
        """Nothing is kept."""


def rehearse_load(spec: ModelSpec | FallbackSpec, paths: Sequence[str], index: Mapping[str, int]) -> None:
    """Raises the error that a rank's load would. For a fallback model it only opens the files."""
    if isinstance(spec, FallbackSpec):
        Checkpoint(paths, (), index)
        return
    kernels: Any = _NoKernels()
    WeightLoader(_EmptyRuns(paths, spec.names.prefixes, index), Sharding(spec, 1), 0, kernels).load()
