"""Random matrices in each of the forms in which a model's weights reach the kernels."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from shardstep.engine.kernels.quantized import NIBBLE_VALUES, Quantized
from shardstep.engine.spec.model import ModelSpec
from shardstep.engine.spec.precision import list_groups
from shardstep.engine.spec.quantization import Code


class MatrixForm(NamedTuple):
    code: Code
    group_size: int
    has_zeros: bool = False
    has_factors: bool = False


def list_forms(spec: ModelSpec, depth: int) -> list[MatrixForm | None]:
    """None is floats, which every model may have."""
    forms = {
        MatrixForm(scheme.code, scheme.group_size or depth, scheme.has_zeros, scheme.name == "nvfp4")
        for scheme in (spec.quantization.schemes if spec.quantization else ())
    }
    if spec.quantize:  # Some matrices are in int8 under either choice.
        forms |= {MatrixForm(code, size) for code, size in list_groups(spec.quantize)}
    return [None, *sorted(forms)]


def random_matrix(form: MatrixForm | None, width: int, depth: int, generator: torch.Generator) -> Tensor | Quantized:
    """Its outputs are about as large as its inputs."""
    device = generator.device

    def uniform(low: float, high: float, *shape: int) -> Tensor:
        return torch.empty(shape, device=device).uniform_(low, high, generator=generator)

    if form is None:
        return uniform(-1, 1, width, depth) * math.sqrt(3 / depth)
    if form.code == "e4m3":
        codes = uniform(-448, 448, width, depth).to(torch.float8_e4m3fn).view(torch.uint8)
    else:
        codes = uniform(0, 255.9, width, -(-depth // 2) if form.code in NIBBLE_VALUES else depth).to(torch.uint8)
    groups = (width, -(-depth // form.group_size))
    zeros = uniform(-3, 3, *groups).to(torch.int8) if form.has_zeros else None
    factors = uniform(0.5, 1.5, width) if form.has_factors else None
    matrix = Quantized(form.code, codes, depth, form.group_size, uniform(0.5, 1.5, *groups), zeros, factors)
    scales = matrix.scales / matrix.expand().norm(dim=1, keepdim=True)
    return replace(matrix, scales=scales if form.code == "e4m3" else scales.bfloat16())
