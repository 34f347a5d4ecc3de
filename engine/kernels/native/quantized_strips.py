"""Laying a quantised matrix out in the strips of groups that `csrc/abi.h` describes. No stored value changes."""

import torch
from torch import Tensor
from torch.nn import functional

from shardstep.engine.kernels.native.library import Library
from shardstep.engine.kernels.quantized import NIBBLE_VALUES, Quantized

_BYTES_AT_ONCE = 1 << 19  # About this much is rearranged at a time, so that the temporary copies stay in the cache.


class QuantizedStrips:
    def __init__(self, matrix: Quantized, library: Library) -> None:
        self._matrix, self._library = matrix, library
        self._width: int = library.strip_width()
        self._per_byte = 2 if matrix.code in NIBBLE_VALUES else 1
        block: int = library.INPUT_BLOCK
        # A group that covers the whole depth may as well be whole blocks, which the integer kernels need.
        is_one_group = matrix.group_size >= matrix.depth
        self._group_size = _round_up(max(matrix.depth, 1), block) if is_one_group else matrix.group_size
        self._num_whole, rest = divmod(matrix.depth, self._group_size)
        self._group_words = -(-self._group_size // (4 * self._per_byte))
        self._last_words = min(_round_up(rest, block) // (4 * self._per_byte), self._group_words)
        self._scale_bytes = self._width * matrix.scales.element_size()
        self._header_bytes = self._scale_bytes + (0 if matrix.zeros is None else self._width)
        self._group_bytes = self._header_bytes + 4 * self._width * self._group_words
        last_bytes = self._header_bytes + 4 * self._width * self._last_words if rest else 0
        self.strip_bytes = self._num_whole * self._group_bytes + last_bytes

    def describe(self) -> dict[str, object]:
        """The fields of abi.h's Quantization, but for the factors."""
        scale_type = str(self._matrix.scales.dtype).removeprefix("torch.")
        return {
            "code": getattr(self._library, f"CODE_{self._matrix.code.upper()}"),
            "group_size": self._group_size,
            "scale_type": getattr(self._library, f"SCALE_{scale_type.upper()}"),
            "has_zeros": self._matrix.zeros is not None,
            "header_bytes": self._header_bytes,
            "group_bytes": self._group_bytes,
            "strip_bytes": self.strip_bytes,
        }

    def write(self, columns: Tensor, out: Tensor) -> None:
        """Fill `out` with those columns of the matrix, which make whole strips."""
        if not out.numel():
            return
        strips, at_once = out.view(torch.uint8).view(-1, self.strip_bytes), -(-_BYTES_AT_ONCE // self.strip_bytes)
        for chosen, part in zip(columns.split(at_once * self._width), strips.split(at_once), strict=True):
            codes = self._matrix.codes.index_select(0, chosen)
            if self._matrix.code == "int8":
                codes ^= 128
            whole, last = part.tensor_split([self._num_whole * self._group_bytes], dim=1)
            if whole.numel():
                self._write_groups(chosen, codes, 0, whole.view(len(part), self._num_whole, -1))
            if last.numel():
                self._write_groups(chosen, codes, self._num_whole, last[:, None])

    def _write_groups(self, columns: Tensor, codes: Tensor, first: int, out: Tensor) -> None:
        """`out` is [strip, group, byte], for groups of one size from `first` on."""
        groups = slice(first, first + out.shape[1])
        scales, zeros, words = out.tensor_split([self._scale_bytes, self._header_bytes], dim=2)
        for values, place in ((self._matrix.scales, scales), (self._matrix.zeros, zeros)):
            if values is not None:
                chosen = values.index_select(0, columns)[:, groups]
                place.view(values.dtype).copy_(chosen.view(len(out), self._width, -1).mT)
        words = words.view(torch.int32).view(*out.shape[:2], -1, self._width)
        grouped = self._cut_groups(codes, groups, 4 * words.shape[2]).view(torch.int32)
        words.copy_(grouped.view(len(out), self._width, *words.shape[1:3]).permute(0, 2, 3, 1))

    def _cut_groups(self, codes: Tensor, groups: slice, num_bytes: int) -> Tensor:
        """The codes of those groups as flat bytes, with each group padded to `num_bytes`."""
        splits_bytes = self._group_size % self._per_byte != 0
        if splits_bytes:
            codes = torch.stack([codes & 15, codes >> 4], dim=2).flatten(1)[:, : self._matrix.depth]
        size = self._group_size if splits_bytes else self._group_size // self._per_byte
        codes = codes[:, groups.start * size : groups.stop * size].view(len(codes), groups.stop - groups.start, -1)
        if padding := num_bytes * (2 if splits_bytes else 1) - codes.shape[2]:
            codes = functional.pad(codes, (0, padding))
        return (codes[..., ::2] | codes[..., 1::2] << 4 if splits_bytes else codes).contiguous().flatten()


def _round_up(count: int, unit: int) -> int:
    return count + -count % unit
