"""Running a plan: move pages, stage inputs, run the model, sample. Only reading the samples waits for the device."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from shardstep.engine.cache.paged import PagedCache
from shardstep.engine.collectives.interface import Collectives
from shardstep.engine.core.history import History
from shardstep.engine.core.limits import Limits
from shardstep.engine.core.messages import NO_STATE, Plan, RequestTag, Sample, Segment, StateUse
from shardstep.engine.core.rule import SamplingRule
from shardstep.engine.kernels.graphs import BucketedProgram, Capture
from shardstep.engine.kernels.interface import AttentionLayer, Batch, DeltaLayer, Kernels, Op
from shardstep.engine.kernels.program import Program
from shardstep.engine.model.adapters import AdapterSlots, Adapting
from shardstep.engine.model.decoder import Decoder
from shardstep.engine.sampling.grammars import Grammars
from shardstep.engine.sampling.sampler import PICK_SIZE, LogitsRow, Sampler, read_samples
from shardstep.engine.spec.model import FallbackSpec, ModelSpec
from shardstep.engine.spec.sharding import Split
from shardstep.engine.step.inputs import StepInputs
from shardstep.engine.system.device import CPU, Copier, DeviceEvent, host_buffer

# A step that wants more rows of logits than this computes them in several batches, which bounds their memory.
_MAX_CPU_LOGITS_ROWS, _MAX_GPU_LOGITS_ROWS = 96, 256

Launched = Callable[[], list[Sample]]
"""A function that waits for a step. It returns each segment's scored prompt tokens, then its new tokens."""


class PagedModel(Protocol):
    vocabulary: Split
    """The token ids whose logits each rank computes."""

    @property
    def layers(self) -> Sequence[AttentionLayer | DeltaLayer]: ...

    def body(self, batch: Batch, cache: PagedCache) -> Iterable[Op]:
        """The ops that every token goes through. They are called with the number of tokens."""

    def head(self, indices: Tensor, logits: Tensor) -> Iterable[Op]:
        """The ops that compute this rank's logits of the tokens at `indices`. They are called with their number."""


class Drafter(Protocol):
    """All ranks call it alike, and it leaves the same drafts on each."""

    def draft(self, plan: Plan) -> None:
        """Before a step runs, replace the `drafts` of any segments, within their `draft_room`."""

    def observe(self, plan: Plan) -> None:
        """Called when the step's tokens have been through the model."""


@dataclass(frozen=True)
class RunnerConfig:
    overlaps: bool = False
    """Whether a step may be launched before the samples of the last have been read."""
    timeout: float = 600.0
    uses_candidates: bool = False
    """Whether the ranks may exchange their best few logits in place of all, which is not exact."""


class _Programs(NamedTuple):
    mixed: BucketedProgram
    decode: BucketedProgram
    head: BucketedProgram


