"""Drafting with a small model of its own, or with the main model's MTP layer.

A round first computes the tokens that the model has not seen yet, which gives one draft, and then goes on a token at a
time while the next seems worth its time. It samples with the request's own draws, so it often agrees with the main
model at any temperature.

An MTP layer takes the main model's output at a position together with the token after it. So it runs one position
behind, and can follow a sequence only from where the main model's outputs were kept.
"""

import math
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from shardstep.engine.core.limits import Speculation
from shardstep.engine.core.messages import NO_STATE, NO_TOKEN, Plan, Sample, Segment, StateUse
from shardstep.engine.core.rule import SamplingRule
from shardstep.engine.drafting.cache import CONFIDENCES, MAX_SEQUENCES, DraftCache, Track
from shardstep.engine.step.runner import ModelRunner

_RETRY_STEPS = 32  # A sequence whose drafts have failed gets another try this often.
_MAX_WAITING_OUTPUTS = 32


class MtpBuffers(NamedTuple):
    """All are [row of a step][hidden size]."""

    main_output: Tensor
    input: Tensor
    output: Tensor


@dataclass
class _Round:
    """One sequence's drafts in the making."""

    segment: Segment
    track: Track
    drafts: list[int] = field(default_factory=list)
    chance: float = 1.0
    """That all of them are accepted."""


class _Run(NamedTuple):
    """Tokens for one step of the drafting model."""

    round: _Round
    start: int
    token_ids: Sequence[int]
    hidden: Tensor | None
    samples: bool


