"""A quantised matrix as every backend takes it. File formats are repacked into these few, with no value changed."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shardstep.engine.spec.quantization import Code as Code

_INT4_VALUES = tuple(range(-8, 8))
_E2M1_VALUES = tuple(sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
NIBBLE_VALUES: dict[Code, tuple[float, ...]] = {"int4": _INT4_VALUES, "e2m1": _E2M1_VALUES}
"""What each nibble from 0 to 15 stands for."""


@dataclass(frozen=True)
class Quantized:
    """A [width, depth] matrix. A weight is (its code's value - its group's zero) * its group's scale * its factor.

    Each output column has its own groups, which are runs of `group_size` inputs from the first. The last may be short.
    """

    code: Code
    codes: Tensor
    """uint8: [width, depth] or, for 4 bits, [width, ceil(depth / 2)] with the even input in the low nibble."""
    depth: int
    group_size: int
    scales: Tensor
    """[width, group], in float16, bfloat16 or float32: the smallest that holds them exactly."""
    zeros: Tensor | None = None
    """[width, group] in int8, for the integer codes only."""
    factors: Tensor | None = None
    """[width] in float32, for formats that have a scale for the whole tensor too."""
    order: Tensor | None = None
    """[depth]: the input that each place along the depth is for. Backends get none: see engine/model/gathers.py."""

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.depth

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (self.codes, self.scales, self.zeros, self.factors) if each is not None)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Quantized":
        """Applies `change` to each of its tensors, whose first axis is always the output column."""
        zeros, factors = (None if each is None else change(each) for each in (self.zeros, self.factors))
        return replace(self, codes=change(self.codes), scales=change(self.scales), zeros=zeros, factors=factors)

    def expand(self, columns: slice | Tensor = slice(None)) -> Tensor:
        """The values of those output columns, in float32."""
        codes = self.codes[columns]
        if self.code in NIBBLE_VALUES:
            nibbles = torch.stack([codes & 15, codes >> 4], dim=2).flatten(1)[:, : self.depth]
            values = torch.tensor(NIBBLE_VALUES[self.code], dtype=torch.float32, device=codes.device)[nibbles.int()]
        else:
            values = codes.view(torch.int8 if self.code == "int8" else torch.float8_e4m3fn).float()
        groups = torch.arange(self.depth, device=codes.device) // self.group_size
        if self.zeros is not None:
            values -= self.zeros[columns][:, groups]
        values *= self.scales[columns].float()[:, groups]
        return values if self.factors is None else values * self.factors[columns, None]
