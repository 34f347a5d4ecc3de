"""Which reader a file needs."""

import gzip
import posixpath
from collections.abc import Callable, Iterator
from typing import IO, cast

from shardstep.cluster.batch.formats.json_rows import read_json
from shardstep.cluster.batch.formats.parquet import read_parquet
from shardstep.cluster.batch.formats.records import Record, Source, Unreadable, read_plain
from shardstep.cluster.batch.formats.table import read_table

READERS: dict[str, Callable[[Source], Iterator[Record]]] = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": read_table,
    ".tsv": read_table,
    ".parquet": read_parquet,
    ".txt": read_plain,
}


def suffix_of(name: str) -> str:
    return posixpath.splitext(name.lower().removesuffix(".gz"))[1]


def read_records(source: Source) -> Iterator[Record]:
    """gzip and Parquet are known by their first bytes, and so is JSON in a file whose ending says nothing."""
    if _peek(source.file).startswith(b"\x1f\x8b"):
        source = source._replace(file=cast(IO[bytes], gzip.GzipFile(fileobj=source.file)))
    start, reader = _peek(source.file), READERS.get(suffix_of(source.name))
    if start.startswith(b"PAR1\x15"):
        reader = read_parquet
    elif reader is None and start.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")[:1] in b"{[":
        reader = read_json
    if reader is None:
        raise Unreadable(f"has no ending that tells its format. These are read: {', '.join(READERS)}")
    return reader(source)


def _peek(file: IO[bytes]) -> bytes:
    start = file.read(256)
    file.seek(0)
    return start
