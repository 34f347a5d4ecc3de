"""Where a job's files are: local paths or fsspec URLs, and the shards that an input stands for."""

import logging
import os
import posixpath
import re
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from glob import has_magic
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from shardstep.cluster.api.errors import InvalidOption, ShardstepError, describe
from shardstep.cluster.batch.formats.detect import READERS, suffix_of

logger = logging.getLogger(__name__)

_RAY_COPY = "/runtime_resources/working_dir_files/"


@dataclass(frozen=True)
class Location:
    fs: Any
    path: str
    name: str
    """As the user would write it."""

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
        return self.is_local and _RAY_COPY in os.path.realpath(self.path)

    def extended(self, ending: str) -> "Location":
        return Location(self.fs, self.path + ending, self.name + ending)

    def size(self) -> int | None:
        """None if there is no such file."""
        try:
            return int(self.fs.size(self.path))
        except FileNotFoundError:
            return None

    def children(self, prefix: str) -> list["Location"]:
        try:
            names = sorted(posixpath.basename(path) for path in self.fs.ls(self.path, detail=False))
        except FileNotFoundError:
            return []
        return [self.extended(f"/{name}") for name in names if name.startswith(prefix)]


@contextmanager
def explaining(verb: str, location: Location, advice: str = "") -> Iterator[None]:
    """Each remote file system has errors of its own kinds."""
    try:
        yield
    except ShardstepError:
        raise
    except sqlite3.OperationalError as error:
        raise ShardstepError(f"Cannot write the job's temporary file (in TMPDIR): {error}.{advice}") from None
    except Exception as error:
        cause = getattr(error, "strerror", None) or describe(error)
        raise ShardstepError(f"Cannot {verb} {location.name}: {cause.rstrip('.')}.{advice}") from error


def find_shards(source: Location, target: Location) -> list[Location]:
    """In the order of their names, with numbers counted as numbers."""
    with explaining("read", source):
        is_folder = source.fs.isdir(source.path)
        if not is_folder and source.fs.exists(source.path):
            return [source]
        root = source.path
        while not is_folder and has_magic(root):
            root = posixpath.dirname(root)
        if is_folder:
            paths = source.fs.find(root, withdirs=False)
        else:
            paths = [path for path in source.fs.glob(source.path) if not source.fs.isdir(path)]
    depth = source.path.count("/") - root.count("/")
    prefix = "".join(f"{part}/" for part in source.name.rstrip("/").split("/")[: -depth or None])
    shards = [Location(source.fs, path, prefix + posixpath.relpath(path, root)) for path in sorted(paths, key=_natural)]
    shards = [shard for shard in shards if not _is_part_of(shard, target)]
    if is_folder:
        shards = _data_among(shards, root)
    if not shards:
        raise InvalidOption(_explain_absence(source, is_folder))
    return shards


def check_target(target: Location, shards: list[Location]) -> None:
    if target.is_in_ray_copy:
        raise InvalidOption(
            f"{target.name} would be written to Ray's temporary copy of the job's working directory, which is never "
            "sent back and is deleted later. Give an absolute path on the cluster, or a URL such as s3://."
        )
    if target.path.lower().endswith((".gz", ".csv", ".tsv", ".xlsx", ".zip", ".zst")) or target.name == "-":
        raise InvalidOption(f"Cannot write {target.name}: the output is a file of JSON Lines, or a .parquet one.")
    exists = target.is_local and os.path.exists(target.path)
    for shard in shards:
        if _is_part_of(shard, target) or (exists and shard.is_local and os.path.samefile(shard.path, target.path)):
            raise InvalidOption(f"{target.name} is the input file.")
    with explaining("write", target):
        is_folder = target.name.endswith("/") or "/" not in target.path or target.fs.isdir(target.path)
    if is_folder or (exists and not os.path.isfile(target.path)):
        raise InvalidOption(f"{target.name} must be a regular file, so that the job can resume.")
    if target.is_local and not os.path.isdir(os.path.dirname(target.path)):
        raise ShardstepError(f"Cannot write {target.name}: there is no folder {os.path.dirname(target.name)}.")


def _is_part_of(shard: Location, target: Location) -> bool:
    return shard.fs.protocol == target.fs.protocol and (
        shard.path == target.path or shard.path.startswith(f"{target.path}.resume/")
    )


def _data_among(files: list[Location], root: str) -> list[Location]:
    """Markers and checksums, such as _SUCCESS, are passed over in silence."""
    outputs = {file.path.removesuffix(".resume/job.json") for file in files if file.path.endswith(".resume/job.json")}
    files = [file for file in files if not re.search(r"/[._]|\.resume/", file.path.removeprefix(root))]
    if earlier := [file for file in files if file.path in outputs]:
        logger.info("Left out as the output of an earlier job: %s.", ", ".join(file.name for file in earlier[:5]))
    files = [file for file in files if file.path not in outputs]
    shards = [file for file in files if suffix_of(file.path) in READERS]
    texts = [shard for shard in shards if suffix_of(shard.path) == ".txt"]
    if 0 < len(texts) < len(shards):
        raise InvalidOption(
            f"{texts[0].name} may be prompts or a note, since the other files of its folder are not plain text. "
            "Name the shards with a glob."
        )
    if others := [file.name for file in files if suffix_of(file.path) not in READERS]:
        logger.warning("Left out for their endings: %s%s.", ", ".join(others[:5]), " and more" * (len(others) > 5))
    return shards


def _explain_absence(source: Location, is_folder: bool) -> str:
    if is_folder:
        return f"The folder {source.name} has no file that ends in {', '.join(READERS)}."
    if not source.is_in_ray_copy:
        return f"There is no file {source.name}."
    return (
        f"There is no file {source.name} in Ray's copy of the job's working directory. The upload leaves out what "
        ".gitignore, .rayignore or `excludes` name. Give an absolute path on the cluster or a URL such as s3://, or "
        "submit with RAY_RUNTIME_ENV_IGNORE_GITIGNORE=1."
    )


def _natural(path: str) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", path))]
