"""From logits to tokens that every rank agrees on: each row is sampled by one rank, and the results are gathered."""

import struct
from typing import Any, NamedTuple

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor
from xxhash import xxh3_64_intdigest

from shardstep.engine.collectives.interface import Collectives
from shardstep.engine.core.messages import NO_TOKEN, Sample, Segment
from shardstep.engine.core.sampling import MAX_ALTERNATIVES
from shardstep.engine.kernels.graphs import Bucketed
from shardstep.engine.kernels.interface import Draw, Kernels, SamplerBuffers
from shardstep.engine.kernels.program import Program
from shardstep.engine.sampling.adjust import Adjuster, needs_adjusting
from shardstep.engine.sampling.grammars import Grammars
from shardstep.engine.step.inputs import Inputs, LogitsBatch
from shardstep.engine.system.device import upload

PICK_SIZE = 2 * (1 + MAX_ALTERNATIVES)
_NO_CANDIDATE = "The logits are not finite, or every token is banned."


class Query(NamedTuple):
    """What is asked of one row of logits."""

    segment: Segment
    row: int
    """Of the batch."""
    given_id: int | None
    """A prompt token to score. Without one, the segment's next token is sampled."""


def uniform(seed: int, choice: int, position: int) -> float:
    """The random number in [0, 1) for one token. Keyed, not drawn from a generator, so that history cannot shift it."""
    return (xxh3_64_intdigest(struct.pack("<qqq", seed, choice, position)) >> 11) / (1 << 53)


class Sampler:
    def __init__(
        self, logits: Tensor, inputs: Inputs, kernels: Kernels[Any], group: Collectives, grammars: Grammars | None
    ) -> None:
        self._adjuster = Adjuster(grammars)
        self._rank, self._size, self._inputs = group.rank, group.size, inputs
        self.picks = picks = group.allocate(len(logits), PICK_SIZE, torch.int32)
        self._buffers = SamplerBuffers(logits, torch.empty_like(logits), inputs.draws, inputs.owners, picks)
        gather = group.gather_rows(picks, inputs.owners, range(group.rank, group.rank + 1))
        self.program = Bucketed(Program([kernels.sample(self._buffers, group.rank), *gather]), len(logits))

    def begin_step(self, segments: list[Segment]) -> None:
        if self._rank == 0:
            self._adjuster.budget.begin_step(segments)

    def describe(self, queries: list[Query]) -> LogitsBatch:
        # Users' processors and grammars run on rank 0 alone, which can tell the driver why one failed.
        owners = [0 if query.segment.rule.runs_on_host else row % self._size for row, query in enumerate(queries)]
        return LogitsBatch([query.row for query in queries], [_draw(query) for query in queries], owners)

    def sample(self, queries: list[Query], turn: LogitsBatch) -> dict[int, str | None]:
        """Fill the first rows of `picks` for a turn that has been staged. Returns the errors of `Adjuster.adjust`."""
        buffers, count, errors = self._buffers, len(queries), {}
        if rows := [row for row, draw in enumerate(turn.draws) if draw.is_adjusted and turn.owners[row] == self._rank]:
            chosen = upload(numpy.array(rows), buffers.logits.device)
            buffers.adjusted.index_copy_(0, chosen, buffers.logits.index_select(0, chosen))
            last_ids = self._inputs.token_ids[self._inputs.indices[:count]]
            errors = self._adjuster.adjust(buffers.adjusted, {row: queries[row].segment for row in rows}, last_ids)
        self.program(count)
        return errors


def read_samples(picks: NDArray[numpy.int32], draws: list[Draw], errors: dict[int, str | None]) -> list[Sample]:
    ids, logprobs, samples = picks[:, 0::2], picks.view(numpy.float32)[:, 1::2], []
    for row, token_id in enumerate(ids[: len(draws), 0].tolist()):
        if token_id == NO_TOKEN:
            samples.append(Sample(token_id, error=errors.get(row, _NO_CANDIDATE)))
        elif end := int(draws[row].num_alternatives) + 1:
            own, *others = logprobs[row, :end].tolist()
            samples.append(Sample(token_id, own, list(zip(ids[row, 1:end].tolist(), others, strict=True))))
        else:
            samples.append(Sample(token_id))
    return samples


def _draw(query: Query) -> Draw:
    segment, rule = query.segment, query.segment.rule
    if query.given_id is not None:
        return Draw(num_alternatives=rule.num_prompt_alternatives, given_id=query.given_id)
    point = uniform(rule.seed, rule.choice, segment.start + len(segment.token_ids)) if rule.temperature else 0
    is_adjusted = needs_adjusting(segment)
    return Draw(rule.temperature, rule.top_k, rule.top_p, rule.min_p, point, rule.num_alternatives, -1, is_adjusted)
