"""A sequence's known tokens, and what is worked out from them."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from hashlib import sha256
from itertools import count


class History:
    """Tokens are only ever appended, so hashes and counts are brought up to date, never made again."""

    def __init__(self, token_ids: Sequence[int], num_prompt_tokens: int, salt: str = "") -> None:
        self.token_ids = array("i", token_ids)
        self.num_prompt_tokens = num_prompt_tokens
        self._salt, self._marks = salt, ""
        self._prefix_hashes: list[bytes] = []
        self._num_tallied = 0
        self._place_of_id: dict[int, int] = {}
        self._distinct_ids = array("i")
        self._output_counts = array("i")

    def rename(self, mark: str) -> None:
        """From now on, share no prefix with histories that lack this mark."""
        self._marks += mark
        self._prefix_hashes.clear()

    def may_share_with(self, other: History) -> bool:
        return self._salt == other._salt

    def prefix_hash(self, page_index: int, page_size: int) -> bytes:
        """Name every token up to the end of that page. SHA-256, so that no prompt can be crafted to match another's."""
        hashes = self._prefix_hashes
        while len(hashes) <= page_index:
            start = len(hashes) * page_size
            parent = hashes[-1] if hashes else sha256(f"{self._marks} salt {self._salt}".encode()).digest()
            hashes.append(sha256(parent + self.token_ids[start : start + page_size].tobytes()).digest())
        return hashes[page_index]

    def tally(self, drafts: Sequence[int] = ()) -> tuple[array[int], array[int]]:
        """The distinct ids of prompt and output, and how often the output has each, as if it went on with `drafts`."""
        if not self._num_tallied:  # The prompt in one go: a loop over it, for each choice, would hold up the step.
            self._distinct_ids = array("i", dict.fromkeys(self.token_ids[: self.num_prompt_tokens]))
            self._place_of_id = dict(zip(self._distinct_ids, count(), strict=False))
            self._output_counts = array("i", [0]) * len(self._distinct_ids)
            self._num_tallied = self.num_prompt_tokens
        for token_id in self.token_ids[self._num_tallied :]:
            place = self._place_of_id.setdefault(token_id, len(self._distinct_ids))
            if place == len(self._distinct_ids):
                self._distinct_ids.append(token_id)
                self._output_counts.append(0)
            self._output_counts[place] += 1
        self._num_tallied = len(self.token_ids)
        ids, counts = self._distinct_ids[:], self._output_counts[:]
        for token_id in dict.fromkeys(drafts):
            if (place := self._place_of_id.get(token_id, len(ids))) == len(ids):
                ids.append(token_id)
                counts.append(0)
            counts[place] += drafts.count(token_id)
        return ids, counts
