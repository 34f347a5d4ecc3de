"""The scheduler's state for one choice of one request."""

from __future__ import annotations

from array import array

from shardstep.engine.core.history import History
from shardstep.engine.core.messages import NO_TOKEN, Admit, FinishReason


class Sequence:
    """Known tokens, and a count of how many of them planned steps have put in the cache."""

    def __init__(self, command: Admit, choice: int, num_groups: int) -> None:
        self.id = command.sequence_id + choice
        self.rule = command.rule._replace(choice=command.rule.choice + choice)
        self.priority = command.priority
        self.holds_pages = command.holds_pages
        self.history = History(command.token_ids, command.num_prompt_tokens, self.rule.cache_salt)
        self.token_ids = self.history.token_ids
        self.num_computed = 0
        self.has_started = choice > 0
        self.forks: list[Sequence] = []
        """The further choices, which wait for this one's prefill."""
        self.pending: list[int] = []
        """For each token that a planned step samples and that is not committed yet, its index in that step."""
        is_scored = self.rule.num_prompt_alternatives >= 0 and choice == 0
        self.unscored = range(command.num_prompt_tokens - 1 if is_scored else 0)
        """The positions whose logits are yet to give prompt logprobs."""

        self.tables = [array("i") for _ in range(num_groups)]
        self.num_dropped = [0] * num_groups
        """How many entries at the start of each table have left the window."""
        self.num_published = 0
        self.duplicates: list[tuple[int, int]] = []
        """The group and index of each full page for which an equal one was published already."""
        self.is_swapped = False
        """If so, the tables name pages of the swap space."""

        self._max_length = command.max_length
        self._needs_last_token = self.rule.runs_on_host

    @property
    def num_to_compute(self) -> int:
        length = len(self.token_ids) + len(self.pending)
        # Nothing follows the last token, so it needs no place in the cache.
        if length >= self._max_length or (self.pending and self._needs_last_token):
            return 0
        return length - self.num_computed

    def next_token_ids(self, count: int) -> array[int]:
        token_ids = self.token_ids[self.num_computed : self.num_computed + count]
        if len(token_ids) < count:
            token_ids.append(~self.pending[-1])
        return token_ids

    def commit(self, token_id: int) -> FinishReason | None:
        """Take the oldest pending token, and say why the sequence ends with it, if it does."""
        del self.pending[0]
        if token_id == NO_TOKEN:
            return "error"
        self.token_ids.append(token_id)
        if token_id in self.rule.stop_token_ids:
            return "stop"
        return "length" if len(self.token_ids) >= self._max_length else None
