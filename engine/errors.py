"""Errors whose message is written for the user, so that they are shown without a traceback."""


class EngineError(Exception):
    pass


class GroupBroken(EngineError):
    """This rank is healthy, but another rank has failed or stopped answering."""


class Diverged(EngineError):
    """The ranks have made different plans. Nobody can tell which of them is wrong."""
