"""The state that every group should be in, and how far each has come towards it."""

import threading
from collections.abc import Callable, Sequence
from itertools import count

from msgspec.structs import replace

from shardstep.cluster.api.errors import InvalidRequest, Unavailable
from shardstep.engine.spec.adapters import Adapter
from shardstep.worker.changes import (
    Answer,
    Become,
    ChangeAdapters,
    CheckWeights,
    GroupCommand,
    NewWeights,
    WeightsVersion,
)

_MAX_FAILURES_OF_A_CHECK = 3  # Files that crash a rank must not use up the pool's restarts.


class GroupStates:
    """One thread at a time changes the target. Each replica's threads say what becomes of its groups.

    A group that joins is sent whatever it has missed, so a change outlives any group that fails during it.
    """

    def __init__(self, sends: Sequence[Callable[[GroupCommand], object]]) -> None:
        self.target = Become()
        self._sends, self._serials = sends, count(1)
        self._changed = threading.Condition()
        self._check: CheckWeights | ChangeAdapters | None = None
        self._adapters: dict[int, Adapter] = {}
        self._has_had_adapters = False
        self._answers: dict[int, Answer] = {}  # The last of each replica that has a group.
        self._loading: set[int] = set()
        self._owed: dict[int, list[Become]] = {}  # The states whose files a replica may still read.
        self._num_losses = 0
        self._is_stopped = False

    def check(self, new: NewWeights) -> WeightsVersion:
        """Returns the version that the files would make, if every group that serves can read them and they fit."""
        with self._changed:
            answers = self._ask(CheckWeights(next(self._serials), new))
            if not answers:
                raise Unavailable("Ranks kept failing while they checked the new weights. The weights are unchanged.")
            for answer in answers:
                if answer.weights is None:
                    raise InvalidRequest(f"{answer.refusal} The weights are unchanged.", "source")
                weights = answer.weights
            return weights

    def add_adapter(self, adapter: Adapter) -> None:
        """When this returns, every group has the adapter, or gets it before any request."""
        with self._changed:
            self._adapters[adapter.number], self._has_had_adapters = adapter, True
            try:
                answers = self._ask(ChangeAdapters(next(self._serials), [*self._adapters], adapter))
                if not answers:
                    raise Unavailable("Ranks kept failing while they loaded the adapter.")
                if refusal := max(answer.refusal for answer in answers):
                    raise InvalidRequest(f"The adapter was not loaded. {refusal}")
            except BaseException:
                self.drop_adapter(adapter.number)
                raise

    def drop_adapter(self, number: int) -> None:
        with self._changed:
            del self._adapters[number]
            self._send_to_all(ChangeAdapters(0, [*self._adapters]))

    def _ask(self, question: CheckWeights | ChangeAdapters) -> list[Answer]:
        """The answer of every group that serves, or none if groups keep failing meanwhile."""
        self._check, most_losses = question, self._num_losses + _MAX_FAILURES_OF_A_CHECK * len(self._sends)
        try:
            self._send_to_all(question)
            self._wait(lambda: (self._answers and self._have_answered(question)) or self._num_losses >= most_losses)
        finally:
            self._check = None
        return [*self._answers.values()] if self._have_answered(question) else []

    def aim(self, weights: WeightsVersion | None = None, is_asleep: bool | None = None) -> None:
        """No group may have a request. What is not given stays as it is."""
        with self._changed:
            is_asleep = self.target.is_asleep if is_asleep is None else is_asleep
            self.target = Become(next(self._serials), weights or self.target.weights, is_asleep)
            for replica in self._answers:
                self._owed[replica].append(self.target)
            self._send_to_all(self.target)

    def await_target(self) -> None:
        """To be awake, one group is enough. To be asleep, none may be loading."""
        with self._changed:
            target = self.target
            self._wait(
                lambda: self._have_answered(target) and (not self._loading if target.is_asleep else self._answers)
            )

    def list_needed_files(self) -> set[str]:
        with self._changed:
            states = [self.target, *(state for owed in self._owed.values() for state in owed)]
            return {path for state in states for path in state.weights.updated}

    def may_start(self) -> bool:
        """While the pool sleeps, a new group would take the trainer's memory. It starts only if an update needs one."""
        with self._changed:
            return bool(self._is_stopped or not self.target.is_asleep or (self._check and not self._answers))

    def await_leave_to_start(self) -> None:
        with self._changed:
            self._changed.wait_for(self.may_start)

    def note_loading(self, replica: int) -> WeightsVersion:
        """Returns the version that the replica's new group is to load."""
        with self._changed:
            self._loading.add(replica)
            self._owed[replica] = [replace(self.target, is_asleep=False)]
            return self.target.weights

    def note_serving(self, replica: int) -> None:
        """Call it before the new group gets any request."""
        with self._changed:
            self._loading.remove(replica)
            for adapter in [None, *self._adapters.values()] if self._has_had_adapters else ():
                self._sends[replica](ChangeAdapters(0, [*self._adapters], adapter))
            if self._owed[replica] == [self.target]:
                self._answers[replica], self._owed[replica] = Answer(self.target.serial), []
            else:
                self._answers[replica], self._owed[replica] = Answer(-1), [self.target]
                self._sends[replica](self.target)
            if self._check:
                self._sends[replica](self._check)
            self._changed.notify_all()

    def is_new_state(self, replica: int, answer: Answer) -> bool:
        """Whether it answers a `Become`. Call it before `note_answer`."""
        with self._changed:
            return any(state.serial == answer.serial for state in self._owed[replica])

    def note_answer(self, replica: int, answer: Answer) -> None:
        with self._changed:
            self._answers[replica] = answer
            self._owed[replica] = [state for state in self._owed[replica] if state.serial > answer.serial]
            self._changed.notify_all()

    def note_loss(self, replica: int) -> None:
        with self._changed:
            self._num_losses += self._answers.pop(replica, None) is not None
            self._loading.discard(replica)
            self._owed.pop(replica, None)
            self._changed.notify_all()

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()

    def _send_to_all(self, command: GroupCommand) -> None:
        for replica in self._answers:
            self._sends[replica](command)
        self._changed.notify_all()

    def _have_answered(self, command: GroupCommand) -> bool:
        return all(answer.serial == command.serial for answer in self._answers.values())

    def _wait(self, is_done: Callable[[], object]) -> None:
        self._changed.wait_for(lambda: self._is_stopped or is_done())
        if self._is_stopped:
            raise Unavailable("The pool closed or failed before the change was complete.")
