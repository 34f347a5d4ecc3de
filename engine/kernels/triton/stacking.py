"""Moving the matrices of a layer's experts into one, whose columns are those of each expert in turn.

A kernel must reach them all from one pointer. On ROCm, Triton addresses a tensor of under 2 GiB with 32-bit offsets
that are checked against its bounds, so an offset from one allocation to another would not arrive.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from shardstep.engine.kernels.plain.layers import PlainMatrix
from shardstep.engine.kernels.quantized import Quantized


class ExpertStack(NamedTuple):
    matrix: PlainMatrix
    experts: Tensor
    """The id of each expert in it."""


def stack_experts(matrices: Sequence[PlainMatrix], device: torch.device) -> list[ExpertStack]:
    """One stack for each format. The experts' tensors become views of it, so only one layer's are ever held twice."""
    by_format = defaultdict(list)
    for expert, (weight, _, _) in enumerate(matrices):
        by_format[(weight.code, weight.group_size) if isinstance(weight, Quantized) else None].append(expert)
    return [
        ExpertStack(
            _stack_matrices([matrices[each] for each in ids]), torch.tensor(ids, dtype=torch.int32, device=device)
        )
        for ids in by_format.values()
    ]


def _stack_matrices(matrices: list[PlainMatrix]) -> PlainMatrix:
    weights, first = [matrix.weight for matrix in matrices], matrices[0]
    bias = _stack_optional([matrix.bias for matrix in matrices], 0)
    if isinstance(first.weight, Tensor):
        return PlainMatrix(_stack([each for each in weights if isinstance(each, Tensor)]), bias, first.is_gated)
    quantized = [each for each in weights if isinstance(each, Quantized)]
    weight = replace(
        first.weight,
        codes=_stack([each.codes for each in quantized]),
        scales=_stack([each.scales for each in quantized]),
        zeros=_stack_optional([each.zeros for each in quantized], 0),
        factors=_stack_optional([each.factors for each in quantized], 1),
    )
    return PlainMatrix(weight, bias, first.is_gated)


def _stack_optional(tensors: list[Tensor | None], neutral: int) -> Tensor | None:
    present = next((each for each in tensors if each is not None), None)
    if present is None:
        return None
    return _stack([torch.full_like(present, neutral) if each is None else each for each in tensors])


def _stack(tensors: list[Tensor]) -> Tensor:
    """Ops are bound more than once, so the tensors may be views of a stack already. Their dtypes may differ."""
    first = tensors[0]
    is_stacked = all(
        each.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
        and each.storage_offset() == index * first.numel()
        and each.is_contiguous()
        for index, each in enumerate(tensors)
    )
    if is_stacked:
        return first.as_strided((len(tensors) * len(first), *first.shape[1:]), first.stride())
    stack = torch.stack(tensors)
    for each, view in zip(tensors, stack, strict=True):
        each.data = view
    return stack.flatten(0, 1)
