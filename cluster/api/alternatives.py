"""Compact storage for the likeliest tokens at each position of an answer."""

from array import array
from collections.abc import Iterable


class Alternatives:
    """Eight bytes for each alternative. A dict for each position would take ten times that."""

    def __init__(self) -> None:
        self._ids, self._logprobs = array("i"), array("f")  # The ranks compute logprobs in 32 bits.
        self._starts = array("q", [0])

    def append(self, pairs: Iterable[tuple[int, float]]) -> None:
        for token_id, logprob in pairs:
            self._ids.append(token_id)
            self._logprobs.append(logprob)
        self._starts.append(len(self._ids))

    def since(self, first: int) -> list[dict[int, float]]:
        """From token id to logprob, for each position from `first` on."""
        bounds = zip(self._starts[first:], self._starts[first + 1 :], strict=False)
        return [dict(zip(self._ids[start:end], self._logprobs[start:end], strict=True)) for start, end in bounds]
