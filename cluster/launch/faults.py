"""The ways in which a wait for a group can end early."""

from shardstep.cluster.api.errors import Unavailable


class GroupFailed(Unavailable):
    """A fault that a new group may not have."""


class PlacementLost(GroupFailed):
    """A node of the group had died, and the cluster had not noticed that when the group was started."""


class Stopping(Exception):
    """The pool is closing or has failed."""
