"""The scheduler's state for one choice of one request."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections.abc import Iterable

from shardstep.engine.core.history import History
from shardstep.engine.core.lookup import Lookup
from shardstep.engine.core.messages import NO_TOKEN, Admit, FinishReason, RequestTag


class Sequence:
    """Known tokens, and a count of how many of them planned steps have put in the cache."""

    def __init__(
        self,
        command: Admit,
        sequence_id: int,
        output: Iterable[int],
        tag: RequestTag,
        num_groups: int,
        short_context: int | None,
    ) -> None:
        choice = sequence_id - command.sequence_id
        self.id, self.tag, self.num_choices = sequence_id, tag, command.num_choices
        self.rule = command.rule._replace(choice=command.rule.choice + choice)
        self.holds_pages = command.holds_pages
        self.adapter_number, self.sits_out = self.rule.adapter_number, False
        """It sits out while other adapters have their turn."""
        self.history = History(
            command.token_ids, command.num_prompt_tokens, f"{self.adapter_number} {self.rule.cache_salt}"
        )
        self.token_ids = self.history.token_ids
        self.token_ids.extend(output)
        self.num_computed = 0
        self.pending: list[int] = []
        """For each token that a planned step samples and that is not committed yet, its index in that step."""
        is_scored = self.rule.num_prompt_alternatives >= 0 and choice == 0
        self.unscored = range(command.num_prompt_tokens - 1 if is_scored else 0)
        """The positions whose logits are yet to give prompt logprobs."""

        self.tables = [array("i") for _ in range(num_groups)]
        self.num_dropped = [0] * num_groups
        """How many entries at the start of each table have left the window."""
        self.num_published = 0
        self.num_borrowed = 0
        """How many of its pages other sequences were using already when it took them."""
        self.duplicates: list[tuple[int, int]] = []
        """The group and index of each full page for which an equal one was published already."""
        self.is_swapped = False
        """If so, the tables name pages of the swap space."""
        self.states: dict[int, int] = {}
        """The slots of recurrent state that it uses, by the number of tokens that each sums up."""
        self.snapshots: list[int] = []
        """The lengths at which its state is to be kept for later requests, or has been, in ascending order."""
        self.lookup: Lookup | None = None
        """Made when it is first drafted for."""
        self.is_long, self._short_context = False, short_context or command.max_length
        self.outgrow()

        self.runs_on_host = self.rule.runs_on_host
        """If so, its next token waits for the last, and rank 0 may put it off. The last is then computed again."""

        self._max_length = min(command.max_length, len(self.token_ids) + (command.max_new_tokens or command.max_length))

    @property
    def num_to_compute(self) -> int:
        length = len(self.token_ids) + len(self.pending)
        # Nothing follows the last token, so it needs no place in the cache.
        if length >= self._max_length or self.sits_out or (self.pending and self.runs_on_host):
            return 0
        return length - self.num_computed if self.is_long or length <= self._short_context else 0

    @property
    def has_outgrown(self) -> bool:
        return not self.is_long and len(self.token_ids) > self._short_context

    def outgrow(self) -> None:
        """Take the long context's frequencies, if it needs them. What is in the cache for it is then of no use."""
        if self.has_outgrown:
            self.is_long = True
            self.history.rename("long")

    def next_token_ids(self, count: int) -> array[int]:
        token_ids = self.token_ids[self.num_computed : self.num_computed + count]
        if len(token_ids) < count:
            token_ids.append(~self.pending[-1])
        return token_ids

    @property
    def max_drafts(self) -> int:
        """How many tokens could follow the one that its newest step samples."""
        limit = self._max_length if self.is_long else min(self._max_length, self._short_context + 1)
        return limit - self.num_computed - 1

    def append(self, token_id: int) -> FinishReason | None:
        """Take a sampled token, and say why the sequence ends with it, if it does."""
        if token_id == NO_TOKEN:
            return "error"
        self.token_ids.append(token_id)
        stop_ids = self.rule.stop_token_ids
        if (place := bisect_left(stop_ids, token_id)) < len(stop_ids) and stop_ids[place] == token_id:
            return "stop"
        return "length" if len(self.token_ids) >= self._max_length else None
