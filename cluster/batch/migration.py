"""Resuming a job that was stored in format 1.

Format 1 has no digest of the rows as they were read, and some files are now read differently. Such a job goes on only
if each stored result still belongs to the row at its place, and that row still means what it did.
"""

import hashlib
import json
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardstep.cluster.api.errors import ShardstepError
from shardstep.cluster.batch.chats import NOT_A_LIST, is_chat
from shardstep.cluster.batch.formats.delimited import EMPTY_SURPLUS
from shardstep.cluster.batch.formats.detect import suffix_of
from shardstep.cluster.batch.formats.records import PROMPT_COLUMNS, Cell, Record, normalise
from shardstep.cluster.batch.rows import Row, RowReader
from shardstep.cluster.batch.shards import InputShard
from shardstep.cluster.batch.spec import InputFlags
from shardstep.cluster.batch.tool_columns import TOOL_COLUMNS
from shardstep.cluster.models.files import ModelFiles
from shardstep.cluster.models.identity import Identity, identify, name_changes
from shardstep.cluster.openai.encoding import to_json
from shardstep.engine.core.sampling import SAMPLING_FIELDS, Sampling

# What a job of format 1 did unasked, as today's flags.
_IMPLIED_FLAGS: dict[str, Any] = {"row_settings": True, "last_answer": "keep", "encoding": "utf-8"}
DATA_IN_FORMAT_1 = (
    *TOOL_COLUMNS,
    "max_reasoning_tokens",
    "skip_special_tokens",
    "cache_salt",
    "logprobs_mode",
    "adapter",
)
"""The columns that are settings now, and stay data in a job that began in format 1."""
# Parts of the errors of rows that a job of format 1 would have answered.
_NEW_ERRORS = (EMPTY_SURPLUS, NOT_A_LIST)
_HASHED_END_BYTES = 1 << 20  # Format 1 hashed this much at each end of a model's file.


def upgrade_manifest(stored: dict[str, Any]) -> dict[str, Any]:
    settings = stored["settings"] | _IMPLIED_FLAGS
    return stored | {"rows": None, "model": settings.pop("model"), "settings": settings, "began_in_format": 1}


def with_implied_flags(flags: InputFlags) -> InputFlags:
    """Add what format 1 did unasked, so that the command which began the job also resumes it."""
    return replace(flags, **{name: value for name, value in _IMPLIED_FLAGS.items() if getattr(flags, name) is None})


def confirming_flags(flags: InputFlags, shards: Sequence[InputShard]) -> dict[str, str]:
    """Those of the flags that an ambiguous file needs now, and that only confirm how format 1 read it."""
    is_text = flags.format == "txt" and all(suffix_of(shard.location.name) == ".txt" for shard in shards)
    column = {"prompt_field": flags.prompt_field} if flags.prompt_field in PROMPT_COLUMNS else {}
    return column | ({"format": "txt"} if is_text else {})


def compare_model(stored: str, files: ModelFiles, current: Identity) -> tuple[str | None, str]:
    """The job's commit, and what has changed since. Format 1 stored the commit, or else one hash of the folder."""
    if len(stored) != 40:
        return None, "" if files.commit or stored == _hash_folder(files) else "its folder's files are not the same"
    if files.commit in (stored, None):
        return stored, ""
    try:
        return stored, name_changes(identify(ModelFiles(files.name, stored, files.with_code)).files, current.files)
    except ShardstepError:
        return stored, "that commit cannot be fetched to compare them"


def refuse_newer_files(stored: object, files: ModelFiles, created: int) -> None:
    """Format 1 hashed only the ends of a large file, so only the file's mtime can vouch for its middle."""
    if not isinstance(stored, str) or files.commit:
        return
    loaded = {files.folder / name for name in (*files.descriptions, *files.layout.weights)}
    whole = {path for path in _hashed_paths(files) if path.stat().st_size <= 2 * _HASHED_END_BYTES}
    if newer := sorted(str(path) for path in loaded - whole if int(path.stat().st_mtime) > created):
        raise ShardstepError(
            f"{newer[0]} was written after this job began, and the earlier release that began the job did not record "
            f"all of that file. If the model is only a new copy of the same files, run `touch -d @{created} "
            f"{shlex.join(newer)}` and resume: no finished row is lost. If the model has changed, give another "
            "output, or add --overwrite to start again."
        )


def _hashed_paths(files: ModelFiles) -> list[Path]:
    """The files that format 1 hashed, whether they were loaded or not."""
    patterns = ["*config.json", "*token*.json", "*.safetensors.index.json", "vocab.*", "merges.txt", "*.model"]
    patterns += ["*.jinja", "*.safetensors", *(["*.py"] if files.with_code else [])]
    return sorted({path for pattern in patterns for path in files.folder.glob(pattern)})


def _hash_folder(files: ModelFiles) -> str:
    digest = hashlib.sha256()
    for path in _hashed_paths(files):
        with path.open("rb") as file:
            digest.update(f"{path.name} {path.stat().st_size}".encode() + file.read(_HASHED_END_BYTES))
            file.seek(max(path.stat().st_size - _HASHED_END_BYTES, 0))
            digest.update(file.read())
    return digest.hexdigest()


class Format1Reader(RowReader):
    """Reads rows as `RowReader` does, and keeps the first sign that format 1 read one of them differently."""

    def __init__(self, defaults: Sampling, flags: InputFlags, shards: Sequence[InputShard]) -> None:
        super().__init__(defaults, flags, DATA_IN_FORMAT_1)
        names = (name for shard in shards for name in shard.columns if normalise(name) in SAMPLING_FIELDS)
        self.difference = next((f"the folders' names now set {name}" for name in names), None)

    def read(self, source: str, record: Record) -> Row:
        row = super().read(source, record)
        self.difference = self.difference or next(self._find_changes(record, row), None)
        return row

    def compare(self, row: Row, stored: dict[str, Any]) -> None:
        """A row that failed stays failed, however it is read now."""
        if self.difference or stored.get("error") or "extra" not in stored:
            return
        if row.error or [stored["id"], stored["extra"]] != json.loads(to_json([row.id, row.extra])):
            change = f"fails: {row.error.rstrip('.')}" if row.error else "has another id or other columns"
            self.difference = f"line {row.line} of {row.source} now {change}"

    def _find_changes(self, record: Record, row: Row) -> Iterator[str]:
        where = f"line {row.line} of {row.source}"
        if row.error and any(part in row.error for part in _NEW_ERRORS):
            yield f"{where} now fails: {row.error.rstrip('.')}"
        for name, cell in () if row.error or row.is_openai else record.columns.items():
            if isinstance(cell, Cell) and cell and self._was_text(normalise(name), cell, row):
                yield f"{name} on {where} is no longer plain text"
            if normalise(name) == "system" and name not in row.extra and "system" not in self.named_columns:
                yield f"{name} on {where} is now the chat's system message"

    def _was_text(self, name: str, cell: str, row: Row) -> bool:
        """Whether format 1 took as text a cell that is now a missing value, a list or a chat."""
        if name in ("stop", "regex"):
            return getattr(row.sampling, name) != cell and not "".join(cell.split()).startswith(('["', "[]"))
        if name in (self.named_columns or ["prompt"]) and name != "messages" and row.prompts:
            return is_chat(row.prompts[0]) and row.prompts[0][-1].get("content") != cell
        return False
