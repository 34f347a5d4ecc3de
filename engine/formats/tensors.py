"""The tensors of one stored matrix, as a format reads them."""

from collections.abc import Collection
from typing import Protocol

import torch
from torch import Tensor

from shardstep.engine.errors import EngineError
from shardstep.engine.kernels.quantized import Quantized
from shardstep.engine.spec.matrices import MatrixShare, Part
from shardstep.engine.spec.quantization import Scheme

FLOATS = ("BF16", "F16", "F32")
EXPONENTS = ("U8", "F8_E8M0")
"""A byte e of these types stands for the scale 2 ** (e - 127)."""


class TensorSource(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def view(self, name: str, dtypes: Collection[str], shape: tuple[int, ...] | None = None) -> Tensor: ...


class StoredTensors:
    """Tensors are asked for by the end of their name, such as `.weight`, and are checked against the config."""

    def __init__(self, source: TensorSource, share: MatrixShare, part: Part) -> None:
        self.name, self.width, self.depth, self.stack = part.name, part.width, share.depth, share.stack
        self.columns = part.columns.start + part.columns.step * torch.arange(len(part.columns))
        """The output columns that are wanted."""
        self.own = slice(part.columns.start, part.columns.stop, part.columns.step)
        """The same columns, for taking a view."""
        self.used: set[str] = set()
        self._source = source
        self._is_transposed = share.is_transposed

    def __contains__(self, suffix: str) -> bool:
        return self.name + suffix in self._source

    def whole(self, suffix: str, dtypes: Collection[str], shape: tuple[int, ...] | None = None) -> Tensor:
        self.used.add(suffix)
        return self._source.view(self.name + suffix, dtypes, shape)

    def count_groups(self, scheme: Scheme) -> int:
        return ceil_divide(self.depth, scheme.group_size or self.depth)

    def codes(self, suffix: str, dtype: str, length: int) -> Tensor:
        """The bytes of the wanted columns, from a tensor that has `length` elements for each column."""
        if self._is_transposed:
            raise EngineError(f"The model has {self.name} as [input, output], and its format has no such layout.")
        return self.whole(suffix, [dtype], (self.width, length))[self.own].view(torch.uint8)

    def grid(self, suffix: str, dtypes: Collection[str], scheme: Scheme) -> Tensor:
        """From a tensor with a value for each block, the values as [wanted column, group]."""
        block_width = scheme.block_width or self.width
        shape = (ceil_divide(self.width, block_width), self.count_groups(scheme))
        stored = self.whole(suffix, dtypes)
        # Writers differ in the axes of length one that they keep.
        if stored.dim() == 2 or stored.squeeze().shape != tuple(size for size in shape if size != 1):
            stored = self.whole(suffix, dtypes, shape)
        if stored.dtype == torch.float8_e8m0fnu:
            stored = stored.view(torch.uint8)
        stored = stored.reshape(shape)
        return stored[self.own] if block_width == 1 else stored.index_select(0, self.columns // block_width)

    def scales(self, suffix: str, dtypes: Collection[str], scheme: Scheme) -> Tensor:
        return widen_scales(self.grid(suffix, dtypes, scheme))

    def factors(self, suffix: str) -> Tensor:
        """The one scale of the whole matrix, for each wanted column."""
        return self.grid(suffix, FLOATS, Scheme("", "e4m3", block_width=None))[:, 0].float()

    def order(self, suffix: str, scheme: Scheme) -> Tensor | None:
        """The inputs sorted by their group, from a tensor of each one's group. None if they are in order already."""
        if suffix not in self and not scheme.is_reordered:
            return None
        groups = self.whole(suffix, ["I32", "I64"], (self.depth,)).long()
        in_order = torch.arange(self.depth) // (scheme.group_size or self.depth)
        if torch.equal(groups, in_order) or (groups == -1).all():  # compressed-tensors marks an unused one with -1.
            return None
        found, order = groups.sort(stable=True)
        if not scheme.is_reordered or not torch.equal(found, in_order):
            raise EngineError(
                f"The groups in {self.name}{suffix} do not fit the config's group_size and its desc_act or actorder."
            )
        return order

    def quantized(
        self, scheme: Scheme, codes: Tensor, scales: Tensor, zeros: Tensor | None = None, factors: Tensor | None = None
    ) -> Quantized:
        """`codes` may have padding after the last input."""
        codes = codes[:, : ceil_divide(self.depth * scheme.bits, 8)]
        return Quantized(scheme.code, codes, self.depth, scheme.group_size or self.depth, scales, zeros, factors)


def widen_scales(scales: Tensor) -> Tensor:
    """Turns scales of one byte into 16-bit floats, which hold them exactly."""
    if scales.dtype == torch.uint8:
        return scales.view(torch.float8_e8m0fnu).to(torch.bfloat16)
    return scales.half() if scales.dtype == torch.float8_e4m3fn else scales


def ceil_divide(count: int, size: int) -> int:
    return -(-count // size)
