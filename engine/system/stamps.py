"""Detecting that a file has changed, without reading it."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from shardstep.engine.errors import EngineError


def read_stamp(path: str | os.PathLike[str]) -> str | None:
    """A string that changes whenever the file does, or None if there is no such file.

    It includes the ctime, because a program can restore a file's size and mtime. It leaves out the device number,
    because each node gives a shared file system a different one.
    """
    try:
        status = os.stat(path)
    except OSError:
        return None
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}-{status.st_ino}"


@contextmanager
def unchanged(stamps: Mapping[str, str | None]) -> Iterator[None]:
    """Raises unless each path still has its stamp after the block. That error replaces any that the block raised."""
    try:
        yield
    finally:
        for path, stamp in stamps.items():
            if read_stamp(path) != stamp:
                raise EngineError(f"{path} changed while it was being read. Start again once it has been written.")
