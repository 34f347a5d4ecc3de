"""A checkpoint's matrices, each of which gives a rank its share in whatever format it has."""

import torch
from torch import Tensor

from shardstep.engine.errors import EngineError
from shardstep.engine.formats.registry import LAYOUTS
from shardstep.engine.formats.regroup import join, take_inputs
from shardstep.engine.formats.tensors import StoredTensors
from shardstep.engine.kernels.quantized import Quantized
from shardstep.engine.model.checkpoint import Checkpoint
from shardstep.engine.spec.matrices import MatrixShare, Part
from shardstep.engine.spec.model import ModelSpec

# These say how to round activations and the cache, or are a router's bias. The weights are the same without them.
_UNUSED = {
    ".e_score_correction_bias",
    *(f".{of}_{kind}" for of in ("input", "output") for kind in ("scale", "zero_point", "global_scale")),
    *(f".{of}_quantizer._amax" for of in ("input", "output")),
    *(".activation_scale", ".act_scale", ".input_scale_ub", ".k_scale", ".v_scale", ".kv_scale", ".k_bias", ".v_bias"),
}


class StoredMatrices:
    def __init__(self, checkpoint: Checkpoint, spec: ModelSpec, device: torch.device) -> None:
        self._checkpoint = checkpoint
        self._spec = spec
        self._device = device
        self._has_read_quantized = False

    def __contains__(self, name: str) -> bool:
        return f"{name}.weight" in self._checkpoint or self.is_quantized(name)

    def is_quantized(self, name: str) -> bool:
        """A quantised matrix has tensors beside its weight and bias."""
        if self._spec.quantization is None:
            return False
        return f"{name}_blocks" in self._checkpoint or bool(self._list_tensors(name) - {".weight"})

    def read(self, share: MatrixShare) -> Tensor | Quantized:
        """The values of any share, as [width, inputs]. They may be a view of the checkpoint's files."""
        return join([self._read_part(share, part) for part in share.parts], self._device)

    def view_floats(self, share: MatrixShare) -> list[Tensor] | None:
        """The share's parts as views of the files, which costs no copy. None if any is quantised."""
        if any(self.is_quantized(part.name) for part in share.parts):
            return None
        return [self._read_floats(share, part)[:, share.inputs.start : share.inputs.stop] for part in share.parts]

    def check_format(self) -> None:
        """Call it after all the matrices have been read."""
        if self._spec.quantization and not self._has_read_quantized:
            raise EngineError(
                f"The quantization_config says {self._spec.quantization.name}, but no matrix is stored so. If the "
                "weights have been dequantised, remove it from the config."
            )

    def _read_part(self, share: MatrixShare, part: Part) -> Tensor | Quantized:
        if not self.is_quantized(part.name):
            return self._read_floats(share, part)[:, share.inputs.start : share.inputs.stop]
        unread = self._list_tensors(part.name)
        if scheme := self._spec.find_scheme(part.name):
            tensors = StoredTensors(self._checkpoint, share, part)
            matrix = LAYOUTS[scheme.layout](tensors, scheme)
            unread -= tensors.used
            if matrix.order is not None and part.name == self._spec.names.embedding:
                raise EngineError(f"{part.name} is quantised with actorder, which is not supported for an embedding.")
        if unread or not scheme:
            name = part.name + max(unread, default="_blocks")
            raise EngineError(f"The checkpoint has the tensor {name}, which its quantization_config does not explain.")
        self._has_read_quantized = True
        return take_inputs(matrix, share.inputs)

    def _read_floats(self, share: MatrixShare, part: Part) -> Tensor:
        read = self._checkpoint.read
        if share.stack:
            return read(part.name, (share.stack[1], share.depth, part.width), part.columns, axis=2)[share.stack[0]].T
        if share.is_transposed:
            return read(f"{part.name}.weight", (share.depth, part.width), part.columns, axis=1).T
        return read(f"{part.name}.weight", (part.width, share.depth), part.columns)

    def _list_tensors(self, name: str) -> set[str]:
        return self._checkpoint.list_suffixes(name) - _UNUSED - {".bias"}
