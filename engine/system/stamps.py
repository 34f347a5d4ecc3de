"""Telling that a file has not been written to, without reading it."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from shardstep.engine.errors import EngineError


def read_stamp(path: str | os.PathLike[str]) -> str | None:
    """None if there is no such file. A program can put back a file's size and mtime, but not its ctime.

    The device is left out, because each node gives a shared file system a number of its own.
    """
    try:
        status = os.stat(path)
    except OSError:
        return None
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}-{status.st_ino}"


@contextmanager
def unchanged(stamps: Mapping[str, str | None]) -> Iterator[None]:
    """Fails unless each path still has its stamp afterwards. A change also explains any other failure inside."""
    try:
        yield
    finally:
        for path, stamp in stamps.items():
            if read_stamp(path) != stamp:
                raise EngineError(f"{path} changed while it was being read. Start again once it has been written.")