class ModelDrafter:
    def __init__(
        self,
        runner: ModelRunner,
        cache: DraftCache,
        settings: Speculation,
        step_cost: float,
        limits: tuple[int, int, int],
        mtp: MtpBuffers | None = None,
    ) -> None:
        """`step_cost` is a share of the main model's step.

        `limits` are the tokens of the runner's step, its model's context, and the size of the main vocabulary.
        """
        self.runner, self._cache, self._settings, self._step_cost, self._mtp = runner, cache, settings, step_cost, mtp
        self._max_tokens, self._max_length, self._vocab_size = limits

    def draft(self, plan: Plan, wanted: list[Segment]) -> dict[int, list[int]]:
        """Returns drafts for some of the wanted segments, by sequence id."""
        self._cache.begin_step()
        least = plan.least_chance + self._step_cost / len(wanted) if wanted else 1.0
        tracks = {each.sequence_id: self._cache.find(each.sequence_id) for each in plan.segments}
        rounds = [each for segment in wanted if (each := self._begin_round(segment, least))]
        runs = self._catch_up(rounds, drafts=True)
        if self._mtp:
            started = {each.segment.sequence_id for each in rounds}
            waiting = [
                _Round(each, track)
                for each in plan.segments
                if (track := tracks[each.sequence_id]) and each.sequence_id not in started
                if track.hidden is not None and len(track.hidden) >= _MAX_WAITING_OUTPUTS
            ]
            self._step(self._catch_up(waiting, drafts=False))
        while runs:
            sampled = [(run, sample, hidden) for run, sample, hidden in self._step(runs) if run.samples]
            runs = [
                _Run(run.round, run.start + len(run.token_ids), [sample.token_id], hidden, samples=True)
                for run, sample, hidden in sampled
                if self._take(run.round, sample, plan.least_chance)
                and run.round.chance * run.round.track.overall[0] >= least
            ]
        return {each.segment.sequence_id: each.drafts for each in rounds}

    def observe(self, plan: Plan) -> None:
        """Keep the main model's outputs for an MTP layer, unless the pool is too busy for drafts to pay."""
        if (
            not self._mtp
            or self._settings.least_chance(len(plan.segments)) + self._step_cost / len(plan.segments) > 0.8
        ):
            return
        end = 0
        for segment in plan.segments:
            start, end = end, end + len(segment.token_ids) + len(segment.drafts)
            if segment.rule.processors or not (track := self._cache.open(segment.sequence_id, segment.history)):
                continue
            kept = self._kept_outputs(track, segment.start)
            if kept is None or not self._cache.reserve(track, segment.start + end - start):
                track.origin = track.length = segment.start
                kept = self._mtp.main_output[:0]
            if len(kept) + end - start > 2 * self._max_tokens:  # It would never catch up, so it follows only the end.
                track.origin = track.length = segment.start + max(end - start - self._max_tokens, 0)
                kept, start = kept[:0], max(start, end - self._max_tokens)
            track.hidden = torch.cat([kept, self._mtp.main_output[start:end]])

    def _kept_outputs(self, track: Track, end: int) -> Tensor | None:
        """Those from its length up to `end`, or None if any is missing. Later ones were of rejected drafts."""
        if track.hidden is None or not track.length <= end <= track.length + len(track.hidden):
            return None
        return track.hidden[: end - track.length]

    def _begin_round(self, segment: Segment, least: float) -> _Round | None:
        cache, token_ids = self._cache, segment.history.token_ids
        track = cache.find(segment.sequence_id) if self._mtp else cache.open(segment.sequence_id, segment.history)
        if track is None or len(token_ids) + segment.draft_room > self._max_length:
            return None
        for position, draft, kind in track.guesses:
            if position >= len(token_ids):
                break
            track.odds.record(kind, is_right := token_ids[position] == draft)
            track.overall.record(0, is_right)
            if not is_right:
                break
        track.guesses.clear()
        track.num_idle = (track.num_idle + 1) % _RETRY_STEPS if track.overall[0] < least else 0
        if track.num_idle:
            return None
        if not self._mtp and not track.length:
            cache.inherit(track)
        return _Round(segment, track)

    def _catch_up(self, rounds: list[_Round], drafts: bool) -> list[_Run]:
        """As many of the known tokens as one step takes. A sequence gets drafts once it has no more left."""
        runs, room, shift = [], self._max_tokens, 1 if self._mtp else 0
        for each in rounds[:MAX_SEQUENCES]:
            track, token_ids = each.track, each.track.history.token_ids
            end = min(len(token_ids) - 1, each.segment.start) if self._mtp else len(token_ids)
            start, hidden = track.length, self._kept_outputs(track, end)
            count = min(end - start, room)
            if count <= 0 or (self._mtp and hidden is None):
                continue
            if not self._cache.reserve(track, end + each.segment.draft_room):
                continue
            own = token_ids[start + shift : start + shift + count]
            runs.append(
                _Run(each, start, own, None if hidden is None else hidden[:count], drafts and start + count == end)
            )
            track.length, track.hidden = start + count, None if hidden is None else hidden[count:]
            room -= count
        return runs

    def _step(self, runs: list[_Run]) -> list[tuple[_Run, Sample, Tensor | None]]:
        """Returns each run that samples, with its token and, for MTP, its last output."""
        if not runs:
            return []
        if self._mtp:
            hidden = torch.cat([run.hidden for run in runs if run.hidden is not None])
            self._mtp.input[: len(hidden)] = hidden
        samples = iter(self.runner.launch(Plan(segments=[self._describe(run) for run in runs]))())
        results, end = [], 0
        for run in runs:
            end += len(run.token_ids)
            if run.samples:
                results.append((run, next(samples), self._mtp.output[end - 1 : end] if self._mtp else None))
        return results

    def _describe(self, run: _Run) -> Segment:
        own, track, states = run.round.segment, run.round.track, None
        if track.slots:
            known, drafted = track.slots
            source = NO_STATE if not run.start else drafted if run.start > track.length else known
            states = StateUse(source, {len(run.token_ids) - 1: known if run.start < track.length else drafted})
        draws = {name: getattr(own.rule, name) for name in ("temperature", "seed", "choice", "top_k", "top_p", "min_p")}
        return own._replace(
            start=run.start - track.origin,
            token_ids=array("i", run.token_ids),
            tables=track.tables,
            rule=SamplingRule(num_alternatives=0, **draws),
            scored=range(0),
            samples=run.samples,
            states=states,
            drafts=(),
            draft_room=0,
            draw_offset=track.origin + 1 if self._mtp else 0,
        )

    def _take(self, own: _Round, sample: Sample, least_chance: float) -> bool:
        """Add the token to the drafts, if it is the first or is likely enough. Returns whether more may follow."""
        if sample.token_id == NO_TOKEN or sample.token_id >= self._vocab_size or sample.logprob is None:
            return False
        kind = bisect_left(CONFIDENCES, math.exp(sample.logprob))
        own.track.guesses.append((len(own.track.history.token_ids) + len(own.drafts), sample.token_id, kind))
        own.chance *= own.track.odds[kind]
        if own.drafts and own.chance < least_chance:
            return False
        own.drafts.append(sample.token_id)
        return len(own.drafts) < own.segment.draft_room
