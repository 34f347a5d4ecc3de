"""Continuous batching over a paged cache.

A sequence has known tokens and a count of computed ones. A step lets the counts catch up, within a token budget and
the free pages. Chunked prefill, decode, prefix hits, forks and preemption are all that one idea: a hit or a fork starts
the count above zero, and a preemption sets it back to zero, unless the pages are swapped out.

Every rank runs its own copy, so the state is a function of the limits, the ordered commands and the sampled tokens
alone. There is no clock here, no randomness and no iteration over a set. `digest` sums up all that was decided.

`plan` books a step as if it had run, and `commit` only fills in the tokens it sampled. So one more step can be planned
before a commit. That is safe because every plan is executed, in order: a page that is freed, or published, while a
step is yet to write it, is reused or read only by that step or a later one.

Pages go to the sequence that has run longest, preemption takes from the one admitted last, and the driver admits
nothing that is larger than the whole cache. So the oldest sequence is never preempted, and there is no livelock.
"""

from array import array
from collections import OrderedDict
from dataclasses import dataclass
from itertools import chain, islice

from xxhash import xxh3_64

from shardstep.engine.core.limits import CacheShape, Limits
from shardstep.engine.core.messages import Admit, Command, Load, Output, Plan, Report, Sample, Scored, Segment, Started
from shardstep.engine.core.queue import WaitingQueue
from shardstep.engine.core.sequence import Sequence
from shardstep.engine.core.tables import PageTables

_GRAMMAR_SECONDS = 0.05  # Of compiling in one step, if it has more than one grammar.


@dataclass
class _Draft:
    """A plan in the making."""

    plan: Plan
    tokens_left: int
    num_samples: int = 0
    has_preempted: bool = False


