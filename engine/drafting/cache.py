"""The small cache of a drafting model, and what it holds for each sequence.

It is apart from the scheduler's cache, so a drafting model computes nothing while the pool is too busy for drafts.
"""

from __future__ import annotations

from array import array
from collections import OrderedDict
from dataclasses import dataclass, field

from torch import Tensor

from shardstep.engine.core.history import History
from shardstep.engine.core.limits import CacheShape
from shardstep.engine.core.odds import Odds
from shardstep.engine.core.pages import PagePool

MAX_SEQUENCES = 32
# How often a draft is accepted, by the probability that the drafting model gave it, until a request has its own record.
CONFIDENCES, _PRIORS = (0.2, 0.4, 0.6, 0.8, 0.95), (0.25, 0.4, 0.55, 0.7, 0.85, 0.96)


@dataclass(eq=False)
class Track:
    """One sequence, as a drafting model follows it."""

    history: History
    tables: list[array[int]]
    slots: list[int]
    """For a recurrent model: the slot of the state after `length` tokens, and one for drafting."""
    origin: int = 0
    length: int = 0
    """The model has computed the sequence's positions from `origin` up to here. Drafts never count."""
    hidden: Tensor | None = None
    """For MTP, the main model's output at the positions from `length` on."""
    last_step: int = 0
    odds: Odds = field(default_factory=lambda: Odds(_PRIORS))
    overall: Odds = field(default_factory=lambda: Odds([0.75]))
    guesses: list[tuple[int, int, int]] = field(default_factory=list)
    """The position, the token and the kind of each draft that has not been scored yet."""
    num_idle: int = 0
    """For how many steps its drafts have not seemed worth their time."""


class DraftCache:
    """When room is short, the sequence that has gone longest without a step is forgotten."""

    def __init__(self, shape: CacheShape) -> None:
        self.shape = shape
        self._pages, self._slots = PagePool(shape.num_pages), PagePool(shape.num_states)
        self._tracks: OrderedDict[int, Track] = OrderedDict()
        self._step = 0

    def begin_step(self) -> None:
        self._step += 1
        for track in filter(self._is_idle, self._tracks.values()):
            track.hidden = None

    def find(self, sequence_id: int) -> Track | None:
        if track := self._tracks.get(sequence_id):
            self._tracks.move_to_end(sequence_id)
            track.last_step = self._step
        return track

    def open(self, sequence_id: int, history: History) -> Track | None:
        """The sequence's track, or None if there is no room for another."""
        if track := self.find(sequence_id):
            track.history = history  # A request is admitted anew after its trial, with the same ids.
            return track
        num_slots = 2 if self.shape.num_states else 0
        if (len(self._tracks) == MAX_SEQUENCES or self._slots.num_free < num_slots) and not self._forget_one():
            return None
        tables, slots = [array("i") for _ in self.shape.windows], [self._slots.allocate() for _ in range(num_slots)]
        track = self._tracks[sequence_id] = Track(history, tables, slots, last_step=self._step)
        return track

    def inherit(self, track: Track) -> None:
        """Take over the pages of an idle sequence that this one mostly repeats, as a chat's next turn does.

        It needs the same cache salt, since the count of drafted tokens would tell whether there was such a sequence.
        """
        own = track.history.token_ids
        for other in reversed(self._tracks.values()):
            if not self._is_idle(other) or not other.length or not track.history.may_share_with(other.history):
                continue
            # A recurrent state cannot be wound back.
            for length in (other.length,) if track.slots else (other.length, other.history.num_prompt_tokens - 8):
                if (
                    0 < length < len(own)
                    and length <= other.length
                    and own[:length] == other.history.token_ids[:length]
                ):
                    track.tables, other.tables = other.tables, track.tables
                    track.slots, other.slots = other.slots, track.slots
                    track.length, other.length = length, 0
                    return

    def reserve(self, track: Track, end: int) -> bool:
        """Give it pages for the positions up to `end`, and say whether there was room."""
        missing = self.shape.pages_for(end - track.origin) - len(track.tables[0])
        if (missing + len(track.tables[0])) * len(track.tables) > self.shape.num_pages:
            return False
        while missing * len(track.tables) > self._pages.num_free:
            if not self._forget_one():
                return False
        for table in track.tables:
            table.extend(self._pages.allocate() for _ in range(missing))
        return True

    def _forget_one(self) -> bool:
        sequence_id, track = next(iter(self._tracks.items()))
        if not self._is_idle(track):
            return False
        del self._tracks[sequence_id]
        self._pages.release([page for table in track.tables for page in table])
        self._slots.release(track.slots)
        return True

    def _is_idle(self, track: Track) -> bool:
        """Sequences that are running never push each other out, which would only have them catch up in turns."""
        return track.last_step < self._step - 1
