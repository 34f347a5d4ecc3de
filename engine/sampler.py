"""From logits to tokens that every rank agrees on: each row is sampled by one rank, and the results are gathered."""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from shardstep.engine.adjust import adjust, needs_adjusting
from shardstep.engine.collectives.interface import Collectives
from shardstep.engine.core.messages import MAX_ALTERNATIVES, NO_TOKEN, Sample, Segment
from shardstep.engine.kernels.interface import Draw, Kernels, SamplerBuffers
from shardstep.engine.kernels.native.library import Program

_NO_CANDIDATE = "The logits are not finite, or every token is banned."


class Query(NamedTuple):
    """What is asked of one row of logits."""

    segment: Segment
    given_id: int | None
    """A prompt token to score. Without one, the segment's next token is sampled."""


def uniform(seed: int, choice: int, position: int) -> float:
    """The random number in [0, 1) for one token. Keyed, not drawn from a generator, so that history cannot shift it."""
    return (xxh3_64_intdigest(struct.pack("<qqq", seed, choice, position)) >> 11) / (1 << 53)


class Sampler:
    def __init__(self, logits: Tensor, kernels: Kernels[Any], group: Collectives) -> None:
        rows, self._rank, self._size = len(logits), group.rank, group.size
        buffers = SamplerBuffers(
            logits=logits,
            adjusted=torch.empty_like(logits),
            draws=torch.empty(rows, len(Draw._fields), dtype=torch.float64),
            owners=torch.empty(rows, dtype=torch.int32),
            picks=group.allocate(rows, 2 * (1 + MAX_ALTERNATIVES), torch.int32),
        )
        gather = group.gather_rows(buffers.picks, buffers.owners, range(group.rank, group.rank + 1))
        self._program = Program([kernels.sample(buffers, group.rank), *gather])
        self._logits, self._adjusted = logits.numpy(), buffers.adjusted.numpy()
        self._draws, self._owners = buffers.draws.numpy(), buffers.owners.numpy()
        self._ids = buffers.picks.numpy()[:, 0::2]
        self._logprobs = buffers.picks.numpy().view(numpy.float32)[:, 1::2]

    def sample(self, queries: list[Query]) -> Iterator[Sample]:
        """Answer a query for each of the first rows of the logits."""
        draws = [_draw(query) for query in queries]
        # Users' processors run on rank 0 alone, which can tell the driver why one failed.
        owners = [0 if query.segment.rule.processors else row % self._size for row, query in enumerate(queries)]
        self._draws[: len(queries)], self._owners[: len(queries)] = draws, owners
        errors = {}
        if rows := [row for row, draw in enumerate(draws) if draw.is_adjusted and owners[row] == self._rank]:
            self._adjusted[rows] = self._logits[rows]
            errors = adjust(self._adjusted, {row: queries[row].segment for row in rows})
        self._program(len(queries))
        for row, token_id in enumerate(self._ids[: len(queries), 0].tolist()):
            if token_id == NO_TOKEN:
                yield Sample(token_id, error=errors.get(row, _NO_CANDIDATE))
            elif end := int(draws[row].num_alternatives) + 1:
                own, *others = self._logprobs[row, :end].tolist()
                yield Sample(token_id, own, list(zip(self._ids[row, 1:end].tolist(), others, strict=True)))
            else:
                yield Sample(token_id)


def _draw(query: Query) -> Draw:
    segment, rule = query.segment, query.segment.rule
    if query.given_id is not None:
        return Draw(num_alternatives=rule.num_prompt_alternatives, given_id=query.given_id)
    point = uniform(rule.seed, rule.choice, segment.start + len(segment.token_ids)) if rule.temperature else 0
    is_adjusted = needs_adjusting(segment)
    return Draw(rule.temperature, rule.top_k, rule.top_p, rule.min_p, point, rule.num_alternatives, -1, is_adjusted)
