"""The files that an input stands for: itself, or those of a folder or a glob."""

import json
import logging
import posixpath
import re
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from glob import has_magic
from urllib.parse import unquote

from shardstep.cluster.api.errors import InvalidOption
from shardstep.cluster.batch.formats.detect import READERS, suffix_of
from shardstep.cluster.batch.formats.records import Cell
from shardstep.cluster.batch.locations import Location, explaining

logger = logging.getLogger(__name__)

# Notes, checkpoints, Spark's markers and drafts, and Excel's lock files. A partition's column may begin with _.
_HIDDEN = re.compile(r"\.|_[^=]*$|~\$")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
# A folder's shards are all of one kind. JSON, CSV, TSV and Parquet count as one.
_KINDS = {".txt": "text", ".xlsx": "Excel", ".arrow": "Arrow", ".feather": "Arrow"}


@dataclass(frozen=True)
class InputShard:
    location: Location
    columns: dict[str, Cell | None] = field(default_factory=dict)
    """The columns that a partitioned data set keeps in folders named `column=value`."""


def find_shards(source: Location, target: Location) -> list[InputShard]:
    """The input's files in the order of their names, with part-2 before part-10."""
    with explaining("read", source):
        is_folder = source.fs.isdir(source.path)
        if not is_folder and source.fs.exists(source.path):
            return [InputShard(source)]
        root = source.path
        while not is_folder and has_magic(root):
            root = posixpath.dirname(root)
        if is_folder:
            paths = source.fs.find(root, withdirs=False)
        else:
            paths = [path for path in source.fs.glob(source.path) if not source.fs.isdir(path)]
        depth = source.path.count("/") - root.count("/")
        prefix = "".join(f"{part}/" for part in source.name.rstrip("/").split("/")[: -depth or None])
        names = [posixpath.relpath(path, root) for path in sorted(paths, key=_natural)]
        files = {name: Location(source.fs, posixpath.join(root, name), prefix + name) for name in names}
        files = {name: file for name, file in files.items() if not file.is_part_of(target)}
        pattern = source.path.removeprefix(root).split("/")
        shown = {name: file for name, file in files.items() if not _is_hidden(name, pattern)}
        if is_folder:
            shown = _data_among(shown, _find_outputs(files, source))
        elif hidden := [file.name for name, file in files.items() if name not in shown and suffix_of(name) in READERS]:
            logger.info("Left out as hidden: %s.", _some(hidden))
    if not shown:
        raise InvalidOption(_explain_absence(source, is_folder))
    return [InputShard(file, _partition_columns(name)) for name, file in shown.items()]


def _is_hidden(name: str, pattern: list[str]) -> bool:
    """As in a shell, a glob finds a hidden name only if it spells out the name's first character."""
    return ".resume/" in name or any(
        _HIDDEN.match(part) and not any(each[:1] == part[0] and fnmatchcase(part, each) for each in pattern)
        for part in name.split("/")
    )


def _find_outputs(files: dict[str, Location], folder: Location) -> set[str]:
    """The names of earlier jobs' outputs. A folder whose files are not all rows of one table is refused."""
    if "dataset_dict.json" in files:
        splits = json.loads(folder.fs.cat_file(files["dataset_dict.json"].path))["splits"]
        example = posixpath.join(folder.name, splits[0])
        raise InvalidOption(f"{folder.name} has the splits {', '.join(splits)}. Name one of them, as in {example}.")
    if any(name.startswith("_delta_log/") for name in files):
        raise InvalidOption(f"{folder.name} is a Delta table, whose files hold deleted rows too. Export it as Parquet.")
    return {name.removesuffix(".resume/job.json") for name in files if name.endswith(".resume/job.json")}


def _data_among(files: dict[str, Location], outputs: set[str]) -> dict[str, Location]:
    if earlier := [file.name for name, file in files.items() if name in outputs]:
        logger.info("Left out as the output of an earlier job: %s.", _some(earlier))
    files = {name: file for name, file in files.items() if name not in outputs}
    if any(suffix_of(name) == ".arrow" for name in files):  # What `datasets` keeps beside a data set's rows.
        beside = re.compile(r"dataset_info\.json|state\.json|cache-.*\.arrow")
        files = {name: file for name, file in files.items() if not beside.fullmatch(posixpath.basename(name))}
    if others := [file.name for name, file in files.items() if suffix_of(name) not in READERS]:
        logger.warning("Left out for their endings: %s.", _some(others))
    files = {name: file for name, file in files.items() if suffix_of(name) in READERS}
    kinds = {_KINDS.get(suffix_of(name)): file.name for name, file in files.items()}
    copies = [file.name for name, file in files.items() if posixpath.splitext(name)[0] in files]
    if len(kinds) > 1 or copies:
        cause = f"{copies[0]} may be a copy" if copies else f"{_some([*kinds.values()])} are files of different kinds"
        raise InvalidOption(f"Not all of the folder's files may be shards: {cause}. Name the shards with a glob.")
    return files


def _partition_columns(name: str) -> dict[str, Cell | None]:
    pairs = [part.split("=", 1) for part in name.split("/")[:-1] if "=" in part[1:]]
    return {unquote(column): None if value == _HIVE_NULL else Cell(unquote(value)) for column, value in pairs}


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


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + " and more" * (len(names) > 5)


def _natural(path: str) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", path))]
