"""The ways in which a wait for a group can end early."""

from shardstep.cluster.api.errors import Unavailable


class GroupFailed(Unavailable):
    """A fault that a new group may not have."""


class RoomLost(GroupFailed):
    """The group's room went with a node, which Ray had not noticed when the group was started."""


class Stopping(Exception):
    """The pool is ending."""
