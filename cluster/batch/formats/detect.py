"""Which reader a file needs."""

import bz2
import gzip
import lzma
import posixpath
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any

import pyarrow as pa

from shardstep.cluster.batch.formats.arrow import read_arrow, read_parquet
from shardstep.cluster.batch.formats.delimited import read_delimited
from shardstep.cluster.batch.formats.excel import read_excel
from shardstep.cluster.batch.formats.json_rows import read_json
from shardstep.cluster.batch.formats.plain import read_plain
from shardstep.cluster.batch.formats.records import Record, Source, Unreadable

READERS: dict[str, Callable[[Source], Iterator[Record]]] = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": read_delimited,
    ".tsv": partial(read_delimited, delimiters="\t,;|"),
    ".parquet": read_parquet,
    ".arrow": read_arrow,
    ".feather": read_arrow,
    ".xlsx": read_excel,
    ".txt": read_plain,
}
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"\x28\xb5\x2f\xfd": partial(pa.CompressedInputStream, compression="zstd"),
    rb"BZh.1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}


def suffix_of(name: str) -> str:
    return posixpath.splitext(re.sub(r"\.(gz|zstd?|bz2|xz)$", "", name.lower()))[1]


def read_records(source: Source) -> Iterator[Record]:
    """Compression and Parquet are known by their first bytes, and so is JSON in a file whose ending says nothing."""
    start = source.file.read(256)
    source.file.seek(0)
    if decompress := next((each for mark, each in _DECOMPRESSORS.items() if re.match(mark, start)), None):
        with tempfile.TemporaryFile() as copy:  # The readers go back to the start.
            shutil.copyfileobj(decompress(source.file), copy)
            copy.seek(0)
            yield from read_records(source._replace(file=copy))
        return
    suffix = ".parquet" if start.startswith(b"PAR1\x15") else suffix_of(source.name)
    suffix = f".{source.format}" if source.format else suffix
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        raise Unreadable("is an old or password-protected Office file. Save it as .xlsx without a password, or as CSV")
    if start.startswith(b"PK\3\4") and suffix != ".xlsx":
        raise Unreadable("is a zip archive. Unpack it or, if it is an Excel workbook, give --format xlsx")
    if suffix not in READERS and start.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")[:1] not in b"{[":
        raise Unreadable(f"has no ending that tells its format ({', '.join(READERS)}). --format names it")
    yield from READERS.get(suffix, read_json)(source)
