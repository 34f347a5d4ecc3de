"""Which adapters a step may use, when the running sequences have more than there are slots."""

from collections.abc import Collection

from shardstep.engine.core.sequence import Sequence

TURN_STEPS = 64  # Long enough that filling a slot costs little beside it.


class AdapterTurns:
    """Adapters take turns in the order in which they began to wait. A sequence sits out the steps between."""

    def __init__(self, num_slots: int) -> None:
        self._num_slots = num_slots
        self._steps_had: dict[int, int] = {}
        self._waiting: dict[int, None] = {}

    def begin_step(self, running: Collection[Sequence]) -> None:
        """Sets `sits_out` for each. It costs nothing while no adapter is in use."""
        if not (self._steps_had or self._waiting):
            return
        used = {sequence.adapter_number for sequence in running}
        self._steps_had = {number: steps + 1 for number, steps in self._steps_had.items() if number in used}
        self._waiting = {number: None for number in self._waiting if number in used}
        for number in list(self._waiting):
            if len(self._steps_had) == self._num_slots:
                longest, steps = next(iter(self._steps_had.items()))
                if steps < TURN_STEPS:
                    break
                del self._steps_had[longest]
                self._waiting[longest] = None
            del self._waiting[number]
            self._steps_had[number] = 0
        for sequence in running:
            sequence.sits_out = sequence.adapter_number in self._waiting

    def admit(self, sequence: Sequence) -> None:
        if (number := sequence.adapter_number) and number not in self._steps_had:
            if len(self._steps_had) < self._num_slots:
                self._steps_had[number] = 0
            else:
                self._waiting[number] = None
        sequence.sits_out = number in self._waiting
