"""Continuous batching over a paged cache.

A sequence has known tokens and a count of computed ones. A step lets the counts catch up, within a token budget and
the free pages. Chunked prefill, decode, prefix hits, forks and preemption are all that one idea: a hit or a fork starts
the count above zero, and a preemption sets it back to zero, unless the pages are swapped out.

Every rank runs its own copy, so the state is a function of the limits, the ordered commands and the sampled tokens
alone. There is no clock here, no randomness and no iteration over a set. `digest` sums up all that was decided.

`plan` books a step as if it had run, and `commit` only fills in the tokens it sampled. So one more step can be planned
before a commit. That is safe because every plan is executed, in order: a page that is freed, or published, while a
step is yet to write it, is reused or read only by that step or a later one.

`Shares` lines the running sequences up fairly. Pages go to the first in that line and preemption takes from the last.
The oldest sequence is always first, and the driver admits nothing that is larger than the whole cache. So the oldest
is never preempted, and there is no livelock.
"""

from array import array
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice, zip_longest

from xxhash import xxh3_64

from shardstep.engine.core.adapter_turns import AdapterTurns
from shardstep.engine.core.limits import CacheShape, Limits
from shardstep.engine.core.messages import (
    NO_TOKEN,
    Admit,
    Command,
    Drafted,
    Load,
    Output,
    Plan,
    Report,
    Sample,
    Scored,
    Segment,
    Started,
)
from shardstep.engine.core.queue import WaitingQueue
from shardstep.engine.core.request import RequestState
from shardstep.engine.core.sequence import Sequence
from shardstep.engine.core.shares import Shares
from shardstep.engine.core.speculation import add_drafts
from shardstep.engine.core.tables import Hit, PageTables

_MAX_CONTENDING_OWNERS = 8  # This bounds the work of a step in which nobody can cut in.


@dataclass
class _Planning:
    """A plan in the making."""

    plan: Plan
    shares: Shares
    tokens_left: int
    num_samples: int = 0
    preempted: list[Sequence] = field(default_factory=list)
    """They join the queue when the plan is complete."""
    to_fork: list[Sequence] = field(default_factory=list)
    """The leaders whose prompt this step completes."""


