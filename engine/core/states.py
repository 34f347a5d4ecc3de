"""Sequences' recurrent states: which slot a step reads and writes, and the snapshots that give prefix hits.

A state sums up all of a sequence's tokens so far, and cannot be wound back. So whoever needs it at an earlier length
needs a slot that was left alone there: a fork and a retried token need the state before the last token, and a prefix
hit needs one at the edge of a page. Nothing is copied for that. A step reads one slot and writes others, and it updates
a slot in place when nobody else needs it.

A running sequence never needs more than two slots, so `max_running` sequences always find theirs. Snapshots take what
a step leaves free, and are dropped when their slots are needed, the least recently used first.
"""

from shardstep.engine.core.limits import CacheShape
from shardstep.engine.core.messages import NO_STATE, StateUse
from shardstep.engine.core.pages import PagePool, Prefix
from shardstep.engine.core.sequence import Sequence

# A prompt leaves a snapshot at the last page edge before each of these distances from its end. The first serves the
# same prompt again. The second serves the next turn of a chat, whose template may end this turn's prompt differently.
# The others serve another question about the same long text.
_TURN_MARGIN = 8
_PROMPT_MARGINS = (1, _TURN_MARGIN, 256, 4096)
_MAX_HELD = 3


class States:
    def __init__(self, shape: CacheShape, shares_prefixes: bool) -> None:
        self.pool = PagePool(shape.num_states)
        self.swap_pool = PagePool(shape.num_swap_states)
        self.max_running = 3 * shape.num_states // 8
        self.max_held = shape.num_states - 2 * self.max_running
        """How many slots finished sequences may hold."""
        self._page_size = shape.page_size
        self._shares_prefixes = shares_prefixes

    def find(self, sequence: Sequence, length: int) -> int | None:
        return self.pool.find(self._prefix(sequence, length))

    def adopt(self, sequence: Sequence, num_paged: int) -> None:
        """Start from the snapshot at its count of computed tokens. The cache has pages for `num_paged` of its tokens.

        Another request has branched off where those pages end, so a third may well do so too.
        """
        if length := sequence.num_computed:
            slot = self.find(sequence, length)
            assert slot is not None
            self._share(sequence, length, slot)
        size, num_prompt_tokens = self._page_size, sequence.history.num_prompt_tokens
        edges = {length, num_paged, *((num_prompt_tokens - margin) // size * size for margin in _PROMPT_MARGINS)}
        sequence.snapshots = sorted(edge for edge in edges if edge >= max(length, 1) and self._shares_prefixes)

    def fork(self, parent: Sequence, child: Sequence) -> None:
        if child.num_computed:
            self._share(child, child.num_computed, parent.states[child.num_computed])
        child.snapshots = parent.snapshots[:]

    def limit_tokens(self, sequence: Sequence) -> int:
        """How many tokens it may compute in this step. A last token that may be computed again goes alone."""
        count = sequence.num_to_compute
        return count - 1 if count > 1 and self._may_repeat(sequence) else count

    def advance(self, sequence: Sequence, start: int, samples: bool) -> StateUse:
        """The slots for the tokens from `start` up to its count of computed ones."""
        states, end = sequence.states, sequence.num_computed
        source = states[start] if start else NO_STATE
        if start and self.pool.is_private(source) and not (samples and self._may_repeat(sequence)):
            states[end] = states.pop(start)
        else:
            states[end] = self.pool.allocate()
        return StateUse(source, {end - start - 1: states[end]})

    def add_snapshots(self, sequence: Sequence, start: int, use: StateUse) -> None:
        """Have the segment from `start` leave states on its way. Call it when all segments have their own slots."""
        for length in reversed(sequence.snapshots):
            if start < length < sequence.num_computed and self.pool.num_free and self.find(sequence, length) is None:
                use.targets[length - start - 1] = sequence.states[length] = self.pool.allocate()

    def room_for_drafts(self) -> int:
        """Each draft needs a slot, since any may be the last that is accepted. Most snapshots are to stay."""
        return min(self.pool.num_free, self.pool.num_pages // 3)

    def add_drafts(self, sequence: Sequence, start: int, use: StateUse) -> None:
        """The segment has one token, and drafts from `start` up to the sequence's count of computed tokens."""
        for length in range(start + 1, sequence.num_computed + 1):
            use.targets[length - start] = sequence.states[length] = self.pool.allocate()

    def tidy(self, sequence: Sequence) -> None:
        """Between two of its steps, publish its snapshots and let go of the states that it no longer needs."""
        end = sequence.num_computed
        needed = (end, end - 1) if sequence.runs_on_host and sequence.pending else (end,)
        for length in sorted(sequence.states):
            if not sequence.is_swapped and length <= min(end, len(sequence.token_ids)):
                self._publish(sequence, length)
            if length not in needed:
                self._pool_of(sequence).release([sequence.states.pop(length)])
        if sequence.snapshots:
            self._renew_turn(sequence)

    def hold(self, sequence: Sequence) -> None:
        """Keep a finished sequence's last snapshots in use, for the next turn of its conversation."""
        self.release(sequence)
        for length in sequence.snapshots[-min(_MAX_HELD, self.max_held) :]:
            if (slot := self.find(sequence, length)) is not None:
                self._share(sequence, length, slot)

    def release(self, sequence: Sequence) -> None:
        self.tidy(sequence)
        self._pool_of(sequence).release([*sequence.states.values()])
        sequence.states.clear()

    def can_swap_out(self, sequence: Sequence) -> bool:
        return len(sequence.states) <= self.swap_pool.num_free

    def swap(self, sequence: Sequence) -> list[tuple[int, int]]:
        """Move its states to the swap space, or back. Call it before its pages move."""
        self.tidy(sequence)
        destination = self.pool if sequence.is_swapped else self.swap_pool
        moved = {length: destination.allocate() for length in sequence.states}
        moves = list(zip(sequence.states.values(), moved.values(), strict=True))
        self._pool_of(sequence).release([*sequence.states.values()])
        sequence.states = moved
        return moves

    def _publish(self, sequence: Sequence, length: int) -> None:
        """Of the page edges that its output passes, only the last keeps a snapshot."""
        if length % self._page_size or not self._shares_prefixes:
            return
        snapshots, num_prompt_tokens = sequence.snapshots, sequence.history.num_prompt_tokens
        if length >= num_prompt_tokens and length > max(snapshots, default=0):
            if snapshots and snapshots[-1] > num_prompt_tokens:
                self.pool.forget(self._prefix(sequence, snapshots.pop()))
            snapshots.append(length)
        if length in snapshots:
            self.pool.publish(self._prefix(sequence, length), sequence.states[length])

    def _renew_turn(self, sequence: Sequence) -> None:
        """Count the snapshot for its next turn as just used, or other prompts would push it out during the answer."""
        length = (sequence.history.num_prompt_tokens - _TURN_MARGIN) // self._page_size * self._page_size
        if length > 0 and (slot := self.find(sequence, length)) is not None:
            self.pool.share([slot])
            self.pool.release([slot])

    def _may_repeat(self, sequence: Sequence) -> bool:
        is_at_prompt = len(sequence.token_ids) + len(sequence.pending) == sequence.history.num_prompt_tokens
        return sequence.runs_on_host or (sequence.num_choices > 1 and is_at_prompt)

    def _share(self, sequence: Sequence, length: int, slot: int) -> None:
        self.pool.share([slot])
        sequence.states[length] = slot

    def _pool_of(self, sequence: Sequence) -> PagePool:
        return self.swap_pool if sequence.is_swapped else self.pool

    def _prefix(self, sequence: Sequence, length: int) -> Prefix:
        return 0, sequence.history.prefix_hash(length // self._page_size - 1, self._page_size)
