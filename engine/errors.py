"""Faults of the engine whose message says all there is to say, so that they are shown without a traceback."""


class EngineError(Exception):
    pass


class GroupBroken(EngineError):
    """This rank is well, but another has failed or fallen silent."""
