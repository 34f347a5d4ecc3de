"""Resuming a job that was stored in format 1.

Format 1 has no digest of the rows as they were read, and some files are now read differently. Such a job goes on only
if each stored result still belongs to the row at its place, and that row still means what it did.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from shardstep.cluster.api.sampling import Sampling
from shardstep.cluster.batch.chats import is_chat
from shardstep.cluster.batch.formats.detect import suffix_of
from shardstep.cluster.batch.formats.records import Cell, Record, normalise
from shardstep.cluster.batch.rows import Row, RowReader
from shardstep.cluster.batch.settings import SAMPLING_FIELDS
from shardstep.cluster.batch.shards import Shard
from shardstep.cluster.batch.spec import InputFlags
from shardstep.cluster.openai.encoding import to_json

# What a job of format 1 did unasked, as today's flags.
_IMPLIED_FLAGS: dict[str, Any] = {"row_settings": True, "last_answer": "keep", "encoding": "utf-8"}


def upgrade_manifest(stored: dict[str, Any]) -> dict[str, Any]:
    settings = stored["settings"] | _IMPLIED_FLAGS
    return stored | {"rows": None, "model": settings.pop("model"), "settings": settings, "began_in_format": 1}


def with_implied_flags(flags: InputFlags) -> InputFlags:
    """So that the command which began the job also resumes it."""
    return replace(flags, **{name: value for name, value in _IMPLIED_FLAGS.items() if getattr(flags, name) is None})


def implied_format(shards: Sequence[Shard]) -> str | None:
    """A .txt file that looks like a table needs --format now. Format 1 took each of its lines as a prompt."""
    return "txt" if all(suffix_of(shard.location.name) == ".txt" for shard in shards) else None


class Format1Reader(RowReader):
    """Reads rows as `RowReader` does, and keeps the first sign that format 1 read one of them differently."""

    def __init__(self, defaults: Sampling, flags: InputFlags, shards: Sequence[Shard]) -> None:
        super().__init__(defaults, flags)
        names = (name for shard in shards for name in shard.columns if normalise(name) in SAMPLING_FIELDS)
        self.difference = next((f"the folders' names now set {name}" for name in names), None)

    def read(self, source: str, record: Record) -> Row:
        row = super().read(source, record)
        for name, cell in record.columns.items():
            if isinstance(cell, Cell) and cell and not row.error and self._was_text(normalise(name), cell, row):
                self.difference = self.difference or f"{name} on line {row.line} of {source} is no longer plain text"
        return row

    def compare(self, row: Row, stored: dict[str, Any]) -> None:
        """A row that failed stays failed, however it is read now."""
        if self.difference or stored.get("error") or "extra" not in stored:
            return
        if row.error or [stored["id"], stored["extra"]] != json.loads(to_json([row.id, row.extra])):
            change = f"fails: {row.error.rstrip('.')}" if row.error else "has another id or other columns"
            self.difference = f"line {row.line} of {row.source} now {change}"

    def _was_text(self, name: str, cell: str, row: Row) -> bool:
        """Whether format 1 took as text a cell that is now a missing value, a list or a chat."""
        if name in ("stop", "regex"):
            return getattr(row.sampling, name) != cell and not "".join(cell.split()).startswith(('["', "[]"))
        if name in (self.named_columns or ["prompt"]) and name != "messages" and row.prompts:
            return is_chat(row.prompts[0]) and row.prompts[0][-1].get("content") != cell
        return False
