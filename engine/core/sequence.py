"""The scheduler's state for one stream of tokens."""

from array import array
from hashlib import sha256
from typing import Literal

from shardstep.engine.core.messages import NO_TOKEN, Admit


class Sequence:
    """Known tokens, and a count of how many of them planned steps have put in the cache."""

    def __init__(self, command: Admit, page_size: int) -> None:
        self.id = command.sequence_id
        self.rule = command.rule
        self.token_ids = array("i", command.token_ids)
        self.pages = array("i")
        self.num_computed = 0
        self.num_published = 0
        self.has_started = False
        self.pending: list[int] = []
        """For each token that a planned step samples and that is not committed yet, its index in that step."""
        self._max_length = command.max_length
        self._stop_token_ids = frozenset(command.stop_token_ids)
        self._page_size = page_size
        self._prefix_hashes: list[bytes] = []

    @property
    def num_to_compute(self) -> int:
        length = len(self.token_ids) + len(self.pending)
        # Nothing follows the last token, so it needs no place in the cache.
        return length - self.num_computed if length < self._max_length else 0

    def next_token_ids(self, count: int) -> "array[int]":
        token_ids = self.token_ids[self.num_computed : self.num_computed + count]
        if len(token_ids) < count:
            token_ids.append(~self.pending[-1])
        return token_ids

    def prefix_hash(self, page_index: int) -> bytes:
        """Name every token up to the end of that page. SHA-256, so that no prompt can be crafted to match another's."""
        hashes, size = self._prefix_hashes, self._page_size
        while len(hashes) <= page_index:
            start = len(hashes) * size
            parent = hashes[-1] if hashes else b""
            hashes.append(sha256(parent + self.token_ids[start : start + size].tobytes()).digest())
        return hashes[page_index]

    def commit(self, token_id: int) -> Literal["stop", "length", "error"] | None:
        """Take the oldest pending token, and say why the sequence ends with it, if it does."""
        del self.pending[0]
        if token_id == NO_TOKEN:
            return "error"
        self.token_ids.append(token_id)
        if token_id in self._stop_token_ids:
            return "stop"
        return "length" if len(self.token_ids) >= self._max_length else None
