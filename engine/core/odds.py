"""How often a request's guesses of each kind have been right."""

from collections.abc import Sequence

_PRIOR_WEIGHT, _MAX_WEIGHT = 3, 32


class Odds:
    """A running mean for each kind, which starts at a prior and later follows the recent guesses."""

    def __init__(self, priors: Sequence[float]) -> None:
        self._chances, self._weights = list(priors), [_PRIOR_WEIGHT] * len(priors)

    def __getitem__(self, kind: int) -> float:
        return self._chances[kind]

    def record(self, kind: int, is_right: bool) -> None:
        self._weights[kind] = min(self._weights[kind] + 1, _MAX_WEIGHT)
        self._chances[kind] += (is_right - self._chances[kind]) / self._weights[kind]
