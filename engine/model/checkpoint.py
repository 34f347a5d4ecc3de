"""Slices of the tensors in safetensors files."""

from collections.abc import Sequence
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from shardstep.engine import progress
from shardstep.engine.errors import EngineError

_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")


class Checkpoint:
    """`read` gives a view of the mapped file: only its own bytes are read, and it must be copied to be kept."""

    def __init__(self, paths: Sequence[str], optional_prefixes: Sequence[str]) -> None:
        self._slices: dict[str, Any] = {}
        for path in paths:
            try:
                file: Any = safe_open(path, framework="pt")
            except (OSError, SafetensorError) as error:
                raise EngineError(f"Cannot read the weights in {path}: {error}") from error
            for name in file.keys():  # noqa: SIM118 (it is not a dict)
                prefix = next((prefix for prefix in optional_prefixes if name.startswith(prefix)), "")
                self._slices[name.removeprefix(prefix)] = file.get_slice(name)

    def __contains__(self, name: str) -> bool:
        return name in self._slices

    def read(self, name: str, shape: tuple[int, ...], run: range | None = None, axis: int = 0) -> Tensor:
        """A run along one axis of a tensor whose whole shape must be `shape`."""
        if name not in self._slices:
            is_fused = any(stored.endswith("experts.gate_up_proj") for stored in self._slices)
            hint = " If it was saved with save_original_format=False, save it again without." if is_fused else ""
            raise EngineError(f"The checkpoint has no tensor {name}, which its config calls for.{hint}")
        stored = self._slices[name]
        if stored.get_dtype() not in _FLOAT_TYPES:
            raise EngineError(f"The tensor {name} is {stored.get_dtype()}; quantised checkpoints are not supported.")
        if tuple(stored.get_shape()) != shape:
            raise EngineError(f"The tensor {name} has shape {stored.get_shape()}; the config calls for {list(shape)}.")
        progress.tick()
        whole: Tensor = stored[:]
        return whole if run is None else whole.narrow(axis, run.start, len(run))