class Scheduler:
    def __init__(self, limits: Limits, shape: CacheShape) -> None:
        self._limits = limits
        self._shape = shape
        self._num_slots = min(limits.max_batch_requests, limits.max_batch_tokens)
        self._margin = int(limits.admission_margin * shape.num_pages)
        self._tables = PageTables(shape, limits.prefix_cache)
        self._states = self._tables.states
        if self._states:
            self._num_slots = min(self._num_slots, self._states.max_running)
        self._requests: dict[int, RequestState] = {}  # By the id of each choice that has not ended.
        self._running: dict[int, Sequence] = {}  # In order of admission.
        self._waiting = WaitingQueue()
        self._turns = AdapterTurns(limits.max_adapters)
        self._held: OrderedDict[int, Sequence] = OrderedDict()
        self._num_held_pages = 0  # A shared page counts once for each holder.
        self._started: list[Started] = []
        self._num_requests = self._num_steps = self._num_preemptions = self._num_swaps = 0
        self._digest = xxh3_64()

    @property
    def digest(self) -> int:
        """63 bits that are equal on two ranks if they have planned and committed the same steps."""
        return self._digest.intdigest() >> 1

    @property
    def is_idle(self) -> bool:
        return not self._requests

    @property
    def load(self) -> Load:
        return Load(len(self._running), self._tables.pool.num_in_use, self._num_preemptions, self._num_swaps)

    def apply(self, command: Command) -> None:
        if isinstance(command, Admit):
            self._num_requests += 1
            request = RequestState(command, self._num_requests, len(self._shape.windows), self._limits.short_context)
            self._requests.update(dict.fromkeys(request.unmade, request))
            self._waiting.update(request, self._num_steps)
        elif command.sequence_id in self._requests:
            self._end(command.sequence_id, command.as_finished)
        elif command.sequence_id in self._held and not command.as_finished:
            self._end_hold(command.sequence_id)

    def plan(self) -> Plan:
        """Decide the next step. At most one earlier plan may be uncommitted, and none that `is_awaited`."""
        self._num_steps += 1
        for sequence in self._running.values():
            self._tables.tidy(sequence)
        self._turns.begin_step(self._running.values())
        pool = self._tables.pool
        shares = Shares(self._running.values(), self._tables.count_own, self._num_slots, pool.num_pages, pool.num_free)
        step = _Planning(Plan(), shares, self._limits.max_batch_tokens)
        self._admit_early(step)
        self._advance_running(step)
        # After a preemption, a newcomer would only take the pages that were just fought over.
        if not step.preempted:
            self._admit_waiting(step)
        for sequence in step.preempted:
            self._requests[sequence.id].pause(sequence)
            self._waiting.update(self._requests[sequence.id], self._num_steps)
        plan = step.plan
        for segment in plan.segments if self._states else ():
            assert self._states and segment.states
            self._states.add_snapshots(self._running[segment.sequence_id], segment.start, segment.states)
        if self._limits.speculation:
            add_drafts(plan, self._running, self._tables, self._limits.speculation, self._limits.max_batch_tokens)
        for segment in plan.segments if self._states or plan.is_awaited else ():
            source, targets = segment.states or (0, {})
            self._digest.update(array("i", chain((source, segment.draft_room), segment.drafts, *targets.items())))
        moves = (*plan.swaps_out, *plan.state_swaps_out, *plan.swaps_in, *plan.state_swaps_in, *plan.copies)
        self._digest.update(array("i", chain(*moves)))
        return plan

    def commit(self, plan: Plan, samples: list[Sample]) -> Report:
        """Record the oldest uncommitted step.

        A segment has a sample for each scored position, then its new token, then one for what follows each step.
        """
        self._digest.update(array("i", [sample.token_id for sample in samples]))
        scored, outputs, drafted, unread = [], list[Output](), [], iter(samples)
        for segment in plan.segments:
            own = list(islice(unread, len(segment.scored) + segment.samples + len(segment.drafts)))
            request = self._requests.get(segment.sequence_id)
            if request is None:
                continue  # It was cancelled, or it stopped, after this step had been planned.
            scored += [Scored(segment.sequence_id, sample) for sample in own[: len(segment.scored)]]
            if segment.samples:
                sequence = request.sequences[segment.sequence_id]
                num_accepted = self._take_samples(sequence, segment, own[len(segment.scored) :], outputs)
                drafted += [Drafted(sequence.id, len(segment.drafts), num_accepted)] if segment.drafts else []
        num_decoded = sum(segment.is_decode for segment in plan.segments)
        num_prefilled = sum(len(segment.token_ids) for segment in plan.segments) - num_decoded
        return Report(self.take_started(), scored, outputs, self.load, num_prefilled, num_decoded, drafted)

    def take_started(self) -> list[Started]:
        """The requests that have entered a plan for the first time, since this or `commit` was last called."""
        started, self._started = self._started, []
        return started

    def _take_samples(self, sequence: Sequence, segment: Segment, samples: list[Sample], outputs: list[Output]) -> int:
        """Take a segment's new token, and the next for as long as each equals its step. Returns how many did."""
        del sequence.pending[0]
        num_accepted, finish_reason = 0, None
        for sample, draft in zip_longest(samples, segment.drafts):
            if sample.token_id == NO_TOKEN and sequence.runs_on_host:
                # Only rank 0 knows whether it put the row off or the row failed, so all ranks try again. If it failed,
                # the driver hears of it and cancels the sequence.
                sequence.num_computed = min(sequence.num_computed, len(sequence.token_ids) - 1)
                outputs += [Output(sequence.id, sample, "error")] if sample.error else []
                break
            finish_reason = sequence.append(sample.token_id)
            outputs.append(Output(sequence.id, sample, finish_reason))
            num_accepted += sample.token_id == draft
            if finish_reason or sample.token_id != draft:
                break
        if segment.draft_room:
            self._tables.roll_back(sequence)
        if finish_reason:
            self._end(sequence.id, is_finished=finish_reason != "error")
        elif sequence.has_outgrown:
            self._tables.release(sequence)
            sequence.outgrow()
        return num_accepted

    def _advance_running(self, step: _Planning) -> None:
        num_preempted = len(step.preempted)
        for sequence, count in step.shares.divide_tokens(step.tokens_left, self._limits.policy == "prefill_first"):
            if count and (count := self._make_room(sequence, count, step)):
                self._schedule(sequence, count, step)
        if not step.plan.segments and len(step.preempted) > num_preempted:
            self._advance_running(step)  # All the tokens had gone to sequences that then found no room.
        self._fork(step)

    def _make_room(self, sequence: Sequence, count: int, step: _Planning) -> int:
        """How many of `count` tokens fit. If none do, the sequences behind it give way, and at last this one."""
        while sequence.id in self._running:
            if room := self._tables.room_for(sequence):
                return min(count, room)
            if not self._break_hold(is_last_resort=len(self._running) == 1):
                self._preempt(step.shares.order[-1], step)
        return 0

    def _preempt(self, sequence: Sequence, step: _Planning) -> None:
        del self._running[sequence.id]
        step.shares.remove(sequence)
        # A step swaps out before it swaps in, so it would overwrite swap pages that this plan has yet to read.
        if self._tables.can_swap_out(sequence) and not step.plan.swaps_in:
            self._tables.swap(sequence, step.plan)
            self._num_swaps += 1
        else:
            self._tables.release(sequence)
        step.preempted.append(sequence)
        self._num_preemptions += 1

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

    def _admit_early(self, step: _Planning) -> None:
        """Give up to half of the step to waiting requests that others would keep out unfairly."""
        budget = step.tokens_left
        while self._waiting and (max_tokens := step.tokens_left - (budget + 1) // 2) > 0:
            prefilling = {each.tag.owner for each in self._running.values() if each.num_to_compute >= budget}
            if not any(self._cut_in(request, max_tokens, prefilling, step) for request in self._contenders(step)):
                return

    def _cut_in(self, request: RequestState, max_tokens: int, prefilling: set[str], step: _Planning) -> bool:
        """Admit it in the place of sequences that are over their share, or beside a prompt that fills whole steps.

        `prefilling` has the owners of such prompts.
        """
        excess = step.shares.in_excess(request)
        if not (excess or prefilling):
            return False
        sequence, tables = request.next_waiting(), self._tables
        hit = self._find_hit(sequence)
        num_known = sequence.num_computed if hit is None else hit.length * self._shape.page_size
        # An owner's long prompts take turns: the later ones may well share the prefix that is being computed.
        if not excess and request.tag.owner in prefilling and len(sequence.token_ids) - num_known > max_tokens:
            return False
        to_spare = self._margin + len(sequence.tables)  # The oldest sequence must still find room for a token.
        slots_short, pages_short = len(self._running) + 1 - self._num_slots, to_spare - self._spare_pages(sequence, hit)
        num_victims = 0
        while num_victims < slots_short or pages_short > 0:
            if num_victims == len(excess):
                return False
            pages_short -= tables.count_own(excess[num_victims])
            num_victims += 1
        for victim in excess[:num_victims]:
            self._preempt(victim, step)
        if self._spare_pages(sequence, hit) < to_spare:
            return False  # Others share more of the victims' pages than was thought. The next step takes more.
        self._admit(request, sequence, hit, max_tokens, step)
        return True

    def _admit_waiting(self, step: _Planning) -> None:
        while self._waiting and step.tokens_left and len(self._running) < self._num_slots:
            queue = self._waiting.by_need(step.shares.usage_of)[0]
            request = step.shares.choose(queue.first_started(), queue.first_new(self._num_steps))
            sequence = request.next_waiting()
            hit = self._find_hit(sequence)
            if self._spare_pages(sequence, hit) < (self._margin if self._running else 0):
                if self._break_hold(is_last_resort=not self._running):
                    continue
                if self._running:
                    return self._backfill(request, self._tables.count_own(sequence), step)
            self._admit(request, sequence, hit, step.tokens_left, step)

    def _backfill(self, blocked: RequestState, num_needed: int, step: _Planning) -> None:
        """Let small requests past one that waits for much of the cache, into pages that it will not need."""
        num_pages = self._shape.num_pages
        if 4 * num_needed < num_pages:
            return
        later = [each for each in self._running.values() if self._requests[each.id].number > blocked.number]
        room = min(num_pages - self._margin - num_needed, num_pages // 8) - sum(map(self._tables.count_own, later))
        for request in list(self._contenders(step)):
            if not step.tokens_left or len(self._running) == self._num_slots:
                return
            sequence = request.next_waiting()
            if (size := self._tables.count_own(sequence)) <= room and request is not blocked:
                hit = self._find_hit(sequence)
                if self._spare_pages(sequence, hit) >= self._margin:
                    self._admit(request, sequence, hit, step.tokens_left, step)
                    room -= size

    def _contenders(self, step: _Planning) -> Iterator[RequestState]:
        for queue in self._waiting.by_need(step.shares.usage_of)[:_MAX_CONTENDING_OWNERS]:
            yield from sorted(queue.contenders(), key=step.shares.claim)

    def _find_hit(self, sequence: Sequence) -> Hit | None:
        return None if sequence.is_swapped else self._tables.find_prefix(sequence)

    def _spare_pages(self, sequence: Sequence, hit: Hit | None) -> int:
        """All its known tokens must fit, not just one chunk: a prefill that is preempted halfway is wasted."""
        return self._tables.pool.num_free - self._tables.pages_to_start(sequence, hit, self._limits.max_batch_tokens)

    def _admit(
        self, request: RequestState, sequence: Sequence, hit: Hit | None, max_tokens: int, step: _Planning
    ) -> None:
        self._running[sequence.id] = request.waiting.pop(sequence.id)
        step.shares.add(sequence)
        if hit is None:
            self._tables.swap(sequence, step.plan)
        else:
            self._tables.adopt(sequence, hit)
        if not request.has_started:
            request.has_started = True
            self._started.append(Started(sequence.id, sequence.num_computed))
        if request.unmade and len(sequence.token_ids) == sequence.history.num_prompt_tokens:
            request.leader = sequence
        self._waiting.update(request, self._num_steps, was_served=True)
        self._turns.admit(sequence)
        if not sequence.sits_out:
            self._schedule(sequence, min(sequence.num_to_compute, max_tokens, self._tables.room_for(sequence)), step)
            self._fork(step)

    def _schedule(self, sequence: Sequence, count: int, step: _Planning) -> None:
        start, token_ids = sequence.num_computed, sequence.next_token_ids(count)
        samples = count == sequence.num_to_compute
        sequence.num_computed += count
        self._tables.grow(sequence)
        scored = sequence.unscored[: max(sequence.num_computed - sequence.unscored.start, 0)]
        sequence.unscored = sequence.unscored[len(scored) :]
        step.num_samples += len(scored) + samples
        states = self._states.advance(sequence, start, samples) if self._states else None
        if samples:
            sequence.pending.append(step.num_samples - 1)
            if self._requests[sequence.id].leader is sequence:
                step.to_fork.append(sequence)
        step.tokens_left -= count
        tables = [table[:] for table in sequence.tables]
        step.plan.segments.append(
            Segment(
                *(sequence.id, start, token_ids, tables, sequence.rule, scored, samples),
                *(sequence.history, sequence.tag, states, sequence.is_long),
            )
        )
        for part in (array("q", (sequence.id, start, count, len(scored), samples)), token_ids, *tables):
            self._digest.update(part)

    def _fork(self, step: _Planning) -> None:
        """Start the further choices of the prompts that this step completes. Those that find no room wait."""
        for leader in step.to_fork:
            request = self._requests[leader.id]
            for sequence_id in [sequence_id for sequence_id, output in request.unmade.items() if not output]:
                # A page for each group, and as many again so that the oldest sequence still finds room for a token.
                if self._tables.pool.num_free < 2 * len(leader.tables) or len(self._running) == self._num_slots:
                    break
                child = self._running[sequence_id] = request.make(sequence_id)
                step.plan.copies.extend(self._tables.fork(leader, child))
                step.shares.add(child)
            request.leader = None
            self._waiting.update(request, self._num_steps)
        step.to_fork.clear()

    def _end(self, sequence_id: int, is_finished: bool) -> None:
        request = self._requests.pop(sequence_id)
        sequence, was_running = request.remove(sequence_id), self._running.pop(sequence_id, None)
        self._waiting.update(request, self._num_steps)
        if sequence is None:
            return
        if is_finished and was_running and sequence.holds_pages:
            self._tables.tidy(sequence)
            self._held[sequence.id] = sequence
            self._num_held_pages += len(self._tables.live_pages(sequence))
            if self._states:
                self._states.hold(sequence)
                while sum(len(each.states) for each in self._held.values()) > self._states.max_held:
                    self._end_hold(next(iter(self._held)))
        else:
            self._tables.release(sequence)
