"""Reading the whole input, once, before a model is loaded for it."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

from shardstep.cluster.api.errors import InvalidOption, ShardstepError, brief
from shardstep.cluster.batch.formats.detect import read_records
from shardstep.cluster.batch.formats.records import Source, Unreadable, normalise
from shardstep.cluster.batch.locations import Location, explaining
from shardstep.cluster.batch.rows import RowReader
from shardstep.cluster.batch.spool import Spool


@dataclass(frozen=True)
class Survey:
    digest: str
    """Of the shards' bytes, in order. Their names may change."""
    has_openai: bool
    has_own: bool


def read_input(shards: Sequence[Location], reader: RowReader, spool: Spool) -> Survey:
    digest, kinds = hashlib.sha256(), set()
    has_prompts, columns = False, None
    for shard in shards:
        with explaining("read", shard), _open(shard) as file:
            content: Any = file
            digest.update(hashlib.file_digest(content, "sha256").digest())
            file.seek(0)
            try:
                for record in read_records(Source(file, shard.name, reader.prompt_names)):
                    row = reader.read(shard.name, record)
                    spool.add_row(row)
                    kinds.add(row.is_openai)
                    if not has_prompts and not record.error:
                        columns = columns or list(record.columns)
                        has_prompts = row.is_openai or any(normalise(n) in reader.prompt_names for n in record.columns)
            except Unreadable as error:
                raise ShardstepError(f"{shard.name} {error}.") from None
    if columns and not has_prompts:
        raise InvalidOption(
            f"No row has a column {' or '.join(reader.prompt_names)}; the first has {brief(columns, 200)}. "
            "--prompt-field names the column to use."
        )
    return Survey(digest.hexdigest(), True in kinds, False in kinds)


@contextmanager
def _open(shard: Location) -> Iterator[IO[bytes]]:
    """A remote file or a pipe is copied, so that it is read only once."""
    if shard.is_local and os.path.isfile(shard.path):
        with open(shard.path, "rb") as file:
            yield file
        return
    with tempfile.TemporaryFile() as copy:
        with open(shard.path, "rb") if shard.is_local else shard.fs.open(shard.path, "rb") as file:
            shutil.copyfileobj(file, copy, 1 << 22)
        copy.seek(0)
        yield copy
