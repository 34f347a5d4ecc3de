"""The order in which waiting sequences are admitted."""

import heapq
from collections import OrderedDict

from shardstep.engine.core.sequence import Sequence

PATIENCE_STEPS = 64
OVERDUE_TURN = 8


class WaitingQueue:
    """Those that have run already, then the lowest priority number, then the earliest.

    So that no priority starves, every `OVERDUE_TURN`th newcomer is the one that has waited longest, if that is more
    than `PATIENCE_STEPS` steps.
    """

    def __init__(self) -> None:
        self._resuming: OrderedDict[int, Sequence] = OrderedDict()
        self._arrivals: OrderedDict[int, tuple[int, Sequence]] = OrderedDict()
        self._heap: list[tuple[int, int, int]] = []  # May hold ids that have left.
        self._num_arrived = 0
        self._num_admitted = 0

    def __bool__(self) -> bool:
        return bool(self._resuming or self._arrivals)

    def add(self, sequence: Sequence, step: int) -> None:
        self._num_arrived += 1
        self._arrivals[sequence.id] = (step, sequence)
        heapq.heappush(self._heap, (sequence.priority, self._num_arrived, sequence.id))

    def add_resuming(self, sequence: Sequence, at_front: bool) -> None:
        self._resuming[sequence.id] = sequence
        self._resuming.move_to_end(sequence.id, last=not at_front)

    def first(self, step: int) -> Sequence:
        if self._resuming:
            return next(iter(self._resuming.values()))
        arrival_step, oldest = next(iter(self._arrivals.values()))
        if self._num_admitted % OVERDUE_TURN == OVERDUE_TURN - 1 and step - arrival_step > PATIENCE_STEPS:
            return oldest
        while self._heap[0][2] not in self._arrivals:
            heapq.heappop(self._heap)
        return self._arrivals[self._heap[0][2]][1]

    def admit(self, sequence: Sequence) -> None:
        self._num_admitted += sequence.id in self._arrivals
        self.discard(sequence)

    def discard(self, sequence: Sequence) -> None:
        self._resuming.pop(sequence.id, None)
        self._arrivals.pop(sequence.id, None)
        if len(self._heap) > 2 * len(self._arrivals):
            self._heap = sorted(entry for entry in self._heap if entry[2] in self._arrivals)
