"""Continuous batching over a paged cache.

A sequence has known tokens and a count of computed ones. A step lets the counts catch up, oldest sequence first,
within a token budget and the free pages. Chunked prefill, decode, prefix hits and preemption are all that one idea: a
hit starts the count above zero, and a preemption sets it back to zero.

Every rank runs its own copy, so the state is a function of the limits, the ordered commands and the sampled tokens
alone. There is no clock here, no randomness and no iteration over a set. `digest` sums up all that was decided.

`plan` books a step as if it had run, and `commit` only fills in the tokens it sampled. So one more step can be planned
before a commit. That is safe because every plan is executed, in order: a page that is freed, or published, while a
step is yet to write it, is reused or read only by that step or a later one.

Preemption takes from the youngest and gives to the oldest, and the driver admits nothing that is larger than the whole
cache. So the oldest sequence advances at every step, and there is no livelock.
"""

from array import array
from collections import OrderedDict
from dataclasses import dataclass

from xxhash import xxh3_64

from shardstep.engine.core.messages import Admit, Command, Load, Output, Plan, Report, Sample, Segment, Started
from shardstep.engine.core.pages import PagePool
from shardstep.engine.core.sequence import Sequence


@dataclass(frozen=True)
class Limits:
    page_size: int
    max_batch_tokens: int
    max_batch_requests: int
    prefix_cache: bool = True


@dataclass
class _Draft:
    """A plan in the making."""

    segments: Plan
    tokens_left: int
    num_samples: int = 0


class Scheduler:
    def __init__(self, limits: Limits, num_pages: int) -> None:
        self._limits = limits
        self._pages = PagePool(num_pages)
        # Both oldest first, and every running sequence is older than every waiting one.
        self._running: dict[int, Sequence] = {}
        self._waiting: OrderedDict[int, Sequence] = OrderedDict()
        self._started: list[Started] = []
        self._num_preemptions = 0
        self._digest = xxh3_64()

    @property
    def digest(self) -> int:
        """63 bits that are equal on two ranks if they have planned and committed the same steps."""
        return self._digest.intdigest() >> 1

    @property
    def is_idle(self) -> bool:
        return not self._running and not self._waiting

    def apply(self, command: Command) -> None:
        if isinstance(command, Admit):
            self._waiting[command.sequence_id] = Sequence(command, self._limits.page_size)
        else:
            self._remove(command.sequence_id)

    def plan(self) -> Plan:
        """Decide the next step. At most one earlier plan may be uncommitted."""
        draft = _Draft([], self._limits.max_batch_tokens)
        num_preemptions = self._num_preemptions
        for sequence in list(self._running.values()):
            count = min(sequence.num_to_compute, draft.tokens_left)
            if count and self._make_room(sequence, count):
                self._schedule(sequence, count, draft)
        # After a preemption, a newcomer would only take the pages that were just fought over.
        if num_preemptions == self._num_preemptions:
            self._admit_waiting(draft)
        return draft.segments

    def commit(self, plan: Plan, samples: list[Sample]) -> Report:
        """Record what the oldest uncommitted plan sampled: one token for each of its segments that has a rule."""
        outputs = []
        sampled = [segment.sequence_id for segment in plan if segment.rule is not None]
        for sequence_id, sample in zip(sampled, samples, strict=True):
            sequence = self._running.get(sequence_id) or self._waiting.get(sequence_id)
            if sequence is None:
                continue  # It was cancelled, or it stopped, after this step had been planned.
            finish_reason = sequence.commit(sample.token_id)
            outputs.append(Output(sequence_id, sample, finish_reason))
            if finish_reason:
                self._remove(sequence_id)
        self._digest.update(array("i", [sample.token_id for sample in samples]))
        started, self._started = self._started, []
        return Report(started, outputs, Load(len(self._running), self._pages.num_in_use, self._num_preemptions))

    def _admit_waiting(self, draft: _Draft) -> None:
        while self._waiting and draft.tokens_left and len(self._running) < self._limits.max_batch_requests:
            sequence = next(iter(self._waiting.values()))
            hits = self._find_prefix(sequence)
            # Its whole prompt must fit, not just this chunk: a prefill that is preempted halfway is wasted.
            num_needed = self._pages_for(len(sequence.token_ids)) - len(hits) + self._pages.count_idle(hits)
            if num_needed > self._pages.num_free:
                return
            self._running[sequence.id] = self._waiting.pop(sequence.id)
            self._pages.share(hits)
            sequence.pages.extend(hits)
            sequence.num_published = len(hits)
            sequence.num_computed = len(hits) * self._limits.page_size
            if not sequence.has_started:
                sequence.has_started = True
                self._started.append(Started(sequence.id, sequence.num_computed))
            self._schedule(sequence, min(sequence.num_to_compute, draft.tokens_left), draft)

    def _find_prefix(self, sequence: Sequence) -> list[int]:
        hits = []
        # The last token is always computed: its logits give the next one.
        for index in range((len(sequence.token_ids) - 1) // self._limits.page_size):
            page = self._pages.find(sequence.prefix_hash(index))
            if page is None:
                break
            hits.append(page)
        return hits

    def _make_room(self, sequence: Sequence, count: int) -> bool:
        """Preempt the youngest sequences until `count` more tokens fit. False if this one has had to go."""
        num_needed = self._pages_for(sequence.num_computed + count) - len(sequence.pages)
        while sequence.id in self._running and num_needed > self._pages.num_free:
            _, youngest = self._running.popitem()
            self._release(youngest)
            self._waiting[youngest.id] = youngest
            self._waiting.move_to_end(youngest.id, last=False)
            self._num_preemptions += 1
        return sequence.id in self._running

    def _schedule(self, sequence: Sequence, count: int, draft: _Draft) -> None:
        start, token_ids = sequence.num_computed, sequence.next_token_ids(count)
        rule = sequence.rule if count == sequence.num_to_compute else None
        sequence.num_computed += count
        for _ in range(self._pages_for(sequence.num_computed) - len(sequence.pages)):
            sequence.pages.append(self._pages.allocate())
        if self._limits.prefix_cache:
            self._publish(sequence)
        if rule is not None:
            sequence.pending.append(draft.num_samples)
            draft.num_samples += 1
        draft.tokens_left -= count
        draft.segments.append(Segment(sequence.id, start, token_ids, sequence.pages[:], rule))
        self._digest.update(array("q", (sequence.id, start, count, rule is None)))
        self._digest.update(token_ids + sequence.pages)

    def _publish(self, sequence: Sequence) -> None:
        """Offer full pages as soon as they are planned, so that requests that arrive together share them.

        A layer writes the keys and values of a whole step before it reads any.
        """
        num_full = min(sequence.num_computed, len(sequence.token_ids)) // self._limits.page_size
        for index in range(sequence.num_published, num_full):
            self._pages.publish(sequence.prefix_hash(index), sequence.pages[index])
        sequence.num_published = num_full

    def _remove(self, sequence_id: int) -> None:
        sequence = self._running.pop(sequence_id, None) or self._waiting.pop(sequence_id, None)
        if sequence is not None:
            self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        self._pages.release(sequence.pages)
        del sequence.pages[:]
        sequence.num_computed = sequence.num_published = 0

    def _pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self._limits.page_size)
