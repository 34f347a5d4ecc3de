"""The dense parts of a step through torch.compile: each matmul with its norm, bias, activation, gate and residual add.

Attention is not compiled: it runs in the backend's own kernel.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from shardstep.engine.kernels.interface import Norm
from shardstep.engine.kernels.plain.layers import PlainMatrix, finish, normalise
from shardstep.engine.spec.model import Activation

_MAX_VARIANTS = 64  # Each kind of matmul compiles twice: for one row, and for more.


@cache
def compiled_linear() -> Callable[[Tensor, PlainMatrix, Tensor, Norm | None, Activation, bool], None]:
    compiled = torch.compile(_linear, dynamic=True, fullgraph=True)

    def run(*arguments: object) -> None:
        with torch._dynamo.config.patch(recompile_limit=_MAX_VARIANTS, specialize_float=True):
            compiled(*arguments)  # type: ignore[arg-type]

    return run


def _linear(
    x: Tensor, matrix: PlainMatrix, out: Tensor, norm: Norm | None, activation: Activation, accumulate: bool
) -> None:
    assert isinstance(matrix.weight, Tensor)
    x = normalise(x, norm) if norm else x
    y = finish((x.to(matrix.weight.dtype) @ matrix.weight.T).float(), matrix, activation)
    out.copy_(out + y if accumulate else y)
