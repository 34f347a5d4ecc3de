"""Fair shares of a step: who is served first, and who gives way when slots, pages or tokens are short."""

from collections import Counter
from collections.abc import Callable, Collection
from functools import cached_property
from typing import NamedTuple

from shardstep.engine.core.messages import RequestTag
from shardstep.engine.core.request import RequestState
from shardstep.engine.core.sequence import Sequence

_KEPT_PARTS = 16  # Against its owner's other requests, a request keeps one part in this many of the slots or pages.
_GANG_PARTS = 8  # With pages to spare, a request with many choices starts once it can have this part of the slots.


class _Usage(NamedTuple):
    of_owner: Counter[str]
    owner_before: dict[int, int]
    """By sequence id, the sizes of its owner's sequences that are ahead of it in the line."""
    request_before: dict[int, int]
    """The same for its request's."""


class Shares:
    """The running sequences at the start of one step, shared out between owners and then between an owner's requests.

    An owner's sequences line up in order of admission, but for the choices that a request has beyond the `n` of the
    owner's smallest request, which go to the back. The owners' lines are merged by how much of the owner's usage lies
    before each sequence. So the oldest sequence is always first, and like requests are first come, first served.
    """

    def __init__(
        self,
        running: Collection[Sequence],
        count_pages: Callable[[Sequence], int],
        num_slots: int,
        num_pages: int,
        num_free_pages: int,
    ) -> None:
        """`running` is in order of admission."""
        self._count_pages, self._num_slots, self._num_pages = count_pages, num_slots, num_pages
        # With pages to spare, a preempted choice finds its own again in the prefix cache. Without, it is recomputed,
        # and each further prompt leaves less room for choices. Shares are then enforced less finely.
        self._has_spare_pages = 4 * num_free_pages >= 3 * num_pages
        counts: dict[RequestTag, int] = {}
        self._place: dict[int, int] = {}  # Among the running choices of its request, from 1.
        for sequence in running:
            self._place[sequence.id] = counts[sequence.tag] = counts.get(sequence.tag, 0) + 1
        self._owners = {tag.owner for tag in counts}
        self._most_choices = max(counts.values(), default=0)
        self.order = list(running)
        """Those that this step has not yet preempted. The last gives way first."""
        if self._most_choices > 1:
            least = dict.fromkeys(self._owners, self._most_choices)
            for sequence in running:
                least[sequence.tag.owner] = min(least[sequence.tag.owner], sequence.num_choices)
            self.order.sort(key=lambda sequence: max(self._place[sequence.id] - least[sequence.tag.owner], 0))
        if len(self._owners) > 1:
            before = self._usage.owner_before
            self.order.sort(key=lambda sequence: before[sequence.id])

    def usage_of(self, owner: str) -> int:
        return self._usage.of_owner[owner]

    def add(self, sequence: Sequence) -> None:
        """Count a sequence that this step admits. It cannot be preempted before the next step."""
        self._usage.of_owner[sequence.tag.owner] += self._size_of(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Call it before the sequence's pages are released."""
        self._usage.of_owner[sequence.tag.owner] -= self._size_of(sequence)
        self.order.remove(sequence)

    def choose(self, started: RequestState | None, new: RequestState | None) -> RequestState:
        """Which of an owner's two gets a free slot: the started one, unless the new one could take it from it."""
        if started and not (new and started.num_running >= max(self.claim(new), self._num_slots // _KEPT_PARTS)):
            return started
        assert new
        return new

    def in_excess(self, request: RequestState) -> list[Sequence]:
        """Those that should give way to the request's next choice, in the order in which they would.

        Without them, their owner or their request still has as much as the newcomer's will have. So they cannot take
        their place back, and an owner always keeps one sequence.
        """
        owner, claim = request.tag.owner, self.claim(request)
        if self._most_choices <= claim and self._owners <= {owner}:
            return []
        usage, kept = self._usage, self._num_slots * self._num_pages // _KEPT_PARTS
        level = usage.of_owner[owner] * (1 if self._has_spare_pages else 2) + self._size_of(request.next_waiting())

        def is_in_excess(sequence: Sequence) -> bool:
            if sequence.tag.owner != owner:
                return usage.owner_before[sequence.id] >= level
            return self._place[sequence.id] > claim and usage.request_before[sequence.id] >= kept

        return list(filter(is_in_excess, reversed(self.order)))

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

    def claim(self, request: RequestState) -> int:
        """How many running choices the request counts as having, once its next one runs.

        Its choices count together from the start, so requests with equal `n` do not take slots from each other, and
        each one's choices run side by side on one copy of its prompt.
        """
        gang = max(self._num_slots // _GANG_PARTS, 2) if self._has_spare_pages else self._num_slots
        return max(request.num_running + 1, min(request.num_choices, gang))

    def _size_of(self, sequence: Sequence) -> int:
        """The larger of its share of the slots and its share of the pages, times both totals."""
        return max(self._num_pages, self._count_pages(sequence) * self._num_slots)

    @cached_property
    def _usage(self) -> _Usage:
        usage, of_request = _Usage(Counter(), {}, {}), Counter[RequestTag]()
        for sequence in self.order:
            tag, size = sequence.tag, self._size_of(sequence)
            usage.owner_before[sequence.id] = usage.of_owner[tag.owner]
            usage.request_before[sequence.id] = of_request[tag]
            usage.of_owner[tag.owner] += size
            of_request[tag] += size
        return usage
