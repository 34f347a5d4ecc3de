"""Slices of the tensors in safetensors files."""

import math
import os
import re
from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from shardstep.engine.errors import EngineError
from shardstep.engine.spec.names import WeightNames
from shardstep.engine.system import progress

_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")
_STACKED_EXPERTS = re.compile(r"(.*experts)\.(gate_up_proj|down_proj)(|_scale|_scale_inv)")
_MAPPINGS_OF_A_FILE = 32  # Each one parses the header again.
_MIN_MAPPING_BYTES = 4 << 20


class _MappedFile:
    """The pages that have been read count as this process's memory for as long as their mapping lasts.

    So the file is mapped anew now and then, and each old mapping ends with the last tensor that views it.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self._file: Any = None
        self._bytes_left = 0
        self._open()

    def list_names(self) -> list[str]:
        return list(self._file.keys())

    def get_slice(self, name: str) -> Any:
        if self._file is None:
            self._open()
        stored = self._file.get_slice(name)
        self._bytes_left -= math.prod(stored.get_shape()) * _element_bytes(stored.get_dtype())
        if self._bytes_left < 0:
            self._file = None
        return stored

    def _open(self) -> None:
        try:
            self._file = safe_open(self.path, framework="pt")
            self._bytes_left = max(os.path.getsize(self.path) // _MAPPINGS_OF_A_FILE, _MIN_MAPPING_BYTES)
        except (OSError, SafetensorError) as error:
            raise EngineError(f"Cannot read the weights in {self.path}: {error}") from error


class Checkpoint:
    """Tensors are views of the mapped files. Only the bytes in use are read, and a tensor to keep must be copied."""

    def __init__(
        self, paths: Sequence[str], names: WeightNames | None = None, index: Mapping[str, int] | None = None
    ) -> None:
        """`index` says which of the paths has each tensor. A copy in another file is then left alone.

        With `names`, tensors go by the family's own spelling, and each expert in a stack has a name of its own too.
        """
        self._places: dict[str, tuple[_MappedFile, str]] = {}
        self._experts: dict[str, int] = {}
        self.reads: list[str] = []
        """The name of each tensor that has been viewed. This is how an update's names are checked for any family."""
        index, sources = index or {}, dict[str, str]()

        def shorten(name: str) -> str:
            return names.respell(name) if names else name

        for number, path in enumerate(paths):
            file = _MappedFile(path)
            for name in file.list_names():
                if ".lora_A." in name:
                    raise EngineError(f"{path} holds a PEFT adapter ({name}). Save what merge_and_unload() returns.")
                if index.get(name, number) != number:
                    continue
                if sources.setdefault(name, path) != path:
                    raise EngineError(f"{sources[name]} and {path} both hold {name}, and the index names neither.")
                self._places[shorten(name)] = file, name
                if names and (stack := _STACKED_EXPERTS.fullmatch(shorten(name))):
                    for expert in range((file.get_slice(name).get_shape() or [0])[0]):
                        own = f"{stack[1]}.{expert}.{stack[2]}.weight{stack[3]}"
                        self._places[own], self._experts[own] = (file, name), expert
        self._misplaced = {shorten(name): paths[number] for name, number in index.items() if name not in sources}
        self._names = sorted({*self._places, *self._misplaced})

    @property
    def paths(self) -> dict[str, str]:
        """The file of each tensor."""
        return {name: file.path for name, (file, _) in self._places.items()}

    def add(self, other: "Checkpoint", names: Iterable[str] | None = None) -> None:
        """Takes those tensors of another checkpoint, or all, in place of any with the same names."""
        places, experts = other._places, other._experts  # noqa: SLF001
        for name in places if names is None else names:
            self._places[name] = places[name]
            self._experts.pop(name, None)
            if name in experts:
                self._experts[name] = experts[name]
        self._misplaced |= other._misplaced if names is None else {}  # noqa: SLF001
        self._names = sorted({*self._places, *self._misplaced})

    def list_unread(self) -> set[str]:
        """A stack of experts has been read if any of them has, and the other way round."""
        read = {self._places[name] for name in self.reads}
        return {name for name, place in self._places.items() if place not in read}

    def count_stacked_experts(self) -> dict[str, int]:
        """For each stack, by its name in its file."""
        return {self._places[name][1]: expert + 1 for name, expert in self._experts.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._places or name in self._misplaced

    def list_suffixes(self, module: str) -> set[str]:
        """The rest of the name of each tensor in that module, such as `.weight`."""
        start, stop = (bisect_left(self._names, module + character) for character in "./")  # Neighbours in ASCII.
        return {name.removeprefix(module) for name in self._names[start:stop]}

    def view(self, name: str, dtypes: Collection[str], shape: tuple[int, ...] | None = None) -> Tensor:
        """A whole tensor. It raises unless that has one of those safetensors types, and that shape."""
        if name not in self._places:
            raise self.explain_missing(name)
        file, stored_name = self._places[name]
        stored = file.get_slice(stored_name)
        if stored.get_dtype() not in dtypes:
            raise EngineError(
                f"The tensor {name} is {stored.get_dtype()}; the config calls for {' or '.join(dtypes)}. A quantised "
                "checkpoint needs the quantization_config that it was written with."
            )
        whole: Tensor = stored[...][self._experts.get(name, ...)]
        if shape is not None and whole.shape != shape:
            raise EngineError(f"The tensor {name} has shape {list(whole.shape)}; the config calls for {list(shape)}.")
        progress.tick()
        self.reads.append(name)
        return whole

    def read(self, name: str, shape: tuple[int, ...], run: range | None = None, axis: int = 0) -> Tensor:
        """Returns the range `run` along one axis of a tensor of floats, whose whole must have that `shape`."""
        whole = self.view(name, _FLOAT_TYPES, shape)
        return whole if run is None else whole[(*[slice(None)] * axis, slice(run.start, run.stop, run.step))]

    def read_all(self) -> dict[str, Tensor]:
        return {name: file.get_slice(stored_name)[...] for name, (file, stored_name) in self._places.items()}

    def explain_missing(self, name: str) -> EngineError:
        if name in self._misplaced:
            file = os.path.basename(self._misplaced[name])
            return EngineError(f"The index places {name} in {file}, which does not hold it. Save the model again.")
        hint = ""
        if name.endswith(".weight") and (others := self.list_suffixes(name.removesuffix(".weight")) - {".bias"}):
            hint = f" It has {', '.join(sorted(others))} instead, which only a quantization_config could explain."
        return EngineError(f"The checkpoint has no tensor {name}, which its config calls for.{hint}")


def _element_bytes(dtype: str) -> int:
    return {"64": 8, "32": 4, "16": 2}.get(dtype[-2:], 1)
