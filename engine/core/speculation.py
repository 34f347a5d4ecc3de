"""Which sequences of a step get drafted tokens, and how many.

A step computes a sequence's drafts after its last token, and samples at each position as usual. A draft is accepted if
it equals the token that was sampled before it. Draws are keyed by position and logits do not depend on the batch, so
the output is that of a run without drafts, whatever they are. Drafts therefore decide only the speed.

They are added when a plan is otherwise complete, and take only what it has left free.
"""

from collections.abc import Mapping

from shardstep.engine.core.limits import Speculation
from shardstep.engine.core.lookup import Lookup
from shardstep.engine.core.messages import Plan, Segment
from shardstep.engine.core.sequence import Sequence
from shardstep.engine.core.tables import PageTables

_SURE_GUESSES = 3  # A look-up that gives this many is not worth a model's time to improve on.


def add_drafts(
    plan: Plan, running: Mapping[int, Sequence], tables: PageTables, settings: Speculation, max_tokens: int
) -> None:
    num_rows = sum(len(segment.token_ids) for segment in plan.segments)
    plan.least_chance, tokens_left = settings.least_chance(num_rows), max_tokens - num_rows
    for index, segment in enumerate(plan.segments if plan.least_chance < 1 else ()):
        sequence = running[segment.sequence_id]
        # A user's processor never sees a token that may not be there.
        if not segment.is_decode or segment.rule.processors:
            continue
        most = min(settings.max_drafts, tokens_left, sequence.max_drafts, tables.room_for_drafts(sequence))
        sequence.lookup = sequence.lookup or Lookup(sequence.token_ids)
        guessed = sequence.lookup.guess(most, plan.least_chance)
        may_improve = (settings.has_model or segment.rule.grammar) and len(guessed) < _SURE_GUESSES
        room = most if may_improve else len(guessed)
        if room <= 0:
            continue
        # What follows a draft is not known until its step has run. And if the sequence's last token is still on its
        # way, the next step can draft only by waiting for this one.
        plan.is_awaited = True
        if segment.token_ids[-1] >= 0:
            plan.segments[index] = _reserve(segment, sequence, tables, room)._replace(drafts=guessed)
            tokens_left -= room


def _reserve(segment: Segment, sequence: Sequence, tables: PageTables, room: int) -> Segment:
    start = sequence.num_computed
    sequence.num_computed += room
    tables.grow(sequence)
    if tables.states and segment.states:
        tables.states.add_drafts(sequence, start, segment.states)
    return segment._replace(tables=[table[:] for table in sequence.tables], draft_room=room)
