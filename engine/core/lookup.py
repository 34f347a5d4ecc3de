"""Guessing a sequence's next tokens from what followed its last few the last time that they occurred."""

from __future__ import annotations

from array import array

from shardstep.engine.core.odds import Odds

_LENGTHS = (4, 2)  # Of the runs of tokens that are indexed.
_MAX_SLOTS = 1 << 18
_MAX_INDEXED_AT_ONCE = 2048  # So that a long prompt does not hold up one step.
# How often the next token repeats too, by the number of tokens that have, before a request's own record counts.
_PRIORS = (0.25, 0.4, 0.5, 0.65, 0.8, 0.92)
_KIND_OF_LENGTH = (0, 0, 0, 1, 2, 3, 3, 3, *[4] * 8, 5)
_LONGEST = len(_KIND_OF_LENGTH) - 1


class Lookup:
    """A hash table of fixed size has the last place of each run of tokens, so a token's cost does not grow."""

    def __init__(self, token_ids: array[int]) -> None:
        self._token_ids = token_ids
        self._places = array("i", [0]) * min(1 << (4 * len(token_ids) + 4096).bit_length(), _MAX_SLOTS)
        self._num_indexed = max(_LENGTHS)
        self._odds = Odds(_PRIORS)
        self._guess = 0, 0, 0  # Where the last one began, where it was taken from, and the length of its match.

    def guess(self, most: int, least_chance: float) -> list[int]:
        """Up to `most` tokens, for as long as the chance that all are right is at least that."""
        token_ids, end, mask = self._token_ids, len(self._token_ids), len(self._places) - 1
        self._learn()
        stop = min(end, self._num_indexed + _MAX_INDEXED_AT_ONCE)
        for place in range(self._num_indexed, stop):
            for length in _LENGTHS:
                self._places[hash(tuple(token_ids[place - length : place])) & mask] = place
        self._num_indexed = max(stop, self._num_indexed)
        began, last_source, _ = self._guess
        # The text that is being copied comes first: a short run may have occurred in several places.
        sources = [last_source + end - began] if last_source else []
        sources += [self._places[hash(tuple(token_ids[-length:])) & mask] for length in _LENGTHS]
        length, source = max(((self._match(each), each) for each in sources), key=lambda match: match[0])
        if length < min(_LENGTHS):
            return []
        self._guess, guessed, chance = (end, source, length), list[int](), 1.0
        while len(guessed) < most and (chance := chance * self._odds[_kind(length + len(guessed))]) >= least_chance:
            place = source + len(guessed)
            guessed.append(token_ids[place] if place < end else guessed[place - end])
        return guessed

    def _match(self, source: int) -> int:
        """How many of the tokens before that place equal the last ones."""
        token_ids, limit = self._token_ids, min(source, _LONGEST)
        return next((count for count in range(limit) if token_ids[source - 1 - count] != token_ids[~count]), limit)

    def _learn(self) -> None:
        """The last guess is scored against what came, whether or not it was drafted."""
        (began, source, length), token_ids = self._guess, self._token_ids
        for offset in range(min(len(token_ids) - began, _LONGEST) if length else 0):
            is_right = token_ids[began + offset] == token_ids[source + offset]
            self._odds.record(_kind(length + offset), is_right)
            if not is_right:
                break
        self._guess = began, source, 0


def _kind(length: int) -> int:
    return _KIND_OF_LENGTH[min(length, _LONGEST)]
