"""Sequences' page tables: growing, sharing, sliding, forking and swapping them.

A sequence has a table for each layer group, all of one length. They grow together, so allocation is all or nothing.
In a model with recurrent layers, its states go wherever its pages go.
"""

from __future__ import annotations

from array import array
from typing import NamedTuple

from shardstep.engine.core.limits import CacheShape
from shardstep.engine.core.messages import Plan
from shardstep.engine.core.pages import PagePool, Prefix
from shardstep.engine.core.sequence import Sequence
from shardstep.engine.core.states import States

NO_PAGE = -1


class Hit(NamedTuple):
    """A cached prefix of `length` pages and, for each group, the last of them, which later tokens can still see."""

    length: int
    pages: list[list[int]]
    paged_length: int = 0
    """The length that it would have if it needed no recurrent state."""


class PageTables:
    def __init__(self, shape: CacheShape, shares_prefixes: bool) -> None:
        self.pool = PagePool(shape.num_pages)
        self.swap_pool = PagePool(shape.num_swap_pages)
        self.states = States(shape, shares_prefixes) if shape.num_states else None
        self._shape = shape
        self._shares_prefixes = shares_prefixes
        self._sliding = [(group, window) for group, window in enumerate(shape.windows) if window is not None]

    def room_for(self, sequence: Sequence) -> int:
        """How many more of its tokens the free pages would take."""
        room = self._room_in_pages(sequence)
        return min(room, self.states.limit_tokens(sequence)) if self.states else room

    def room_for_drafts(self, sequence: Sequence) -> int:
        room = self._room_in_pages(sequence)
        return min(room, self.states.room_for_drafts()) if self.states else room

    def _room_in_pages(self, sequence: Sequence) -> int:
        length = len(sequence.tables[0]) + self.pool.num_free // len(sequence.tables)
        return length * self._shape.page_size - sequence.num_computed

    def roll_back(self, sequence: Sequence) -> None:
        """After a step with drafts, give up the pages of the rejected ones, and publish those of the accepted."""
        sequence.num_computed = len(sequence.token_ids) - 1
        length = self._shape.pages_for(sequence.num_computed)
        for table in sequence.tables:
            self.pool.release(table[length:])
            del table[length:]
        self.grow(sequence)

    def grow(self, sequence: Sequence) -> None:
        """Give pages to the tokens that are now counted as computed, and publish the full ones.

        They are published before they are written, so that requests that arrive together share them: a layer writes
        the keys and values of a whole step before it reads any.
        """
        for _ in range(self._shape.pages_for(sequence.num_computed) - len(sequence.tables[0])):
            for table in sequence.tables:
                table.append(self.pool.allocate())
        # A token that may be computed again must lie in a page of the sequence's own.
        num_full = min(sequence.num_computed, len(sequence.token_ids) - sequence.runs_on_host) // self._shape.page_size
        for index in range(sequence.num_published, num_full if self._shares_prefixes else 0):
            for group, table in enumerate(sequence.tables):
                if table[index] != NO_PAGE and self._publish(sequence, group, index) != table[index]:
                    sequence.duplicates.append((group, index))
        sequence.num_published = num_full

    def tidy(self, sequence: Sequence) -> None:
        """Between two of its steps, merge its duplicate pages and let go of those that have left a window."""
        if self.states:
            self.states.tidy(sequence)
        while sequence.duplicates:
            group, index = sequence.duplicates.pop()
            published = self._publish(sequence, group, index)
            self.pool.share([published])
            self.pool.release([sequence.tables[group][index]])
            sequence.tables[group][index] = published
        # Counted from the last full page, where a later request with this prefix would start.
        may_retry = sequence.runs_on_host and bool(sequence.pending)
        num_full = (sequence.num_computed - may_retry) // self._shape.page_size
        for group, window in self._sliding:
            table, first_seen = sequence.tables[group], num_full - self._shape.reach(window, num_full)
            for index in range(sequence.num_dropped[group], first_seen):
                self.pool.release([table[index]])
                table[index] = NO_PAGE
                sequence.num_dropped[group] = index + 1

    def find_prefix(self, sequence: Sequence) -> Hit:
        """The longest prefix for which every group has the pages that the following tokens can see."""
        # The last token is always computed, since its logits give the next one. So is one that is to be scored.
        limit = sequence.unscored.start if sequence.unscored else len(sequence.token_ids) - 1
        windows, length, paged_length = self._shape.windows, 0, 0
        runs: list[list[int]] = [[] for _ in windows]  # For each group, the pages found since its last gap.
        best = [(run, 0) for run in runs]
        for index in range(limit // self._shape.page_size if self._shares_prefixes else 0):
            for group in range(len(windows)):
                page = self.pool.find(self._prefix(sequence, group, index))
                if page is None:
                    runs[group] = []
                else:
                    runs[group].append(page)
            short = [w for run, w in zip(runs, windows, strict=True) if len(run) < self._shape.reach(w, index + 1)]
            if None in short:
                break  # No longer prefix can make up for a gap in a group that sees everything.
            if short:
                continue
            paged_length = index + 1
            if not self.states or self.states.find(sequence, paged_length * self._shape.page_size) is not None:
                length, best = index + 1, [(run, len(run)) for run in runs]
        counts = [self._shape.reach(window, length) for window in windows]
        pages = [run[end - count : end] for (run, end), count in zip(best, counts, strict=True)]
        return Hit(length, pages, paged_length)

    def pages_to_start(self, sequence: Sequence, hit: Hit | None, max_chunk: int) -> int:
        """How many free pages it takes to compute all its known tokens, from a hit or else from the swap space."""
        if hit is None:
            length, taken = len(sequence.tables[0]), len(self.live_pages(sequence))
        else:
            length, taken = hit.length, sum(map(self.pool.count_idle, hit.pages))
        new = self._shape.pages_for(len(sequence.token_ids)) - length
        chunk = self._shape.pages_for(max_chunk) + 1
        return taken + sum(min(new, self._shape.reach(window, new) + chunk) for window in self._shape.windows)

    def count_own(self, sequence: Sequence) -> int:
        """About how many pages it has to itself, or would need if it has none."""
        if not (length := len(sequence.tables[0])):
            return self.pages_to_start(sequence, Hit(0, []), 0)
        return max(length * len(sequence.tables) - sum(sequence.num_dropped) - sequence.num_borrowed, 0)

    def adopt(self, sequence: Sequence, hit: Hit) -> None:
        self._take_pages(sequence, hit)
        if self.states:
            self.states.adopt(sequence, hit.paged_length * self._shape.page_size)

    def _take_pages(self, sequence: Sequence, hit: Hit) -> None:
        sequence.num_borrowed = sum(len(pages) - self.pool.count_idle(pages) for pages in hit.pages)
        for group, pages in enumerate(hit.pages):
            self.pool.share(pages)
            sequence.num_dropped[group] = hit.length - len(pages)
            sequence.tables[group] = array("i", [NO_PAGE] * sequence.num_dropped[group] + pages)
        sequence.num_published = hit.length
        sequence.num_computed = hit.length * self._shape.page_size

    def fork(self, parent: Sequence, child: Sequence) -> list[tuple[int, int]]:
        """Let a child go on from before its parent's last token: full pages shared, the last one copied.

        Computing that one token again gives the child logits of its own, so that a fork is like any other sequence.
        """
        length, offset = divmod(parent.num_computed - 1, self._shape.page_size)
        shared = [table[first:length].tolist() for table, first in zip(parent.tables, parent.num_dropped, strict=True)]
        self._take_pages(child, Hit(length, shared))
        child.num_computed += offset
        self.grow(child)
        if self.states:
            self.states.fork(parent, child)
        return [(old[length], new[length]) for old, new in zip(parent.tables, child.tables, strict=True) if offset]

    def can_swap_out(self, sequence: Sequence) -> bool:
        has_room = not self.states or self.states.can_swap_out(sequence)
        return has_room and 0 < len(self.live_pages(sequence)) <= self.swap_pool.num_free

    def swap(self, sequence: Sequence, plan: Plan) -> None:
        """Move its pages to the swap space, or back."""
        if self.states:
            (plan.state_swaps_in if sequence.is_swapped else plan.state_swaps_out).extend(self.states.swap(sequence))
        source, destination = (self.swap_pool, self.pool) if sequence.is_swapped else (self.pool, self.swap_pool)
        moves = []
        for index, table in self._live_entries(sequence):
            moves.append((table[index], destination.allocate()))
            table[index] = moves[-1][1]
        source.release([page for page, _ in moves])
        (plan.swaps_in if sequence.is_swapped else plan.swaps_out).extend(moves)
        sequence.is_swapped = not sequence.is_swapped
        sequence.num_borrowed = 0
        sequence.num_published = 0  # Back in the cache, its pages are published or merged anew.

    def release(self, sequence: Sequence) -> None:
        if self.states:
            self.states.release(sequence)
        (self.swap_pool if sequence.is_swapped else self.pool).release(self.live_pages(sequence))
        self._take_pages(sequence, Hit(0, [[] for _ in sequence.tables]))
        sequence.duplicates.clear()
        sequence.is_swapped = False

    def live_pages(self, sequence: Sequence) -> list[int]:
        return [table[index] for index, table in self._live_entries(sequence)]

    def _live_entries(self, sequence: Sequence) -> list[tuple[int, array[int]]]:
        """By position, then by group: the pool then evicts a sequence from its end, in all groups alike."""
        indices = range(min(sequence.num_dropped), len(sequence.tables[0]))
        return [(index, table) for index in indices for table in sequence.tables if table[index] != NO_PAGE]

    def _publish(self, sequence: Sequence, group: int, index: int) -> int:
        return self.pool.publish(self._prefix(sequence, group, index), sequence.tables[group][index])

    def _prefix(self, sequence: Sequence, group: int, index: int) -> Prefix:
        return group, sequence.history.prefix_hash(index, self._shape.page_size)
