"""From groups of weights to their scales, and to their codes.

A group's result depends on that group alone, and has the same bits on any device and in any block. That is because each
step is one correctly rounded operation, and every sum is of integers that are small enough for float32 to hold exactly.
Do not divide by a Python number here: on a GPU, torch multiplies by its inverse instead.
"""

import torch
from torch import Tensor

from shardstep.engine.spec.model import IntegerCode

METHOD_VERSION = 2
"""Raise it whenever `search_int4_scales` gives other values or its groups change, since those are kept on disk."""

_PEAK = 4096  # Weights become integers up to this, so a sum of 32 products with codes is at most 2^20.
_PEAK_CODES = (6.9, 7.1, 7.7, 7.85, 8.0, 8.15, 8.3)
_PEAK_COPIES = 15


def find_int8_scales(groups: Tensor) -> Tensor:
    """`groups` is [group, weight]. With so many codes, a search would gain next to nothing."""
    return (groups.abs().amax(1) * (1 / 127)).bfloat16()


def search_int4_scales(groups: Tensor) -> Tensor:
    """The scale that leaves the least squared error in each row of [group, weight], among a few tries.

    int4 has one more code below zero than above, so a scale takes the sign that puts the group's largest weight there.
    Each try places that weight a little differently, rounds, and then fits the scale to those codes by least squares.
    The largest weight counts many times over, because models depend on such weights far more than their size suggests.
    """
    weights = groups.T.clone(memory_format=torch.contiguous_format)  # torch is quickest along a long last axis.
    lowest, highest = weights.amin(0), weights.amax(0)
    unit = torch.where(highest > -lowest, -highest, -lowest) * (1 / _PEAK)
    weights.div_(torch.where(unit == 0, 1, unit)).round_()
    codes, products = torch.empty_like(weights), torch.empty_like(weights)
    best_scales, best_gains = torch.ones_like(unit), torch.zeros_like(unit)
    for peak_code in _PEAK_CODES:
        torch.mul(weights, peak_code / _PEAK, out=codes).round_().clamp_(-8, 7)
        overlap = torch.mul(weights, codes, out=products).sum(0) + _PEAK_COPIES * _PEAK * round(peak_code)
        scales = overlap / (codes.mul_(codes).sum(0) + _PEAK_COPIES * round(peak_code) ** 2)
        gains = overlap * scales  # The squared error is that of the weights themselves, less this.
        best_scales, best_gains = torch.where(gains > best_gains, scales, best_scales), torch.fmax(gains, best_gains)
    return (best_scales * unit).bfloat16()


def round_to_codes(groups: Tensor, scales: Tensor, code: IntegerCode) -> Tensor:
    """The nearest codes, as [group, byte] in the form of `Quantized.codes`."""
    codes = (groups / scales.float()[:, None]).nan_to_num_(0, 0, 0).round_()
    if code == "int8":
        return codes.clamp_(-127, 127).to(torch.int8).view(torch.uint8)
    pairs = codes.clamp_(-8, 7).add_(8).to(torch.uint8).view(torch.int16)
    return (pairs | pairs >> 4).to(torch.uint8)
