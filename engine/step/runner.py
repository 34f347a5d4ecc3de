"""Running a plan: move pages, stage inputs, run the model, sample. Only reading the samples waits for the device."""

from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from shardstep.engine.cache.paged import PagedCache
from shardstep.engine.collectives.interface import Collectives
from shardstep.engine.core.history import History
from shardstep.engine.core.limits import Limits
from shardstep.engine.core.messages import Plan, RequestTag, Sample, Segment
from shardstep.engine.core.rule import SamplingRule
from shardstep.engine.kernels.graphs import Bucketed, Capture
from shardstep.engine.kernels.interface import AttentionLayer, Batch, Kernels, Op
from shardstep.engine.kernels.program import Program
from shardstep.engine.sampling.grammars import Grammars
from shardstep.engine.sampling.sampler import PICK_SIZE, Query, Sampler, read_samples
from shardstep.engine.spec.model import FallbackSpec, ModelSpec
from shardstep.engine.step.inputs import Inputs
from shardstep.engine.system.device import CPU, Copier, DeviceEvent, host_buffer

# More rows than this are sampled in turns, which bounds the memory for logits.
_MAX_CPU_TURN, _MAX_GPU_TURN = 96, 256

Launched = Callable[[], list[Sample]]
"""Waits for a step. Each segment gives a sample for each scored position, then its new token."""


class Model(Protocol):
    layers: list[AttentionLayer]

    def body(self, batch: Batch, cache: PagedCache) -> Iterable[Op]:
        """Called with the number of tokens."""

    def head(self, indices: Tensor, logits: Tensor) -> Iterable[Op]:
        """Called with the number of the batch's tokens, listed in `indices`, whose logits are wanted."""


@dataclass(frozen=True)
class RunnerConfig:
    overlaps: bool = False
    """Whether a step may be launched before the samples of the last have been read."""
    timeout: float = 600.0


class Runner:
    def __init__(
        self,
        model: Model,
        spec: ModelSpec | FallbackSpec,
        cache: PagedCache,
        kernels: Kernels[Any],
        group: Collectives,
        limits: Limits,
        pace: RunnerConfig,
        grammars: Grammars | None = None,
    ) -> None:
        self._cache, self._pace, self._device = cache, pace, kernels.device
        self._max_tokens = max_tokens = limits.max_batch_tokens
        self._max_turn = max_turn = min(max_tokens, _MAX_CPU_TURN if self._device == CPU else _MAX_GPU_TURN)
        self._inputs = inputs = Inputs(limits, cache.shape, spec.max_positions, max_turn, self._device)
        self.logits = group.allocate(max_turn, spec.vocab_size)
        self._last_ids = torch.zeros(max_tokens, dtype=torch.int32, device=self._device)
        feed = [self._feed_forward] if pace.overlaps else []
        self._mixed = Bucketed(Program([*feed, *model.body(inputs.batch(is_decode=False), cache)]), max_tokens)
        self._decode = Bucketed(Program([*feed, *model.body(inputs.batch(True), cache)]), inputs.max_sequences)
        self._head = Bucketed(Program(model.head(inputs.indices, self.logits)), max_turn)
        self._sampler = Sampler(self.logits, inputs, kernels, group, grammars)
        hosts = [host_buffer(self._device, max_tokens, PICK_SIZE) for _ in range(2)]
        self._picks = [(Copier(self._sampler.picks, host), host.numpy()) for host in hosts]

    def warm_up(self, capture: Capture | None) -> None:
        """Run steps of every size on padding alone. With `capture`, later steps are padded and replayed."""
        self._inputs.stage([], self._max_tokens, [])
        for program in (self._mixed, self._decode, self._head, self._sampler.program):
            program.warm_up(capture)
        DeviceEvent(self._device).wait(self._pace.timeout)

    def warm_up_briefly(self) -> None:
        """For kernels that would take each row of padding in turn: the longest prompt of one step, then one token."""
        shape = self._cache.shape
        for count in (min(self._max_tokens, self._inputs.max_length), 1):
            history, tables = History([0] * (count + 1), count + 1), array("i", [shape.num_pages])
            tables *= shape.pages_for(count)
            rule = SamplingRule(num_prompt_alternatives=0)
            all_tables = [tables] * len(shape.windows)
            segment = Segment(
                0, 0, history.token_ids[:-1], all_tables, rule, range(count), False, history, RequestTag()
            )
            self.launch(Plan([], [], [segment], []))()

    def launch(self, plan: Plan) -> Launched:
        self._cache.swap_out(plan.swaps_out)
        self._cache.swap_in(plan.swaps_in)
        self._sampler.begin_step(plan.segments)
        queries, size = _list_queries(plan.segments), self._max_turn
        turns = [self._sampler.describe(queries[start : start + size]) for start in range(0, len(queries), size)]
        if plan.segments:
            num_tokens = sum(len(segment.token_ids) for segment in plan.segments)
            body = self._decode if num_tokens == len(plan.segments) else self._mixed
            self._inputs.stage(plan.segments, body.padded(num_tokens), turns)
            body(num_tokens)
        self._picks.reverse()
        copy_picks, picks = self._picks[0]
        errors: dict[int, str | None] = {}
        for start, turn in zip(range(0, len(queries), size), turns, strict=True):
            own = slice(start, start + len(turn.rows))
            if start:
                self._inputs.stage_turn(turn)
            self._head(len(turn.rows))
            failures = self._sampler.sample(queries[own], turn)
            errors |= {start + row: error for row, error in failures.items()}
            copy_picks(len(turn.rows), start)
            if self._pace.overlaps:
                self._last_ids[own] = self._sampler.picks[: len(turn.rows), 0]
        self._cache.copy(plan.copies)
        done = DeviceEvent(self._device)

        def collect() -> list[Sample]:
            done.wait(self._pace.timeout)
            return read_samples(picks, [draw for turn in turns for draw in turn.draws], errors)

        return collect

    def _feed_forward(self, rows: int) -> None:
        """A sequence that sampled no token is about to end; any id will do for its last, unused row."""
        ids = self._inputs.token_ids[:rows]
        torch.where(ids < 0, self._last_ids.index_select(0, (~ids).clamp_(min=0)).clamp_(min=0), ids, out=ids)


def _list_queries(segments: list[Segment]) -> list[Query]:
    """The tokens of the batch whose logits are wanted, and what for."""
    queries, end = [], 0
    for segment in segments:
        for position in segment.scored:
            queries.append(Query(segment, end + position - segment.start, segment.history.token_ids[position + 1]))
        end += len(segment.token_ids)
        if segment.samples:
            queries.append(Query(segment, end - 1, None))
    return queries
