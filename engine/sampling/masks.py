"""Applying a grammar's mask to a row of logits."""

from functools import lru_cache

import numpy
import torch
from torch import Tensor

from shardstep.engine.sampling.grammars import unpack
from shardstep.engine.system.device import upload

_MAX_KEPT = 64


class TokenMasks:
    """Most masks are those of free text or of a string, and come again and again. So the last few are kept.

    A mask is kept as a row of plus and minus infinity. A minimum with that is much quicker than `masked_fill_`.
    """

    def __init__(self) -> None:
        self._ceiling = lru_cache(maxsize=_MAX_KEPT)(_make_ceiling)

    def apply(self, row: Tensor, bits: bytes, out: Tensor) -> None:
        torch.minimum(row, self._ceiling(bits, row.shape[0], row.device), out=out)


def _make_ceiling(bits: bytes, size: int, device: torch.device) -> Tensor:
    return (upload(unpack(bits, size).view(numpy.uint8), device) - 0.5).mul_(torch.inf)
