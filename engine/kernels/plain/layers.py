"""Norms, activations and matmuls."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from shardstep.engine.kernels.interface import Norm
from shardstep.engine.kernels.quantized import Quantized
from shardstep.engine.spec.model import Activation, ActivationKind

_ACTIVATIONS: dict[ActivationKind, Callable[[Tensor, Activation], Tensor]] = {
    "identity": lambda x, _: x,
    "silu": lambda x, _: functional.silu(x),
    "gelu": lambda x, _: functional.gelu(x),
    "gelu_tanh": lambda x, _: functional.gelu(x, approximate="tanh"),
    "relu": lambda x, _: functional.relu(x),
    "sigmoid": lambda x, _: x.sigmoid(),
    "scaled": lambda x, a: x * a.slope,
    "soft_cap": lambda x, a: (x / a.limit).tanh() * a.limit,
    "clamped_silu": lambda x, a: functional.silu(x.clamp(max=a.limit) * a.slope) / a.slope,
}
_WIDENED_COLUMNS = 1024  # How much of a 16-bit or quantised matrix is turned into fp32 at a time.


class PlainMatrix(NamedTuple):
    weight: Tensor | Quantized
    bias: Tensor | None
    is_gated: bool

    def widen(self, columns: slice | Tensor) -> Tensor:
        """The weights of those output columns, in fp32."""
        return self.weight.expand(columns) if isinstance(self.weight, Quantized) else self.weight[columns].float()


def normalise(x: Tensor, norm: Norm) -> Tensor:
    if norm.is_centred:
        return functional.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.epsilon)
    return functional.rms_norm(x, x.shape[-1:], norm.weight, norm.epsilon)


def activate(x: Tensor, activation: Activation) -> Tensor:
    return _ACTIVATIONS[activation.kind](x, activation)


def apply_linear(
    x: Tensor, matrix: PlainMatrix, norm: Norm | None, activation: Activation, addend: Tensor | None = None
) -> Tensor:
    x = normalise(x, norm) if norm else x
    starts = range(0, max(len(matrix.weight), 1), _WIDENED_COLUMNS)
    y = torch.cat([x @ matrix.widen(slice(start, start + _WIDENED_COLUMNS)).T for start in starts], dim=1)
    return finish(y if addend is None else y + addend, matrix, activation)


def finish(y: Tensor, matrix: PlainMatrix, activation: Activation) -> Tensor:
    if matrix.bias is not None:
        y = y + matrix.bias
    if not matrix.is_gated:
        return activate(y, activation)
    gate, gated = torch.unflatten(y, 1, (2, y.shape[1] // 2)).unbind(1)
    if activation.kind == "clamped_silu":
        gated = gated.clamp(-activation.limit, activation.limit) + 1
    return activate(gate, activation) * gated
