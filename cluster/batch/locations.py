"""Where a job's files are: local paths or fsspec URLs."""

import os
import posixpath
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from shardstep.cluster.api.errors import InvalidOption, ShardstepError, describe
from shardstep.cluster.launch.ray.internals import WORKING_DIR_COPY

_NOT_WRITTEN = (".csv", ".tsv", ".xlsx", ".arrow", ".feather", ".gz", ".zip", ".zst", ".bz2", ".xz")


@dataclass(frozen=True)
class Location:
    fs: Any
    path: str
    name: str
    """The path or URL as the user would write it, for messages."""

    @classmethod
    def of(cls, name: str) -> "Location":
        if "://" not in name:  # fsspec would take colons in a file's name for a chain of protocols.
            return cls(LocalFileSystem(), os.path.abspath(os.path.expanduser(name)), name)
        try:
            fs, path = fsspec.core.url_to_fs(name, use_listings_cache=False)
        except (ValueError, ImportError) as error:
            raise InvalidOption(f"Cannot use {name}: {describe(error)}") from None
        return cls(fs, path.rstrip("/"), name)

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def is_in_ray_copy(self) -> bool:
        return self.is_local and WORKING_DIR_COPY in os.path.realpath(self.path)

    def is_part_of(self, output: "Location") -> bool:
        """Whether this is that output, or a file of its state."""
        is_within = self.path == output.path or self.path.startswith(f"{output.path}.resume/")
        return bool(self.fs.protocol == output.fs.protocol and is_within)

    def extended(self, ending: str) -> "Location":
        return Location(self.fs, self.path + ending, self.name + ending)

    def size(self) -> int | None:
        """None if there is no such file."""
        with suppress(FileNotFoundError):
            return int(self.fs.size(self.path))
        return None

    def children(self, prefix: str) -> list["Location"]:
        with suppress(FileNotFoundError):
            names = sorted(posixpath.basename(path) for path in self.fs.ls(self.path, detail=False))
            return [self.extended(f"/{name}") for name in names if name.startswith(prefix)]
        return []

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            self.fs.rm_file(self.path)  # fsspec's rm and mv would take brackets in a name for a glob.

    @contextmanager
    def reading(self) -> Iterator[Any]:
        """A local file that can be read many times. A remote file or a pipe is copied into one."""
        with open(self.path, "rb") if self.is_local else self.fs.open(self.path, "rb") as file:
            if self.is_local and os.path.isfile(self.path):
                yield file
                return
            with tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(file, copy, 1 << 22)
                copy.seek(0)
                yield copy

    @contextmanager
    def replacing(self, draft: "Location") -> Iterator[IO[bytes]]:
        """Write this file by way of a draft, so that it appears whole or not at all."""
        with self.fs.open(draft.path, "wb") as file:
            yield file
            if self.is_local:
                file.flush()
                os.fsync(file.fileno())
        (os.replace if self.is_local else self.fs.cp_file)(draft.path, self.path)
        draft.remove()


@contextmanager
def explaining(verb: str, location: Location, advice: str = "") -> Iterator[None]:
    """Turn any error into one that names the location. Each remote file system raises its own exception types."""
    try:
        yield
    except ShardstepError:
        raise
    except sqlite3.OperationalError as error:
        raise ShardstepError(f"Cannot write the job's temporary file (in TMPDIR): {error}.{advice}") from None
    except Exception as error:
        cause = getattr(error, "strerror", None) or describe(error)
        raise ShardstepError(f"Cannot {verb} {location.name}: {cause.rstrip('.')}.{advice}") from error


def check_target(target: Location, shards: list[Location]) -> None:
    if target.is_in_ray_copy:
        raise InvalidOption(
            f"{target.name} would be written to Ray's temporary copy of the job's working directory, which is never "
            "sent back and is deleted later. Give an absolute path on the cluster, or a URL such as s3://."
        )
    if target.path.lower().endswith(_NOT_WRITTEN) or target.name == "-":
        raise InvalidOption(f"Cannot write {target.name}: the output is a file of JSON Lines, or a .parquet one.")
    exists = target.is_local and os.path.exists(target.path)
    for shard in shards:
        if shard.is_part_of(target) or (exists and shard.is_local and os.path.samefile(shard.path, target.path)):
            raise InvalidOption(f"{target.name} is the input file.")
    with explaining("write", target):
        is_folder = target.name.endswith("/") or "/" not in target.path or target.fs.isdir(target.path)
    if is_folder or (exists and not os.path.isfile(target.path)):
        raise InvalidOption(f"{target.name} must be a regular file, so that the job can resume.")
    if target.is_local and not os.path.isdir(os.path.dirname(target.path)):
        raise ShardstepError(f"Cannot write {target.name}: there is no folder {os.path.dirname(target.name)}.")
