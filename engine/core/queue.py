"""The order in which waiting requests are admitted."""

import heapq
from collections import OrderedDict
from collections.abc import Callable

from shardstep.engine.core.request import RequestState

PATIENCE_STEPS = 64
OVERDUE_EVERY = 8


class OwnerQueue:
    """One owner's requests that have a choice waiting.

    Of those that have started, the one with the fewest running choices is next. New ones are in order of priority, then
    of arrival. So that no priority starves, every `OVERDUE_EVERY`th is the one that has waited longest, if that is more
    than `PATIENCE_STEPS` steps.
    """

    def __init__(self) -> None:
        self._started: dict[int, RequestState] = {}
        self._new: OrderedDict[int, tuple[int, RequestState]] = OrderedDict()  # With the step at which each came.
        # Heaps of tuples that end in a request's number. They may hold requests that have left.
        self._by_priority: list[tuple[int, ...]] = []
        self._by_size: list[tuple[int, ...]] = []
        self._num_admitted = 0

    def __bool__(self) -> bool:
        return bool(self._started or self._new)

    def update(self, request: RequestState, step: int) -> None:
        number = request.number
        if request.is_waiting and not request.has_started:
            if number not in self._new:
                self._new[number] = (step, request)
                heapq.heappush(self._by_priority, (request.priority, number))
                heapq.heappush(self._by_size, (request.num_choices, request.num_prompt_tokens, number))
            return
        if self._new.pop(number, None):
            self._num_admitted += request.has_started
            for heap in (self._by_priority, self._by_size):
                if len(heap) > 2 * len(self._new):
                    heap[:] = sorted(entry for entry in heap if entry[-1] in self._new)
        if request.is_waiting:
            self._started[number] = request
        else:
            self._started.pop(number, None)

    def first_started(self) -> RequestState | None:
        return min(self._started.values(), key=lambda request: (request.num_running, request.number), default=None)

    def first_new(self, step: int) -> RequestState | None:
        if self._new and self._num_admitted % OVERDUE_EVERY == OVERDUE_EVERY - 1:
            arrival_step, oldest = next(iter(self._new.values()))
            if step - arrival_step > PATIENCE_STEPS:
                return oldest
        return self._top(self._by_priority)

    def contenders(self) -> list[RequestState]:
        """Those that may cut in. The smallest is among them, so that it need not wait behind one that cannot."""
        found = (self.first_started(), self._top(self._by_priority), self._top(self._by_size))
        return list(dict.fromkeys(request for request in found if request))

    def _top(self, heap: list[tuple[int, ...]]) -> RequestState | None:
        while heap and heap[0][-1] not in self._new:
            heapq.heappop(heap)
        return self._new[heap[0][-1]][1] if heap else None


class WaitingQueue:
    """A queue for each owner."""

    def __init__(self) -> None:
        self._queues: OrderedDict[str, OwnerQueue] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._queues)

    def update(self, request: RequestState, step: int, was_served: bool = False) -> None:
        """Call it whenever one of the request's choices starts or stops waiting."""
        owner = request.tag.owner
        if owner not in self._queues:
            self._queues[owner] = OwnerQueue()
        self._queues[owner].update(request, step)
        if not self._queues[owner]:
            del self._queues[owner]
        elif was_served:
            self._queues.move_to_end(owner)

    def by_need(self, usage_of: Callable[[str], int]) -> list[OwnerQueue]:
        """The owner that uses least comes first, and among equals the one that was served longest ago."""
        owners = sorted(self._queues, key=usage_of) if len(self._queues) > 1 else self._queues
        return [self._queues[owner] for owner in owners]
