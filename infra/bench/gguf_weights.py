"""The matrices of a Llama-shaped GGUF file, in place of those that `quantize` would make. Needs the `gguf` package.

Q8_0 and Q4_0 keep their codes, so the kernels round their inputs to int8 in blocks of 32, as llama.cpp does on a CPU.
The other types become floats, which spares them that rounding.
"""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardstep.engine.formats.bits import pack_nibbles
from shardstep.engine.formats.regroup import join
from shardstep.engine.kernels.quantized import Quantized
from shardstep.engine.quantize.quantizer import Quantizer
from shardstep.engine.spec.matrices import MatrixShare, Part
from shardstep.engine.spec.model import IntegerCode, ModelSpec
from shardstep.engine.spec.sharding import Sharding

gguf = importlib.import_module("gguf")
_BLOCK = 32


class GgufWeights(Quantizer):
    def __init__(self, path: str, spec: ModelSpec) -> None:
        super().__init__()
        self._tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
        self._names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, len(spec.layers))
        self._head_size = Sharding(spec, 1).mixer_out(0)[0].stop // spec.max_tp
        self.num_bytes = sum(int(tensor.n_bytes) for tensor in self._tensors.values() if len(tensor.shape) == 2)

    def quantize(self, share: MatrixShare, code: IntegerCode, read: Callable[[MatrixShare], Tensor]) -> Any:
        return join([self._read(part, share.depth) for part in share.parts])

    def _read(self, part: Part, depth: int) -> Tensor | Quantized:
        name = self._names.get_name(part.name if part.name == "lm_head" else f"model.{part.name}")
        tensor = self._tensors[f"{name}.weight"]
        rows = torch.tensor(tensor.data)
        if name.endswith(("attn_q", "attn_k")):  # This undoes the reordering in to_gguf.py.
            rows = torch.unflatten(rows, 0, (-1, self._head_size // 2, 2)).transpose(1, 2).flatten(0, 2)
        if tensor.tensor_type.name not in ("Q8_0", "Q4_0"):
            pieces = (gguf.dequantize(piece.numpy(), tensor.tensor_type) for piece in rows.split(128))
            return torch.cat([torch.tensor(piece, dtype=torch.bfloat16) for piece in pieces])
        blocks = rows.view(len(rows), depth // _BLOCK, -1)  # A block is a float16 scale, and then its codes.
        scales, codes = blocks[..., :2].contiguous().view(torch.float16)[..., 0], blocks[..., 2:]
        if tensor.tensor_type.name == "Q8_0":
            return Quantized("int8", codes.flatten(1), depth, _BLOCK, scales)
        nibbles = torch.cat([codes & 15, codes >> 4], dim=2).flatten(1)
        return Quantized("int4", pack_nibbles(nibbles), depth, _BLOCK, scales)
