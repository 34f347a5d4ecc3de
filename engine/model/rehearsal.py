"""A dry run of loading, which finds a checkpoint's faults from its headers alone."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from shardstep.engine.kernels.plain.kernels import PlainKernels
from shardstep.engine.model.checkpoint import Checkpoint
from shardstep.engine.model.layer_weights import Weights
from shardstep.engine.model.weights import WeightLoader
from shardstep.engine.spec.matrices import MatrixShare
from shardstep.engine.spec.model import FallbackSpec, ModelSpec
from shardstep.engine.spec.sharding import Sharding


class _EmptyRuns(Checkpoint):
    """Checks each tensor that is asked for, and gives none of its values."""

    def read(self, name: str, shape: tuple[int, ...], run: range | None = None, axis: int = 0) -> Tensor:
        return super().read(name, shape, range(0), axis)


class _EmptyShares(WeightLoader[Any]):
    """Reads none of a matrix's columns, and packs nothing."""

    def _pack(self, share: MatrixShare) -> None:
        share = replace(share, parts=tuple(part._replace(columns=range(0)) for part in share.parts))
        self._stored.read(share)
        if share.has_bias:
            self._bias(share)


def rehearse_load(spec: ModelSpec | FallbackSpec, paths: Sequence[str], index: Mapping[str, int]) -> None:
    """Raises the error that a rank's load would. For a fallback model it only opens the files."""
    if isinstance(spec, FallbackSpec):
        Checkpoint(paths, None, index)
        return
    _EmptyShares(_EmptyRuns(paths, spec.names, index), Sharding(spec, 1), 0, PlainKernels("float32")).load()


def rehearse_mtp(spec: ModelSpec, checkpoint: Checkpoint, main: Weights[Any]) -> None:
    """The same for the spec of an MTP layer. It looks at every rank's tensors, so all ranks come to one answer."""
    headers = _EmptyRuns(())
    headers.add(checkpoint)
    _EmptyShares(headers, Sharding(spec, 1), 0, PlainKernels("float32")).load_mtp(main)
