"""Fair shares of a step: who is served first, and who gives way when slots, pages or tokens are short."""

from collections import Counter
from collections.abc import Callable, Collection
from functools import cached_property

from shardstep.engine.core.messages import RequestTag
from shardstep.engine.core.sequence import Sequence


class Shares:
    """The running sequences at the start of one step, shared out between owners and then between an owner's requests.

    An owner's sequences are lined up with each request's first choice, then each one's second, and so on. The owners'
    lines are merged by how much of the owner's usage lies before each sequence. Ties keep the order of admission, so
    the oldest sequence is always first, and one owner's single-choice requests are simply first come, first served.
    """

    def __init__(self, running: Collection[Sequence], size_of: Callable[[Sequence], int]) -> None:
        """`running` is in order of admission. A sequence's size is its share of the scarcer of slots and pages."""
        self._size_of = size_of
        counts: dict[RequestTag, int] = {}
        self._place: dict[int, int] = {}  # Among the running choices of its request, from 1.
        for sequence in running:
            self._place[sequence.id] = counts[sequence.tag] = counts.get(sequence.tag, 0) + 1
        self._owners = {tag.owner for tag in counts}
        self._most_choices = max(counts.values(), default=0)
        self.order = list(running)
        """Those that this step has not yet preempted. The last gives way first."""
        if self._most_choices > 1:
            self.order.sort(key=lambda sequence: self._place[sequence.id])
        if len(self._owners) > 1:
            before, _ = self._usage
            self.order.sort(key=lambda sequence: before[sequence.id])

    def usage_of(self, owner: str) -> int:
        return self._usage[1][owner]

    def add(self, sequence: Sequence) -> None:
        """Count a sequence that this step admits. It cannot be preempted before the next step."""
        self._usage[1][sequence.tag.owner] += self._size_of(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Before its pages are released."""
        self._usage[1][sequence.tag.owner] -= self._size_of(sequence)
        self.order.remove(sequence)

    def in_excess(self, newcomer: Sequence, claim: int) -> list[Sequence]:
        """Those that should give way to a waiting sequence, in the order in which they would.

        Without them, their owner or their request still has as much as the newcomer's will have. So they cannot take
        their place back, and an owner always keeps one sequence.
        """
        owner = newcomer.tag.owner
        if self._most_choices <= claim and self._owners <= {owner}:
            return []
        before, usage = self._usage
        level = usage[owner] + self._size_of(newcomer)
        return [
            each
            for each in reversed(self.order)
            if (self._place[each.id] > claim if each.tag.owner == owner else before[each.id] >= level)
        ]

    def divide_tokens(self, budget: int, prefills_first: bool) -> list[tuple[Sequence, int]]:
        """Each sequence's part of a step's tokens. Owners that are prefilling get equal parts of what goes to that."""
        wanted = [sequence.num_to_compute for sequence in self.order]
        if sum(wanted) <= budget:
            return list(zip(self.order, wanted, strict=True))
        given = [0] * len(wanted)
        for is_prefill in (prefills_first, not prefills_first):
            places = [place for place, count in enumerate(wanted) if (count > 1) == is_prefill]
            owners = [self.order[place].tag.owner for place in places]
            # What an owner leaves of its equal part goes to the others, in a second round.
            for limit in (budget // max(len(set(owners)), 1), budget) if is_prefill else (budget,):
                left = dict.fromkeys(owners, limit)
                for place, owner in zip(places, owners, strict=True):
                    count = min(wanted[place] - given[place], left[owner], budget)
                    given[place] += count
                    left[owner] -= count
                    budget -= count
        return list(zip(self.order, given, strict=True))

    @cached_property
    def _usage(self) -> tuple[dict[int, int], Counter[str]]:
        """By sequence id, its owner's usage before it; and each owner's whole usage."""
        before, usage = {}, Counter[str]()
        for sequence in self.order:
            before[sequence.id] = usage[sequence.tag.owner]
            usage[sequence.tag.owner] += self._size_of(sequence)
        return before, usage