class Scheduler:
    def __init__(self, limits: Limits, shape: CacheShape) -> None:
        self._limits = limits
        self._shape = shape
        self._tables = PageTables(shape, limits.prefix_cache)
        self._sequences: dict[int, Sequence] = {}
        self._running: dict[int, Sequence] = {}  # In order of admission.
        self._waiting = WaitingQueue()
        self._held: OrderedDict[int, Sequence] = OrderedDict()
        self._num_held_pages = 0  # A shared page counts once for each holder.
        self._started: list[Started] = []
        self._num_steps = self._num_preemptions = self._num_swaps = 0
        self._digest = xxh3_64()

    @property
    def digest(self) -> int:
        """63 bits that are equal on two ranks if they have planned and committed the same steps."""
        return self._digest.intdigest() >> 1

    @property
    def is_idle(self) -> bool:
        return not self._sequences

    @property
    def load(self) -> Load:
        return Load(len(self._running), self._tables.pool.num_in_use, self._num_preemptions, self._num_swaps)

    def apply(self, command: Command) -> None:
        if isinstance(command, Admit):
            choices = [Sequence(command, choice, len(self._shape.windows)) for choice in range(command.num_choices)]
            self._sequences.update((sequence.id, sequence) for sequence in choices)
            choices[0].forks = choices[1:]
            self._waiting.add(choices[0], self._num_steps)
        elif command.sequence_id in self._sequences:
            self._end(self._sequences[command.sequence_id], command.as_finished)
        elif command.sequence_id in self._held and not command.as_finished:
            self._end_hold(command.sequence_id)

    def plan(self) -> Plan:
        """Decide the next step. At most one earlier plan may be uncommitted."""
        self._num_steps += 1
        draft = _Draft(Plan([], [], [], []), self._limits.max_batch_tokens)
        for sequence in self._running.values():
            self._tables.tidy(sequence)
        for sequence, count in self._share_tokens():
            if count and (count := self._make_room(sequence, count, draft)):
                self._schedule(sequence, count, draft)
        # After a preemption, a newcomer would only take the pages that were just fought over.
        if not draft.has_preempted:
            self._admit_waiting(draft)
        self._fork(draft.plan)
        self._digest.update(array("i", chain(*draft.plan.swaps_out, *draft.plan.swaps_in, *draft.plan.copies)))
        return draft.plan

    def commit(self, plan: Plan, samples: list[Sample]) -> Report:
        """Record the oldest uncommitted step. A segment has a sample for each scored position, then its new token."""
        self._digest.update(array("i", [sample.token_id for sample in samples]))
        scored, outputs, unread = [], [], iter(samples)
        for segment in plan.segments:
            own = list(islice(unread, len(segment.scored) + segment.samples))
            sequence = self._sequences.get(segment.sequence_id)
            if sequence is None:
                continue  # It was cancelled, or it stopped, after this step had been planned.
            if segment.samples:
                sample = own.pop()
                finish_reason = sequence.commit(sample.token_id)
                outputs.append(Output(sequence.id, sample, finish_reason))
                if finish_reason:
                    self._end(sequence, is_finished=finish_reason != "error")
            scored += [Scored(sequence.id, sample) for sample in own]
        num_decoded = sum(segment.is_decode for segment in plan.segments)
        num_prefilled = sum(len(segment.token_ids) for segment in plan.segments) - num_decoded
        return Report(self.take_started(), scored, outputs, self.load, num_prefilled, num_decoded)

    def take_started(self) -> list[Started]:
        """The sequences that have entered a plan for the first time, since this or `commit` was last called."""
        started, self._started = self._started, []
        return started

    def _share_tokens(self) -> list[tuple[Sequence, int]]:
        """Each running sequence's part of the token budget. The policy says whether decodes or prefills come first."""
        counts = {sequence.id: sequence.num_to_compute for sequence in self._running.values()}
        prefills_first, left = self._limits.policy == "prefill_first", self._limits.max_batch_tokens
        for sequence_id in sorted(counts, key=lambda sequence_id: (counts[sequence_id] > 1) != prefills_first):
            counts[sequence_id] = min(counts[sequence_id], left)
            left -= counts[sequence_id]
        return list(zip(self._running.values(), counts.values(), strict=True))

    def _make_room(self, sequence: Sequence, count: int, draft: _Draft) -> int:
        """How many of `count` tokens fit. If none do, younger sequences give way, and at last this one."""
        while sequence.id in self._running:
            if room := self._tables.room_for(sequence):
                return min(count, room)
            if not self._break_hold(is_last_resort=len(self._running) == 1):
                self._preempt_youngest(draft)
        return 0

    def _preempt_youngest(self, draft: _Draft) -> None:
        _, youngest = self._running.popitem()
        if self._tables.can_swap_out(youngest):
            draft.plan.swaps_out.extend(self._tables.swap(youngest))
            self._num_swaps += 1
        else:
            self._tables.release(youngest)
        self._waiting.add_resuming(youngest, at_front=True)
        self._num_preemptions += 1
        draft.has_preempted = True

    def _break_hold(self, is_last_resort: bool) -> bool:
        """Pages are short: give up the oldest hold if holds take half the cache, or if else nothing could run."""
        must_break = bool(self._held) and (is_last_resort or 2 * self._num_held_pages > self._shape.num_pages)
        if must_break:
            self._end_hold(next(iter(self._held)))
        return must_break

    def _end_hold(self, sequence_id: int) -> None:
        sequence = self._held.pop(sequence_id)
        self._num_held_pages -= len(self._tables.live_pages(sequence))
        self._tables.release(sequence)

    def _admit_waiting(self, draft: _Draft) -> None:
        tables, limits, grammars = self._tables, self._limits, dict[str, float]()
        while self._waiting and draft.tokens_left and len(self._running) < limits.max_batch_requests:
            sequence = self._waiting.first(self._num_steps)
            if sequence.rule.grammar:
                grammars[sequence.rule.grammar] = sequence.rule.grammar_seconds
                if len(grammars) > 1 and sum(grammars.values()) > _GRAMMAR_SECONDS:
                    return
            hit = None if sequence.is_swapped else tables.find_prefix(sequence)
            # All its known tokens must fit, not just this chunk: a prefill that is preempted halfway is wasted.
            spare = tables.pool.num_free - tables.pages_to_start(sequence, hit, limits.max_batch_tokens)
            if spare < (int(limits.admission_margin * self._shape.num_pages) if self._running else 0):
                if self._break_hold(is_last_resort=not self._running):
                    continue
                if self._running:
                    return
            self._waiting.admit(sequence)
            self._running[sequence.id] = sequence
            if hit is None:
                draft.plan.swaps_in.extend(tables.swap(sequence))
            else:
                tables.adopt(sequence, hit)
            if not sequence.has_started:
                sequence.has_started = True
                self._started.append(Started(sequence.id, sequence.num_computed))
            self._schedule(sequence, min(sequence.num_to_compute, draft.tokens_left, tables.room_for(sequence)), draft)

    def _schedule(self, sequence: Sequence, count: int, draft: _Draft) -> None:
        start, token_ids = sequence.num_computed, sequence.next_token_ids(count)
        samples = count == sequence.num_to_compute
        sequence.num_computed += count
        self._tables.grow(sequence)
        scored = sequence.unscored[: max(sequence.num_computed - sequence.unscored.start, 0)]
        sequence.unscored = sequence.unscored[len(scored) :]
        draft.num_samples += len(scored) + samples
        if samples:
            sequence.pending.append(draft.num_samples - 1)
        draft.tokens_left -= count
        tables = [table[:] for table in sequence.tables]
        segment = Segment(sequence.id, start, token_ids, tables, sequence.rule, scored, samples, sequence.history)
        draft.plan.segments.append(segment)
        for part in (array("q", (sequence.id, start, count, len(scored), samples)), token_ids, *tables):
            self._digest.update(part)

    def _fork(self, plan: Plan) -> None:
        """Start the further choices of the prefills that this step completes. Those that find no room queue."""
        for segment in plan.segments:
            parent = self._sequences[segment.sequence_id]
            if not (parent.forks and segment.samples):
                continue
            for child in self._take_forks(parent):
                has_pages = self._tables.pool.num_free >= len(parent.tables)
                if has_pages and len(self._running) < self._limits.max_batch_requests:
                    plan.copies.extend(self._tables.fork(parent, child))
                    self._running[child.id] = child
                else:
                    self._waiting.add_resuming(child, at_front=False)

    def _take_forks(self, parent: Sequence) -> list[Sequence]:
        forks, parent.forks = parent.forks, []
        return [child for child in forks if child.id in self._sequences]

    def _end(self, sequence: Sequence, is_finished: bool) -> None:
        del self._sequences[sequence.id]
        was_running = self._running.pop(sequence.id, None)
        self._waiting.discard(sequence)
        for child in self._take_forks(sequence):
            self._waiting.add(child, self._num_steps)
        if is_finished and was_running and sequence.holds_pages:
            self._tables.tidy(sequence)
            self._held[sequence.id] = sequence
            self._num_held_pages += len(self._tables.live_pages(sequence))
        else:
            self._tables.release(sequence)
