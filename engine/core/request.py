"""The scheduler's state for one request: what its choices share, and which of them wait."""

from collections.abc import Sequence as Tokens

from shardstep.engine.core.messages import Admit, RequestTag
from shardstep.engine.core.sequence import Sequence


class RequestState:
    """A choice becomes a `Sequence` only when its turn comes, so a waiting request holds its prompt and rule once."""

    def __init__(self, command: Admit, number: int, num_groups: int, short_context: int | None) -> None:
        self.number = number
        """Its place in the order of arrival."""
        self.tag = RequestTag(command.owner)
        self.priority, self.num_choices = command.priority, command.num_choices
        self.num_prompt_tokens = command.num_prompt_tokens
        outputs = command.resumed or [(choice, ()) for choice in range(command.num_choices)]
        self.unmade: dict[int, Tokens[int]] = {command.sequence_id + choice: output for choice, output in outputs}
        """By sequence id, the output so far of each choice that is no `Sequence` yet."""
        self.sequences: dict[int, Sequence] = {}
        self.waiting: dict[int, Sequence] = {}
        """Those of `sequences` that do not run."""
        self.has_started = False
        self.leader: Sequence | None = None
        """The running choice that is computing the prompt. The others wait to be forked from it."""
        self._command, self._model = command._replace(resumed=()), (num_groups, short_context)

    @property
    def num_running(self) -> int:
        return len(self.sequences) - len(self.waiting)

    @property
    def is_waiting(self) -> bool:
        """Whether it has a choice that could be admitted."""
        return bool(self.waiting or self.unmade) and self.leader is None

    def next_waiting(self) -> Sequence:
        """The choice that was preempted last, or else one that has not run."""
        if not self.waiting:
            sequence = self.make(next(iter(self.unmade)))
            self.waiting[sequence.id] = sequence
        return next(reversed(self.waiting.values()))

    def make(self, sequence_id: int) -> Sequence:
        sequence = Sequence(self._command, sequence_id, self.unmade.pop(sequence_id), self.tag, *self._model)
        self.sequences[sequence_id] = sequence
        return sequence

    def pause(self, sequence: Sequence) -> None:
        self.waiting[sequence.id] = sequence
        if self.leader is sequence:
            self.leader = None

    def remove(self, sequence_id: int) -> Sequence | None:
        self.unmade.pop(sequence_id, None)
        self.waiting.pop(sequence_id, None)
        sequence = self.sequences.pop(sequence_id, None)
        if self.leader is sequence:
            self.leader = None
        return sequence
