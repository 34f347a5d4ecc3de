"""Reading the whole input, once, before a model is loaded for it."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import IO, Any

from shardstep.cluster.api.errors import InvalidOption, ShardstepError, brief
from shardstep.cluster.batch.formats.detect import read_records
from shardstep.cluster.batch.formats.records import Source, Unreadable, normalise
from shardstep.cluster.batch.locations import explaining
from shardstep.cluster.batch.rows import Row, RowReader
from shardstep.cluster.batch.shards import InputShard
from shardstep.cluster.batch.spool import Spool


@dataclass(frozen=True)
class InputSummary:
    bytes_digest: str
    """A digest of the shards' bytes, in order. It leaves out their names, which may change."""
    rows_digest: str
    """A digest of the rows as they were read, which a file's ending or its folder's name can change."""
    has_openai_rows: bool
    is_all_openai: bool


def read_input(shards: Sequence[InputShard], reader: RowReader, spool: Spool) -> InputSummary:
    bytes_digest, rows_digest, kinds = hashlib.sha256(), hashlib.sha256(), set()
    for shard in shards:
        with explaining("read", shard.location), shard.location.reading() as file:
            bytes_digest.update(hashlib.file_digest(file, "sha256").digest())
            file.seek(0)
            for row in _read_rows(file, shard, reader):
                spool.add_row(row)
                kinds.add(row.is_openai)
                facts = [row.line, row.id, row.prompts, row.sampling, row.extra, bool(row.error)]
                rows_digest.update(json.dumps(facts, default=_without_defaults).encode())
    if not spool.num_rows:
        others = f" Nor have the other {len(shards) - 1:,} files." if len(shards) > 1 else ""
        raise ShardstepError(f"{shards[0].location.name} has no rows.{others}")
    return InputSummary(bytes_digest.hexdigest(), rows_digest.hexdigest(), True in kinds, kinds - {None} == {True})


def _read_rows(file: IO[bytes], shard: InputShard, reader: RowReader) -> Iterator[Row]:
    source = Source(file, shard.location.name, reader.named_columns, reader.flags.encoding, reader.flags.format)
    seen: set[str] = set()
    first, has_prompts = None, False
    try:
        for record in read_records(source):
            if shard.columns and not record.error:
                own = set(map(normalise, record.columns))
                record.columns |= {name: cell for name, cell in shard.columns.items() if normalise(name) not in own}
            row = reader.read(source.name, record)
            if not has_prompts and not record.error:
                first = first or list(record.columns)
                seen.update(name for name in map(normalise, record.columns) if name in source.prompt_names)
                has_prompts = row.is_openai or len(seen) >= max(len(source.named_columns), 1)
            yield row
    except Unreadable as error:
        raise ShardstepError(f"{source.name} {error}.") from None
    if first is not None and not has_prompts:
        missing = source._replace(named_columns=[name for name in source.named_columns if name not in seen])
        raise InvalidOption(f"{source.name} {missing.explain_missing_column(brief(first, 200))}.")


def _without_defaults(value: Any) -> dict[str, Any]:
    """A dataclass as JSON. Defaults are left out, so that adding a field changes no stored digest."""
    return {each.name: item for each in fields(value) if (item := getattr(value, each.name)) != each.default}
