"""One job at a time for an output."""

import json
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from filelock import FileLock, Timeout

from shardstep.cluster.api.errors import ShardstepError
from shardstep.cluster.batch.locations import Location
from shardstep.cluster.launch.processes import Process

logger = logging.getLogger(__name__)

_BEAT_SECONDS, _STALE_SECONDS = 2.0, 12.0


def locked(folder: Location, target: Location) -> AbstractContextManager[Callable[[], None]]:
    """The context gives a check to make before each write, which raises if another job has taken over."""
    refusal = ShardstepError(f"Another job is writing {target.name}. Wait for it or stop it, or give another output.")
    return _file_lock(folder, refusal) if folder.is_local else _lease(folder, refusal)


@contextmanager
def _file_lock(folder: Location, refusal: ShardstepError) -> Iterator[Callable[[], None]]:
    os.makedirs(folder.path, exist_ok=True)
    lock = FileLock(f"{folder.path}/lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise refusal from None
    try:
        yield lambda: None
    finally:
        with suppress(OSError):
            if os.listdir(folder.path) == ["lock"]:  # The job never began.
                os.remove(lock.lock_file)
                os.rmdir(folder.path)
        lock.release()


@contextmanager
def _lease(folder: Location, refusal: ShardstepError) -> Iterator[Callable[[], None]]:
    """An object store has no locks, but can create an object only if there is none. The holder keeps rewriting its
    lease. If it stops, the next job creates the lease with the next number, and the highest number holds.
    """

    def newest() -> int:
        return max((int(lease.path.rpartition("-")[2]) for lease in folder.children("lease-")), default=0)

    def write(mode: str) -> None:
        content = [Process.own(), time.monotonic_ns()]  # The time only makes each version differ from the last.
        folder.fs.pipe_file(f"{folder.path}/lease-{own}", json.dumps(content).encode(), mode=mode)

    def check() -> None:
        if newest() != own:
            raise refusal

    def keep() -> None:
        while not released.wait(_BEAT_SECONDS):
            with suppress(Exception):  # The job's own writes report a store that is down.
                check()
                write("overwrite")

    if "s3" not in folder.fs.protocol:  # S3 has no folders, and this would make a misspelt bucket.
        folder.fs.makedirs(folder.path, exist_ok=True)
    own, released = newest() + 1, threading.Event()
    if own > 1 and _is_kept(folder.extended(f"/lease-{own - 1}")):
        raise refusal
    try:
        write("create")
    except FileExistsError:
        raise refusal from None
    keeper = threading.Thread(target=keep, name="shardstep-lease", daemon=True)
    keeper.start()
    try:
        yield check
    finally:
        released.set()
        keeper.join()
        with suppress(Exception):
            check()
            for lease in folder.children("lease-"):
                lease.remove()


def _is_kept(lease: Location) -> bool:
    """Whether the lease's holder lives. The lease is watched for changes, since two hosts' clocks may differ."""
    with suppress(FileNotFoundError):
        first = lease.fs.cat_file(lease.path)
        with suppress(ValueError):  # The holder is in the middle of writing the lease.
            if (holder := Process(*json.loads(first)[0])).is_within_reach:
                return holder.exists
        logger.info("Waiting up to %g s to see whether the job that last wrote here still runs.", _STALE_SECONDS)
        deadline = time.monotonic() + _STALE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(_BEAT_SECONDS / 4)
            if lease.fs.cat_file(lease.path) != first:
                return True
    return False
