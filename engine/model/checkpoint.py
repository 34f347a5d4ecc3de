"""Slices of the tensors in safetensors files."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from shardstep.engine.errors import EngineError
from shardstep.engine.system import progress

_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")


class Checkpoint:
    """Tensors are views of the mapped files. Only the bytes in use are read, and a tensor to keep must be copied."""

    def __init__(
        self, paths: Sequence[str], optional_prefixes: Sequence[str] = (), index: Mapping[str, int] | None = None
    ) -> None:
        """`index` says which of the paths has each tensor. A copy in another file is then left alone."""
        self._slices: dict[str, Any] = {}
        index, sources = index or {}, dict[str, str]()

        def shorten(name: str) -> str:
            return name.removeprefix(next((prefix for prefix in optional_prefixes if name.startswith(prefix)), ""))

        for number, path in enumerate(paths):
            try:
                file: Any = safe_open(path, framework="pt")
            except (OSError, SafetensorError) as error:
                raise EngineError(f"Cannot read the weights in {path}: {error}") from error
            for name in file.keys():  # noqa: SIM118 (it is not a dict)
                if ".lora_A." in name:
                    raise EngineError(f"{path} holds a PEFT adapter ({name}). Save what merge_and_unload() returns.")
                if index.get(name, number) != number:
                    continue
                if sources.setdefault(name, path) != path:
                    raise EngineError(f"{sources[name]} and {path} both hold {name}, and the index names neither.")
                self._slices[shorten(name)] = file.get_slice(name)
        self._misplaced = {shorten(name): paths[number] for name, number in index.items() if name not in sources}

    def __contains__(self, name: str) -> bool:
        return name in self._slices or name in self._misplaced

    def read(self, name: str, shape: tuple[int, ...], run: range | None = None, axis: int = 0) -> Tensor:
        """Returns the range `run` along one axis of a tensor. It raises unless the whole tensor has that `shape`."""
        if name not in self._slices:
            raise self.explain_missing(name)
        stored = self._slices[name]
        if stored.get_dtype() not in _FLOAT_TYPES:
            raise EngineError(f"The tensor {name} is {stored.get_dtype()}; quantised checkpoints are not supported.")
        if tuple(stored.get_shape()) != shape:
            raise EngineError(f"The tensor {name} has shape {stored.get_shape()}; the config calls for {list(shape)}.")
        progress.tick()
        whole: Tensor = stored[:]
        return whole if run is None else whole[(*[slice(None)] * axis, slice(run.start, run.stop, run.step))]

    def read_all(self) -> dict[str, Tensor]:
        return {name: stored[...] for name, stored in self._slices.items()}

    def explain_missing(self, name: str) -> EngineError:
        if name in self._misplaced:
            file = os.path.basename(self._misplaced[name])
            return EngineError(f"The index places {name} in {file}, which does not hold it. Save the model again.")
        is_fused = any(stored.endswith("experts.gate_up_proj") for stored in self._slices)
        hint = " If it was saved with save_original_format=False, save it again without." if is_fused else ""
        return EngineError(f"The checkpoint has no tensor {name}, which its config calls for.{hint}")
