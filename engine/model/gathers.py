"""Matrices whose inputs were reordered before they were put in groups, as by GPTQ's desc_act.

Kernels know only groups of neighbours. So such a matrix is packed in its own order, and its input is gathered to match.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from shardstep.engine.kernels.interface import Kernels, Matrix, Norm, Op, Routes
from shardstep.engine.kernels.quantized import Quantized
from shardstep.engine.spec.model import IDENTITY, Activation, ModelSpec


class _Reordered(NamedTuple):
    matrix: Any
    order: Tensor


def add_gathers(kernels: Kernels[Matrix], spec: ModelSpec) -> Kernels[Matrix]:
    """Kernels that can run the matrices of that model."""
    return cast(Kernels[Matrix], _GatheringKernels(kernels)) if spec.reorders_inputs else kernels


class _GatheringKernels:
    def __init__(self, kernels: Kernels[Any]) -> None:
        self._kernels = kernels
        self._buffers: dict[object, Tensor] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)

    def pack(self, weight: Tensor | Quantized, bias: Tensor | None = None, is_gated: bool = False) -> Any:
        if isinstance(weight, Tensor) or weight.order is None:
            return self._kernels.pack(weight, bias, is_gated)
        packed = self._kernels.pack(replace(weight, order=None), bias, is_gated)
        return _Reordered(packed, weight.order.to(self._kernels.device))

    def linear(
        self,
        x: Tensor,
        matrix: Any,
        out: Tensor,
        norm: Norm | None = None,
        activation: Activation = IDENTITY,
        accumulate: bool = False,
        addend: Tensor | None = None,
    ) -> Op:
        if not isinstance(matrix, _Reordered):
            return self._kernels.linear(x, matrix, out, norm, activation, accumulate, addend)
        (inputs, normalise), gathered = self._normalise(x, norm), self._buffer("gathered", x.shape)
        multiply = self._kernels.linear(gathered, matrix.matrix, out, None, activation, accumulate, addend)

        def run(rows: int) -> None:
            normalise(rows)
            gathered[:rows] = inputs[:rows].index_select(1, matrix.order)
            multiply(rows)

        return run

    def expert_linear(
        self,
        x: Tensor,
        matrices: Sequence[Any],
        routes: Routes,
        out: Tensor,
        norm: Norm | None = None,
        activation: Activation = IDENTITY,
    ) -> Op:
        if not any(isinstance(matrix, _Reordered) for matrix in matrices):
            return self._kernels.expert_linear(x, matrices, routes, out, norm, activation)
        in_order = torch.arange(x.shape[-1], device=x.device)
        pairs = [matrix if isinstance(matrix, _Reordered) else _Reordered(matrix, in_order) for matrix in matrices]
        orders, shape = torch.stack([pair.order for pair in pairs]), (len(x), routes.experts.shape[1], x.shape[-1])
        (inputs, normalise), gathered = self._normalise(x, norm), self._buffer("gathered", shape)
        of_routes = inputs if inputs.dim() == 3 else inputs[:, None].expand(shape)
        multiply = self._kernels.expert_linear(gathered, [pair.matrix for pair in pairs], routes, out, None, activation)

        def run(rows: int) -> None:
            normalise(rows)
            gathered[:rows] = of_routes[:rows].gather(2, orders[routes.experts[:rows]])
            multiply(rows)

        return run

    def _normalise(self, x: Tensor, norm: Norm | None) -> tuple[Tensor, Op]:
        """Where norm(x) is, and the op that puts it there."""
        if norm is None:
            return x, lambda _: None
        out = self._buffer("normalised", x.shape, torch.float32)
        add = self._kernels.add_normalised(x, norm, range(x.shape[1]), out)

        def run(rows: int) -> None:
            out[:rows].zero_()
            add(rows)

        return out, run

    def _buffer(self, role: str, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
        """All layers share one buffer for each role and size."""
        key, kernels = (role, math.prod(shape)), self._kernels
        if key not in self._buffers:
            self._buffers[key] = torch.zeros(key[1], dtype=dtype or kernels.operand_dtype, device=kernels.device)
        return self._buffers[key].view(*shape)
