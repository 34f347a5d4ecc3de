"""The versions of a model on transformers' modules. An update names tensors as its `state_dict` does."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from shardstep.engine.errors import EngineError
from shardstep.engine.kernels.interface import Kernels
from shardstep.engine.model.checkpoint import Checkpoint
from shardstep.engine.model.fallback import load_modules
from shardstep.engine.spec.model import FallbackSpec
from shardstep.engine.step.fallback_check import load_fallback
from shardstep.engine.system import progress
from shardstep.engine.system.device import CPU
from shardstep.engine.system.stamps import unchanged
from shardstep.worker.changes import NewWeights, WeightsVersion
from shardstep.worker.config import GroupConfig


class ModuleVersions:
    """Every version is the model's own files, as transformers converts them, with the updates copied over them."""

    def __init__(self, config: GroupConfig, spec: FallbackSpec, kernels: Kernels[Any]) -> None:
        self.config, self._spec = config, spec
        with unchanged(config.stamps):
            self.weights = load_fallback(spec, self._open_model_files(), config.dtype, kernels, config.compile)
        modules = self.weights._model  # noqa: SLF001
        self._tensors: dict[str, Tensor] = modules.state_dict()
        self._prefix = f"{modules.base_model_prefix}."
        self.refill(config.weights, has_lost_values=False)

    def list_tensors(self) -> Iterable[Tensor]:
        return self._tensors.values()

    def check(self, present: WeightsVersion, new: NewWeights) -> WeightsVersion:
        if any(getattr(layer, "sinks", None) is not None for layer in self.weights.layers):
            raise EngineError("A model with attention sinks cannot be updated on transformers' modules.")
        given: dict[int, tuple[str, Tensor]] = {}  # By address, which tied tensors share.
        updated = {}
        for number, path in enumerate(new.paths):
            tensors = Checkpoint([path]).read_all()
            updated[path] = [name for name in tensors if new.index.get(name, number) == number]
            for name in updated[path]:
                tensor, own = tensors[name], self._find(name)
                if (tensor.shape, tensor.is_floating_point()) != (own.shape, own.is_floating_point()):
                    found, wanted = (f"{each.dtype} of shape {list(each.shape)}" for each in (tensor, own))
                    raise EngineError(f"The tensor {name} is {found}; the model has {wanted}.")
                twin, values = given.setdefault(own.data_ptr(), (name, tensor))
                if values is not tensor and not torch.equal(values, tensor):
                    raise EngineError(f"{twin} and {name} are one tensor in the pool, and differ in the new weights.")
                progress.tick()
        for path, names in present.updated.items():
            updated[path] = [name for name in names if self._find(name).data_ptr() not in given]
        updated = {path: names for path, names in updated.items() if names}
        return WeightsVersion(present.number + 1, list(self._tensors), updated)

    def refill(self, version: WeightsVersion, has_lost_values: bool) -> None:
        if has_lost_values:
            with unchanged(self.config.stamps):
                original = load_modules(self._spec, self._open_model_files(), self.config.dtype, CPU).state_dict()
            self._copy(original, original)
        for path, names in version.updated.items():
            self._copy(Checkpoint([path]).read_all(), names)

    def _copy(self, tensors: dict[str, Tensor], names: Iterable[str]) -> None:
        for name in names:
            self._find(name).copy_(tensors[name])
            progress.tick()

    def _find(self, name: str) -> Tensor:
        if (tensor := self._tensors.get(name, self._tensors.get(self._prefix + name))) is None:
            raise EngineError(f"The model's state dict has no tensor {name}.")
        return tensor

    def _open_model_files(self) -> Checkpoint:
        return Checkpoint(self.config.weight_paths, None, self.config.weight_index)
