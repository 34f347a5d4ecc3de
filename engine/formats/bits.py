"""Small integers in bytes and words. The first of a word's fields is always its lowest."""

import torch
from torch import Tensor
from torch.nn import functional


def unpack_nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], dim=2).flatten(1)


def pack_nibbles(nibbles: Tensor) -> Tensor:
    nibbles = functional.pad(nibbles, (0, 1)) if nibbles.shape[1] % 2 else nibbles
    return nibbles[:, 0::2] | nibbles[:, 1::2] << 4


def to_bytes(words: Tensor) -> Tensor:
    """The bytes of each row of a matrix of int32, which may be any view."""
    fields = torch.empty(len(words), 4 * words.shape[1], dtype=torch.uint8)
    if words.numel():
        fields.view(torch.int32).copy_(words)
    return fields


def to_codes(fields: Tensor, bits: int) -> Tensor:
    """From bytes of unsigned fields, which stand for their excess over the middle of their range, to codes."""
    return fields if bits == 4 else fields ^ 0x80


def to_signed(words: Tensor, bits: int) -> Tensor:
    """Each unsigned field of each row as an int8, less the middle of its range."""
    fields = to_bytes(words)
    return unpack_nibbles(fields).view(torch.int8) - 8 if bits == 4 else (fields ^ 0x80).view(torch.int8)
