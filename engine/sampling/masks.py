"""Applying a grammar's mask to a row of logits."""

from functools import lru_cache

import numpy
import torch
from torch import Tensor

from shardstep.engine.sampling.grammars import unpack
from shardstep.engine.system.device import upload

_MAX_KEPT = 128


class TokenMasks:
    """Most masks allow nearly all tokens or nearly none, and come again and again.

    So a mask is kept as the ids that it allows or those that it bans, whichever are fewer.
    """

    def __init__(self) -> None:
        self._list_ids = lru_cache(maxsize=_MAX_KEPT)(_list_ids)

    def apply(self, row: Tensor, bits: bytes) -> None:
        ids, are_banned = self._list_ids(bits, row.shape[0], row.device)
        if are_banned:
            row.index_fill_(0, ids, -torch.inf)
        else:
            kept = row.index_select(0, ids)
            row.fill_(-torch.inf).index_copy_(0, ids, kept)


def _list_ids(bits: bytes, size: int, device: torch.device) -> tuple[Tensor, bool]:
    allowed = unpack(bits, size)
    are_banned = bool(numpy.count_nonzero(allowed) > size // 2)
    return upload(numpy.flatnonzero(~allowed if are_banned else allowed), device), are_banned