class ModelRunner:
    def __init__(
        self,
        model: PagedModel,
        spec: ModelSpec | FallbackSpec,
        cache: PagedCache,
        kernels: Kernels[Any],
        collectives: Collectives,
        limits: Limits,
        config: RunnerConfig,
        grammars: Grammars | None = None,
        drafter: Drafter | None = None,
    ) -> None:
        self._drafter = drafter
        self._cache, self._config, self._device = cache, config, kernels.device
        self._max_tokens = max_tokens = limits.max_batch_tokens
        max_logits_rows = min(max_tokens, _MAX_CPU_LOGITS_ROWS if self._device == CPU else _MAX_GPU_LOGITS_ROWS)
        self._max_logits_rows = max_logits_rows
        self._inputs = inputs = StepInputs(limits, cache.shape, spec.max_positions, max_logits_rows, self._device)
        self._last_ids = torch.zeros(max_tokens, dtype=torch.int32, device=self._device)
        self._sampler = Sampler(
            model.vocabulary, inputs.for_sampler, kernels, collectives, grammars, config.uses_candidates
        )
        self._plain = self._bind(model.body, model.head)
        self._adapted: tuple[Adapting[Any], _Programs] | None = None
        self.adapter_shape: dict[int, int] = {}
        """That of the slots as they were when ops were bound to them."""
        hosts = [host_buffer(self._device, max_tokens, PICK_SIZE) for _ in range(2)]
        self._picks = [(Copier(self._sampler.picks, host), host.numpy()) for host in hosts]

    @property
    def num_step_sizes(self) -> int:
        """How many graphs of the whole model `warm_up` captures."""
        return len(self._plain.mixed.sizes) + len(self._plain.decode.sizes)

    def warm_up(self, capture: Capture | None, only_largest: bool = False) -> None:
        """Run steps of every size on padding alone. With `capture`, later steps are padded and replayed."""
        self._inputs.stage([], self._max_tokens, [])
        for program in (*self._plain, *self._sampler.programs):
            if only_largest:
                program(program.sizes[-1])
            else:
                program.warm_up(capture)
        DeviceEvent(self._device).wait(self._config.timeout)

    def bind_adapters(self, decoder: Decoder[Any], slots: AdapterSlots[Any], capture: Capture | None) -> None:
        """Steps with adapters get programs of their own, so that the others lose nothing. No step may be under way."""
        adapting = Adapting(slots, torch.zeros(self._max_tokens, 1, dtype=torch.int32, device=self._device))
        programs = self._bind(partial(decoder.body, adapting=adapting), partial(decoder.head, adapting=adapting))
        self._adapted, self.adapter_shape = (adapting, programs), slots.shape
        if capture:
            self._inputs.stage([], self._max_tokens, [])
            for program in programs:
                program.warm_up(capture)

    def warm_up_briefly(self) -> None:
        """Run the longest prompt that fits in a step, then a single token.

        This replaces `warm_up` for kernels that loop over sequences, because every row of padding counts as a sequence.
        """
        shape = self._cache.shape
        for count in (min(self._max_tokens, self._inputs.max_length), 1):
            history, tables = History([0] * (count + 1), count + 1), array("i", [shape.num_pages])
            tables *= shape.pages_for(count)
            rule = SamplingRule(num_prompt_alternatives=0)
            all_tables = [tables] * len(shape.windows)
            token_ids, states = history.token_ids[:-1], StateUse(NO_STATE, {count - 1: 0})
            segment = Segment(0, 0, token_ids, all_tables, rule, range(count), False, history, RequestTag(), states)
            self.launch(Plan(segments=[segment]))()

    def launch(self, plan: Plan) -> Launched:
        """Queue the step's work on the device, and return without waiting for it."""
        self._cache.swap(plan)
        self._sampler.begin_step(plan.segments)
        if self._drafter:
            self._drafter.draft(plan)
        wanted, size = _list_logits_rows(plan.segments), self._max_logits_rows
        batches = [self._sampler.describe(wanted[start : start + size]) for start in range(0, len(wanted), size)]
        programs = self._plain
        if plan.segments:
            staged = self._with_drafts(plan.segments, wanted) if plan.is_awaited else plan.segments
            num_tokens = sum(len(segment.token_ids) for segment in staged)
            if self._adapted and any(segment.rule.adapter_number for segment in staged):
                adapting, programs = self._adapted
                adapting.slots.stage(staged, adapting.rows)
            body = programs.decode if num_tokens == len(staged) else programs.mixed
            self._inputs.stage(staged, body.padded(num_tokens), batches)
            body(num_tokens)
            if self._drafter:
                self._drafter.observe(plan)
        self._picks.reverse()
        copy_picks, picks = self._picks[0]
        errors: dict[int, str | None] = {}
        for start, batch in zip(range(0, len(wanted), size), batches, strict=True):
            own = slice(start, start + len(batch.rows))
            if start:
                self._inputs.stage_logits_batch(batch)
            programs.head(len(batch.rows))
            failures = self._sampler.sample(wanted[own], batch)
            errors |= {start + row: error for row, error in failures.items()}
            copy_picks(len(batch.rows), start)
            if self._config.overlaps:
                self._last_ids[own] = self._sampler.picks[: len(batch.rows), 0]
        self._cache.copy(plan.copies)
        done = DeviceEvent(self._device)

        def collect() -> list[Sample]:
            done.wait(self._config.timeout)
            return read_samples(picks, [draw for batch in batches for draw in batch.draws], errors)

        return collect

    def _bind(
        self, body: Callable[[Batch, PagedCache], Iterable[Op]], head: Callable[[Tensor, Tensor], Iterable[Op]]
    ) -> _Programs:
        inputs, sampler, feed = (
            self._inputs,
            self._sampler,
            [self._fill_in_sampled_ids] if self._config.overlaps else [],
        )
        mixed, decode = (Program([*feed, *body(inputs.batch(is_decode), self._cache)]) for is_decode in (False, True))
        return _Programs(
            BucketedProgram(mixed, self._max_tokens),
            BucketedProgram(decode, inputs.max_sequences),
            BucketedProgram(
                Program([*head(inputs.indices, sampler.own_logits), *sampler.after_head]), self._max_logits_rows
            ),
        )

    def _with_drafts(self, segments: list[Segment], wanted: list[LogitsRow]) -> list[Segment]:
        """The segments as the model gets them.

        On a GPU a draft goes as a sequence of its own where it can, since only those have their keys split among cores.
        """
        is_decode = all(segment.is_decode and not segment.states for segment in segments)
        if self._device != CPU and is_decode and len(wanted) <= self._inputs.max_sequences:
            return [row.segment for row in wanted]
        return [each._replace(token_ids=each.token_ids + array("i", each.drafts)) for each in segments]

    def _fill_in_sampled_ids(self, rows: int) -> None:
        """With overlap, the host does not know the last step's tokens yet, so the device fills them in.

        A sequence that sampled no token is about to end, and gets token 0 for its last, unused row.
        """
        ids = self._inputs.token_ids[:rows]
        torch.where(ids < 0, self._last_ids.index_select(0, (~ids).clamp_(min=0)).clamp_(min=0), ids, out=ids)


def _list_logits_rows(segments: list[Segment]) -> list[LogitsRow]:
    """The tokens of the batch whose logits are wanted, and what for."""
    wanted, end = [], 0
    for segment in segments:
        for position in segment.scored:
            wanted.append(LogitsRow(segment, end + position - segment.start, segment.history.token_ids[position + 1]))
        end += len(segment.token_ids)
        if segment.samples:
            wanted.append(LogitsRow(segment._replace(drafts=()) if segment.drafts else segment, end - 1, None))
        for count, draft in enumerate(segment.drafts, 1):
            own = segment._replace(
                start=segment.start + count, token_ids=array("i", [draft]), drafts=segment.drafts[:count]
            )
            wanted.append(LogitsRow(own, end, None))
            end += 1
    return wanted
