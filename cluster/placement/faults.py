"""The ways in which a wait for a group can end early."""

import sys
from threading import Event

from shardstep.cluster.api.errors import Unavailable


class GroupFailed(Unavailable):
    """A fault that a new group may not have."""


class RoomLost(GroupFailed):
    """The group's room went with a node, which Ray had not noticed when the group was started."""


class Stopping(Exception):
    """The pool is ending."""


def check_wanted(stopping: Event) -> bool:
    """Call it before any call to Ray: after the user's `ray.shutdown`, that would start a Ray without our settings."""
    if not sys.modules["ray"].is_initialized():
        raise Unavailable("Ray was shut down while the pool was open.")
    if stopping.is_set():
        raise Stopping
    return True
