"""The digest of a model's file, with as little reading as will do."""

import fcntl
import hashlib
import os
import re
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from shardstep.cluster.api.errors import ShardstepError, describe, engine_errors_as
from shardstep.engine.system.stamps import read_stamp, unchanged

_HASHES: dict[str, Callable[[], Any]] = {"xxh3": xxhash.xxh3_128, "sha256": hashlib.sha256}
_MIN_REMEMBERED_BYTES = 1 << 20
_NUM_THREADS = 8


@dataclass(frozen=True)
class FileDigest:
    digest: str
    """The name of the hash, a colon, and its value."""
    stamp: str | None
    """The file's size, times and inode when it had these bytes. None if the hub gave the digest."""


def digest_files(
    folder: Path, names: Iterable[str], is_snapshot: bool, known: Mapping[str, FileDigest]
) -> dict[str, FileDigest]:
    """A file is not read if it has the stamp that `known` gives. A snapshot is a folder in the hub's cache."""

    def digest(name: str) -> tuple[str, FileDigest]:
        try:
            return name, _digest_file(folder / name, is_snapshot and name.endswith(".safetensors"), known.get(name))
        except OSError as error:
            raise ShardstepError(f"Cannot read {folder / name}: {error.strerror or describe(error)}.") from error

    with engine_errors_as(ShardstepError), ThreadPoolExecutor(_NUM_THREADS) as threads:
        return dict(threads.map(digest, names))


def _digest_file(path: Path, is_hub_weights: bool, known: FileDigest | None) -> FileDigest:
    stamp = read_stamp(path)
    if stamp and known and known.stamp == stamp:
        return known
    with unchanged({str(path): stamp}):
        status = path.stat()
        _await_next_tick(status.st_ctime_ns)
        # The hub's cache names a blob by its SHA-256, and then links to it. A later write would show in its ctime.
        if is_hub_weights and path.is_symlink() and status.st_ctime_ns <= path.lstat().st_ctime_ns:
            return FileDigest(f"sha256:{path.readlink().name}", stamp)
        kind = "sha256" if is_hub_weights else "xxh3"
        is_large = status.st_size >= _MIN_REMEMBERED_BYTES
        return FileDigest(_hash_once(path, kind, stamp) if is_large else _hash(path, kind), stamp)


def _await_next_tick(ctime_ns: int) -> None:
    """A file system's clock moves in ticks, and a second write within one tick would leave the stamp as it is."""
    tick = 0.02 if ctime_ns % 10**9 else 2.0
    if 0 < (remaining := ctime_ns / 1e9 + tick - time.time()) <= tick:
        time.sleep(remaining)


def _hash_once(path: Path, kind: str, stamp: str | None) -> str:
    """Keeps the digest under the file's stamp in the user's cache. One of a node's ranks hashes, and the rest wait."""
    from platformdirs import user_cache_path  # Imported late, so that the GPU checks run without the package.

    with ExitStack() as stack:
        try:
            folder = user_cache_path("shardstep", ensure_exists=True) / "digests"
            folder.mkdir(exist_ok=True)
            entry = stack.enter_context(open(folder / f"{kind}-{stamp}", "a+b", buffering=0))
            fcntl.flock(entry, fcntl.LOCK_EX)
            remembered = os.pread(entry.fileno(), 256, 0)
        except OSError:
            return _hash(path, kind)
        if re.fullmatch(rb"xxh3:[0-9a-f]{32}\n|sha256:[0-9a-f]{64}\n", remembered):
            return remembered.decode().strip()
        with unchanged({str(path): stamp}):
            digest = _hash(path, kind)
        with suppress(OSError):
            entry.truncate(0)
            entry.write(f"{digest}\n".encode())
        return digest


def _hash(path: Path, kind: str) -> str:
    with path.open("rb", buffering=0) as file:
        return f"{kind}:{hashlib.file_digest(file, _HASHES[kind]).hexdigest()}"
