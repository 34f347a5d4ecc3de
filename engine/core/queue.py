"""The order in which waiting requests are admitted."""

import heapq
from collections import OrderedDict
from collections.abc import Callable

from shardstep.engine.core.request import Request

PATIENCE_STEPS = 64
OVERDUE_TURN = 8


class OwnerQueue:
    """One owner's requests that have a choice waiting.

    A preempted request comes first. New ones are in order of priority, then of their number of choices, then of
    arrival. So that none starves, every `OVERDUE_TURN`th is the one that has waited longest, if that is more than
    `PATIENCE_STEPS` steps. Between a new request and one that is partly running, the smaller `claim` decides.
    """

    def __init__(self, gang_size: int) -> None:
        self._gang_size = gang_size
        self._started: dict[int, Request] = {}
        self._arrivals: OrderedDict[int, tuple[int, Request]] = OrderedDict()
        self._heap: list[tuple[int, int, int]] = []  # May hold requests that have left.
        self._num_admitted = 0

    def __bool__(self) -> bool:
        return bool(self._started or self._arrivals)

    def claim(self, request: Request) -> int:
        """How many running choices the request counts as having, once its next one runs.

        Up to `gang_size` choices count together from the start. Requests with equal `n` therefore do not take slots
        from each other, and their choices run side by side on one copy of the prompt.
        """
        return max(request.num_running + 1, min(request.num_choices, self._gang_size))

    def update(self, request: Request, step: int) -> None:
        number = request.number
        if request.is_waiting and not request.has_started:
            if number not in self._arrivals:
                self._arrivals[number] = (step, request)
                heapq.heappush(self._heap, (request.priority, self.claim(request), number))
            return
        if self._arrivals.pop(number, None):
            self._num_admitted += request.has_started
            if len(self._heap) > 2 * len(self._arrivals):
                self._heap = sorted(entry for entry in self._heap if entry[2] in self._arrivals)
        if request.is_waiting:
            self._started[number] = request
        else:
            self._started.pop(number, None)

    def first(self, step: int) -> Request:
        return self.heads(step)[0]

    def heads(self, step: int | None = None) -> list[Request]:
        """The first started request and the first new one, in order. Without `step`, none is overdue."""
        heads = [min(self._started.values(), key=self._rank)] if self._started else []
        if self._arrivals:
            heads.append(self._first_arrival(step))
        return sorted(heads, key=self._rank)

    def _rank(self, request: Request) -> tuple[int, bool, int]:
        is_preempted = request.has_started and not request.num_running
        return 0 if is_preempted else self.claim(request), not request.has_started, request.number

    def _first_arrival(self, step: int | None) -> Request:
        arrival_step, oldest = next(iter(self._arrivals.values()))
        is_its_turn = self._num_admitted % OVERDUE_TURN == OVERDUE_TURN - 1
        if is_its_turn and step is not None and step - arrival_step > PATIENCE_STEPS:
            return oldest
        while self._heap[0][2] not in self._arrivals:
            heapq.heappop(self._heap)
        return self._arrivals[self._heap[0][2]][1]


class WaitingQueue:
    """A queue for each owner. The owner that uses least goes next, and among equals the one served longest ago."""

    def __init__(self, gang_size: int) -> None:
        self._gang_size = gang_size
        self._queues: OrderedDict[str, OwnerQueue] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._queues)

    def update(self, request: Request, step: int, was_served: bool = False) -> None:
        """Call it whenever one of the request's choices starts or stops waiting."""
        owner = request.tag.owner
        if owner not in self._queues:
            self._queues[owner] = OwnerQueue(self._gang_size)
        self._queues[owner].update(request, step)
        if not self._queues[owner]:
            del self._queues[owner]
        elif was_served:
            self._queues.move_to_end(owner)

    def neediest(self, usage_of: Callable[[str], int]) -> OwnerQueue:
        owners = self._queues
        return owners[min(owners, key=usage_of) if len(owners) > 1 else next(iter(owners))]
