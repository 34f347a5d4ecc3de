"""Cutting, joining and reordering quantised matrices, with no value changed."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from shardstep.engine.formats.bits import pack_nibbles, unpack_nibbles
from shardstep.engine.kernels.quantized import NIBBLE_VALUES, Quantized
from shardstep.engine.system.device import CPU

_EXPANDED_AT_ONCE = 256


def take_inputs(matrix: Quantized, inputs: range) -> Quantized:
    """If the cut falls inside a group, the groups become finer and repeat their scales."""
    if len(inputs) == matrix.depth:
        return matrix
    assert matrix.order is None, "A model with reordered inputs is never split by rows."
    size, start, stop = matrix.group_size, inputs.start, inputs.stop
    if matrix.code not in NIBBLE_VALUES:
        codes = matrix.codes[:, start:stop]
    elif start % 2 == 0 and stop % 2 == 0:
        codes = matrix.codes[:, start // 2 : stop // 2]
    else:
        codes = pack_nibbles(unpack_nibbles(matrix.codes)[:, start:stop])
    is_in_one_group = start % size and start // size == (stop - 1) // size
    group_size = max(len(inputs), 1) if is_in_one_group else math.gcd(size, start)
    return replace(_regroup(matrix, inputs, group_size), codes=codes, depth=len(inputs))


def reorder(matrix: Quantized, order: Tensor | None) -> Quantized:
    """Puts the codes in that order of inputs, which is the one that the matrix's groups follow."""
    if order is None:
        return matrix
    by_input = matrix.codes.T.contiguous()  # Gathering whole rows is several times quicker than gathering bytes.
    if matrix.code in NIBBLE_VALUES:
        places = order % 2 * len(by_input) + order // 2
        places = torch.cat([places, places[: len(places) % 2]])
        nibbles = torch.cat([by_input & 15, by_input >> 4])
        by_input = nibbles.index_select(0, places[0::2]) | nibbles.index_select(0, places[1::2]) * 16
    else:
        by_input = by_input.index_select(0, order)
    return replace(matrix, codes=by_input.T.contiguous(), order=order)


def join(parts: Sequence[Tensor | Quantized], device: torch.device = CPU) -> Tensor | Quantized:
    """One matrix with the columns of all the parts. If no one code holds them all, it has floats, on `device`."""
    if len(parts) == 1:
        return parts[0]
    quantized = [part for part in parts if isinstance(part, Quantized)]
    if len(quantized) < len(parts) or not all(_can_join(quantized[0], part) for part in quantized):
        return torch.cat([to_floats(part).to(device) for part in parts])
    if len({part.code for part in quantized}) > 1:
        quantized = [_widen(part) for part in quantized]
    depth = quantized[0].depth
    size = math.gcd(*(part.group_size for part in quantized if part.group_size < depth)) or quantized[0].group_size
    quantized = [_regroup(part, range(depth), size) for part in quantized]
    zeros = factors = None
    if any(part.zeros is not None for part in quantized):
        zeros = torch.cat([_or_else(part.zeros, part.scales.shape, 0, torch.int8) for part in quantized])
    if any(part.factors is not None for part in quantized):
        factors = torch.cat([_or_else(part.factors, (len(part),), 1, torch.float32) for part in quantized])
    codes, scales = torch.cat([part.codes for part in quantized]), torch.cat([part.scales for part in quantized])
    return replace(quantized[0], codes=codes, scales=scales, zeros=zeros, factors=factors)


def to_floats(matrix: Tensor | Quantized) -> Tensor:
    if isinstance(matrix, Tensor):
        return matrix
    values, inputs = torch.empty(matrix.shape), slice(None) if matrix.order is None else matrix.order
    for start in range(0, len(matrix), _EXPANDED_AT_ONCE):
        columns = slice(start, start + _EXPANDED_AT_ONCE)
        values[columns, inputs] = matrix.expand(columns)
    return values


def _can_join(one: Quantized, other: Quantized) -> bool:
    if one.code.startswith("int") != other.code.startswith("int"):
        return False
    return one.order is other.order if one.order is None or other.order is None else torch.equal(one.order, other.order)


def _widen(matrix: Quantized) -> Quantized:
    """int8 holds every int4, and e4m3 every e2m1."""
    if matrix.code not in NIBBLE_VALUES:
        return matrix
    is_integer = matrix.code == "int4"
    table = torch.tensor(NIBBLE_VALUES[matrix.code]).to(torch.int8 if is_integer else torch.float8_e4m3fn)
    codes = table.view(torch.uint8)[unpack_nibbles(matrix.codes)[:, : matrix.depth].int()]
    return replace(matrix, code="int8" if is_integer else "e4m3", codes=codes)


def _regroup(matrix: Quantized, inputs: range, group_size: int) -> Quantized:
    """Gives scales and zeros to groups of that size among `inputs`. Each new group must lie in one old group."""
    groups = torch.arange(inputs.start, inputs.stop, group_size) // matrix.group_size
    zeros = None if matrix.zeros is None else matrix.zeros[:, groups]
    return replace(matrix, group_size=group_size, scales=matrix.scales[:, groups], zeros=zeros)


def _or_else(values: Tensor | None, shape: Sequence[int], neutral: int, dtype: torch.dtype) -> Tensor:
    return torch.full(tuple(shape), neutral, dtype=dtype) if values is None else values
