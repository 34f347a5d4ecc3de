"""Whether a failed group is replaced, and how soon."""

from enum import Enum, auto

_FIRST_WAIT_SECONDS, _MAX_WAIT_SECONDS = 0.5, 30.0
_SETTLED_SECONDS = 10.0
_SEARCH_FAILURES = 5  # The most that it takes to trace a request, before the failure that proves it.


class Blame(Enum):
    GROUP = auto()
    """It failed as it loaded, or under its probe."""
    IDLE = auto()
    """It had no request."""
    UNKNOWN = auto()
    REQUEST = auto()


class Restarts:
    """Counts failures in a row. Those that a request may have caused get leeway, so that it can be found."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._num_counted = self._num_unexplained = 0

    def note_progress(self) -> None:
        self._num_counted = self._num_unexplained = 0

    def wait_after(self, blame: Blame, uptime: float) -> float | None:
        """Seconds until the next start, or None to give up."""
        if blame is Blame.REQUEST:
            self._num_unexplained = 0
            return 0.0
        if blame is Blame.IDLE and uptime > _SETTLED_SECONDS:
            self.note_progress()
        self._num_unexplained += blame is Blame.UNKNOWN
        self._num_counted += blame is not Blame.UNKNOWN
        in_a_row = self._num_counted + self._num_unexplained
        if not self._limit or in_a_row > self._limit + (_SEARCH_FAILURES if blame is Blame.UNKNOWN else 0):
            return None
        return min(_FIRST_WAIT_SECONDS * 2.0 ** min(in_a_row - 2, 10), _MAX_WAIT_SECONDS) if in_a_row > 1 else 0.0
