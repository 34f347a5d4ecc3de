"""From logits to tokens that every rank agrees on: each row is sampled by one rank, and the results are gathered."""

import math
import struct
from dataclasses import replace
from typing import Any, NamedTuple

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor
from xxhash import xxh3_64_intdigest

from shardstep.engine.collectives.interface import Collectives
from shardstep.engine.core.messages import NO_TOKEN, Sample, Segment
from shardstep.engine.core.sampling import MAX_ALTERNATIVES
from shardstep.engine.kernels.graphs import BucketedProgram
from shardstep.engine.kernels.interface import Draw, Kernels, SamplerBuffers
from shardstep.engine.kernels.program import Program
from shardstep.engine.sampling.adjust import LogitsAdjuster, needs_own_scores
from shardstep.engine.sampling.candidates import CandidateSampler
from shardstep.engine.sampling.grammars import Grammars
from shardstep.engine.spec.sharding import Split

# A row of picks is int32 pairs of a token id and the bits of its logprob: the token, then the alternatives.
PICK_SIZE = 2 * (1 + MAX_ALTERNATIVES)
_NO_CANDIDATE = "The logits are not finite, or every token is banned."


class LogitsRow(NamedTuple):
    """A token of the step whose logits are wanted."""

    segment: Segment
    """For the row of a draft, it has just that token, and its `drafts` are those up to and with that one."""
    row: int
    """The token's index among the step's tokens."""
    given_id: int | None
    """A prompt token to score. Without one, the segment's next token is sampled."""


class LogitsBatch(NamedTuple):
    """The rows whose logits are computed and sampled together. A step with many such rows has several batches."""

    rows: list[int]
    draws: list[Draw]
    sampling_ranks: list[int]


class SamplerInputs(NamedTuple):
    """Buffers on the device. The step's token ids, then the fields of the `LogitsBatch` that is being sampled."""

    token_ids: Tensor
    indices: Tensor
    draws: Tensor
    sampling_ranks: Tensor


def uniform(seed: int, choice: int, position: int) -> float:
    """The random number in [0, 1) for one token.

    It is a hash and not a generator's next value, so that batching, preemption and restarts cannot change it.
    """
    return (xxh3_64_intdigest(struct.pack("<qqq", seed, choice, position)) >> 11) / (1 << 53)


class Sampler:
    """The LM head writes this rank's part of the vocabulary to `own_logits`, and then runs `after_head`.

    With `uses_candidates`, whole logits are gathered only for a batch in which some row needs them.
    """

    def __init__(
        self,
        vocabulary: Split,
        inputs: SamplerInputs,
        kernels: Kernels[Any],
        collectives: Collectives,
        grammars: Grammars | None,
        uses_candidates: bool,
    ) -> None:
        self._adjuster = LogitsAdjuster(grammars)
        self._rank, self._size, self._inputs = collectives.rank, collectives.size, inputs
        num_rows = len(inputs.indices)
        logits = collectives.allocate(num_rows, vocabulary[-1].stop)
        self.picks = picks = collectives.allocate(num_rows, PICK_SIZE, torch.int32)
        self._buffers = SamplerBuffers(logits, torch.empty_like(logits), inputs.draws, inputs.sampling_ranks, picks)
        gather_picks = collectives.gather_rows(picks, inputs.sampling_ranks, range(self._rank, self._rank + 1))
        self._sample_whole = BucketedProgram(
            Program([kernels.sample(self._buffers, self._rank), *gather_picks]), num_rows
        )
        self.programs = [self._sample_whole]
        own = logits.new_empty(num_rows, len(vocabulary[self._rank])) if uses_candidates else None
        self.own_logits, self.after_head = collectives.gather_columns(logits, vocabulary, own)
        self._candidates = None
        if own is not None:
            self._candidates = CandidateSampler(replace(self._buffers, logits=own), vocabulary, kernels, collectives)
            self._sample_candidates = BucketedProgram(self._candidates, num_rows)
            self._gather_logits, self.after_head = BucketedProgram(Program(self.after_head), num_rows), []
            self.programs += [self._sample_candidates, self._gather_logits]

    def begin_step(self, segments: list[Segment]) -> None:
        if self._rank == 0:
            self._adjuster.budget.begin_step(segments)

    def describe(self, wanted_rows: list[LogitsRow]) -> LogitsBatch:
        # Users' processors and grammars run on rank 0 alone, which can tell the driver why one failed.
        sampling_ranks = [
            0 if wanted.segment.rule.runs_on_host else row % self._size for row, wanted in enumerate(wanted_rows)
        ]
        return LogitsBatch(
            [wanted.row for wanted in wanted_rows], [_draw(wanted) for wanted in wanted_rows], sampling_ranks
        )

    def sample(self, wanted_rows: list[LogitsRow], batch: LogitsBatch) -> dict[int, str | None]:
        """Fill the first rows of `picks`. The batch must have been staged. Returns the errors of `LogitsAdjuster`."""
        buffers, count, errors = self._buffers, len(wanted_rows), {}
        segments = {
            row: wanted.segment
            for row, (wanted, draw) in enumerate(zip(wanted_rows, batch.draws, strict=True))
            if draw.is_adjusted or (wanted.given_id is None and wanted.segment.rule.runs_on_host)
        }
        if self._candidates:
            if not segments and all(map(self._candidates.can_sample, batch.draws)):
                self._sample_candidates(count)
                return {}
            self._gather_logits(count)
        if segments := {row: each for row, each in segments.items() if batch.sampling_ranks[row] == self._rank}:
            last_ids = self._inputs.token_ids[self._inputs.indices[:count]]
            errors = self._adjuster.adjust(buffers.logits, buffers.adjusted, segments, last_ids)
        self._sample_whole(count)
        return errors


def read_samples(picks: NDArray[numpy.int32], draws: list[Draw], errors: dict[int, str | None]) -> list[Sample]:
    ids, logprobs, samples = picks[:, 0::2], picks.view(numpy.float32)[:, 1::2], []
    for row, token_id in enumerate(ids[: len(draws), 0].tolist()):
        if token_id == NO_TOKEN:
            samples.append(Sample(token_id, error=errors.get(row, _NO_CANDIDATE)))
        elif end := int(draws[row].num_alternatives) + 1:
            own, *others = logprobs[row, :end].tolist()
            sample = Sample(token_id, own, list(zip(ids[row, 1:end].tolist(), others, strict=True)))
            samples.append(_as_processed(sample, draws[row]) if draws[row].is_processed else sample)
        else:
            samples.append(Sample(token_id))
    return samples


def _as_processed(sample: Sample, draw: Draw) -> Sample:
    """A greedy draw is certain of its token, and a token that cannot be drawn is no alternative."""
    if not draw.temperature:
        return Sample(sample.token_id, 0.0, [(sample.token_id, 0.0)] if sample.alternatives else [])
    return sample._replace(alternatives=[pair for pair in sample.alternatives if pair[1] > -math.inf])


def _draw(wanted: LogitsRow) -> Draw:
    segment, rule = wanted.segment, wanted.segment.rule
    if wanted.given_id is not None:
        return Draw(num_alternatives=rule.num_prompt_alternatives, given_id=wanted.given_id)
    position = segment.start + len(segment.token_ids) + segment.draw_offset
    point = uniform(rule.seed, rule.choice, position) if rule.temperature else 0
    switches = needs_own_scores(segment), rule.processes_logprobs and rule.num_alternatives >= 0
    return Draw(rule.temperature, rule.top_k, rule.top_p, rule.min_p, point, rule.num_alternatives, -1, *switches)
