"""What the ledger knows of one open request: enough to carry it on in any group of ranks."""

from array import array

from shardstep.engine.core.messages import Admit

STRIKES_FOR_TRIAL = 2

Key = tuple[str, str]
"""A request's owner and its id."""


class OpenRequest:
    def __init__(self, key: Key, command: Admit, num_bytes: int, hold: float | None) -> None:
        self.key, self.command, self.num_bytes, self.hold = key, command, num_bytes, hold
        self.open_choices = dict.fromkeys(range(command.num_choices))
        """An ordered set."""
        self.has_started = False
        self.weights_version = 0
        self.is_running = False
        """Whether the present group has begun on it."""
        self.strikes = 0
        """How many groups have failed under it since one last decoded for every open choice that has begun.

        A token from a prefill proves too little: each replay gives one, also to a request that then crashes decoding.
        """
        self._outputs: dict[int, array[int]] = {}
        self._num_scores = self._num_scores_in_group = 0
        # For each choice, the tokens that the present group has given it. All but the first come from decoding.
        self._num_in_group: dict[int, int] = {}

    @property
    def sequence_ids(self) -> range:
        """One for each choice. They change when the request moves to another replica."""
        return range(self.command.sequence_id, self.command.sequence_id + self.command.num_choices)

    @property
    def open_ids(self) -> list[int]:
        return [self.command.sequence_id + choice for choice in self.open_choices]

    @property
    def is_suspect(self) -> bool:
        return self.strikes >= STRIKES_FOR_TRIAL

    def tokens_left(self, sequence_id: int) -> int:
        output = self._outputs.get(sequence_id - self.command.sequence_id, ())
        return self.command.max_length - self.command.num_prompt_tokens - len(output)

    def resume(self) -> Admit:
        """The command with which a group starts the request, or carries it on."""
        command = self.command
        self._num_in_group, self._num_scores_in_group = {}, 0
        if self._outputs or 0 < self._num_scores == command.num_prompt_tokens - 1:
            command = command._replace(rule=command.rule._replace(num_prompt_alternatives=-1))
        if not self._outputs:
            return command
        return command._replace(resumed=[(choice, self._outputs.get(choice, ())[:]) for choice in self.open_choices])

    def count_score(self) -> bool:
        """Count the logprob of one more prompt token. Returns False if an earlier group has given it already."""
        self._num_scores_in_group += 1
        is_new = self._num_scores_in_group > self._num_scores
        self._num_scores += is_new
        return is_new

    def add_token(self, choice: int, token_id: int, is_last: bool) -> None:
        if choice not in self._outputs:
            self._outputs[choice] = array("i")
        self._outputs[choice].append(token_id)
        count = self._num_in_group[choice] = self._num_in_group.get(choice, 0) + 1
        if is_last:
            del self.open_choices[choice]
        if self.strikes and (is_last or count == 2):
            decoded = {each for each, number in self._num_in_group.items() if number > 1}
            if decoded and decoded >= self._outputs.keys() & self.open_choices.keys():
                self.strikes = 0
