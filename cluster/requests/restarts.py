"""Whether a failed group is replaced, and how soon."""

from enum import Enum, auto

_FIRST_WAIT_SECONDS, _MAX_WAIT_SECONDS = 0.5, 30.0
_SETTLED_SECONDS = 60.0
STRIKES_FOR_TRIAL = 2
"""A request that has run in that many failed groups without a new token is tried alone."""


class Blame(Enum):
    GROUP = auto()
    """No request was running."""
    UNKNOWN = auto()
    REQUEST = auto()


class Restarts:
    """Counts failures in a row. One that a request may have caused cannot end the pool until a later one is not."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._num_counted = self._num_unexplained = 0

    def note_progress(self) -> None:
        self._num_counted = self._num_unexplained = 0

    def wait_after(self, blame: Blame, uptime: float) -> float | None:
        """Seconds until the next start, or None to give up. A group that had long been idle was a sound one."""
        if blame is Blame.REQUEST:
            self._num_unexplained = 0
            return 0.0
        if blame is Blame.UNKNOWN:
            self._num_unexplained += 1
        else:
            if uptime > _SETTLED_SECONDS:
                self.note_progress()
            self._num_counted += 1
        in_a_row = self._num_counted + min(self._num_unexplained, STRIKES_FOR_TRIAL)
        if not self._limit or (blame is Blame.GROUP and in_a_row > self._limit):
            return None
        num_earlier = self._num_counted + self._num_unexplained - 1
        return min(_FIRST_WAIT_SECONDS * 2.0 ** min(num_earlier - 1, 10), _MAX_WAIT_SECONDS) if num_earlier else 0.0
