"""From logits to tokens that every rank agrees on: each row is sampled by one rank, and the results are gathered."""

import struct
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from shardstep.engine.collectives.interface import Collectives
from shardstep.engine.core.messages import MAX_ALTERNATIVES, NO_TOKEN, Sample, SamplingRule
from shardstep.engine.kernels.interface import Draw, Kernels, Op


def uniform(seed: int, position: int) -> float:
    """The random number in [0, 1) for one token. Keyed, not drawn from a generator, so that history cannot shift it."""
    return (xxh3_64_intdigest(struct.pack("<Qq", seed, position)) >> 11) / (1 << 53)


class Sampler:
    def __init__(self, group: Collectives, max_rows: int) -> None:
        self._group = group
        self._draws = torch.empty(max_rows, len(Draw._fields), dtype=torch.float64)
        self._picks = group.allocate(max_rows, 2 * (1 + MAX_ALTERNATIVES), torch.int32)
        self._draw_rows = self._draws.numpy()
        self._ids = self._picks.numpy()[:, 0::2]
        self._logprobs = self._picks.numpy().view(numpy.float32)[:, 1::2]

    def ops(self, kernels: Kernels[Any], logits: Tensor) -> Iterator[Op]:
        rank, size = self._group.rank, self._group.size
        yield kernels.sample(logits, self._draws, self._picks, rank, size)
        yield from self._group.gather_rows(self._picks, torch.arange(len(logits)) % size, range(rank, rank + 1))

    def stage(self, rules: list[SamplingRule], positions: list[int]) -> None:
        """Describe the rows to sample; each new token will stand at its position."""
        self._draw_rows[: len(rules)] = [
            Draw(r.temperature, r.top_k, r.top_p, r.min_p, uniform(r.seed, position), r.num_alternatives)
            for r, position in zip(rules, positions, strict=True)
        ]

    def collect(self, rules: list[SamplingRule]) -> Iterator[Sample]:
        for row, token_id in enumerate(self._ids[: len(rules), 0].tolist()):
            end = rules[row].num_alternatives + 1
            if not end or token_id == NO_TOKEN:
                yield Sample(token_id)
            else:
                own, *others = self._logprobs[row, :end].tolist()
                yield Sample(token_id, own, list(zip(self._ids[row, 1:end].tolist(), others, strict=True)))
