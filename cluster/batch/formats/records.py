"""What the readers give, and the lines that the text formats are made of."""

import codecs
import io
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

MAX_ROW_CHARACTERS = 16 << 20
TOO_LONG = f"The row has more than {MAX_ROW_CHARACTERS:,} characters, which is the limit."


class Unreadable(Exception):
    """Where the rows of a file begin and end cannot be told. The message follows the file's name."""


@dataclass
class Record:
    line: int
    columns: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    delimiter: str | None = None
    """Of a table, all of whose cells are text."""


class Source(NamedTuple):
    file: IO[bytes]
    name: str
    prompt_names: Collection[str]
    """The columns that can hold a prompt, normalised. By these a header is known."""


def normalise(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def open_text(file: IO[bytes]) -> IO[str]:
    """Line endings are kept. A byte that is not UTF-8 becomes a lone surrogate, so that only its own row fails."""
    start = file.read(64)
    file.seek(0)
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif start.count(b"\0") > 1 or start.startswith((b"PK\3\4", b"\x28\xb5\x2f\xfd", b"BZh91AY", b"\xfd7zXZ")):
        raise Unreadable("is binary, a spreadsheet, compressed with other than gzip, or UTF-16 without a BOM")
    else:
        encoding = "utf-8-sig"
    return io.TextIOWrapper(file, encoding, errors="surrogateescape", newline="")


def numbered_lines(text: IO[str]) -> Iterator[tuple[int, str | None]]:
    """Each with its ending. One over the limit is None, and is never held whole."""
    number = 0
    while line := text.readline(MAX_ROW_CHARACTERS + 2):
        number += 1
        if len(line) <= MAX_ROW_CHARACTERS or len(line.rstrip("\r\n")) <= MAX_ROW_CHARACTERS:
            yield number, line
            continue
        while line and not line.endswith(("\n", "\r")):
            line = text.readline(MAX_ROW_CHARACTERS)
        yield number, None


def find_bad_byte(text: str) -> str | None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return f"The row is not valid UTF-8, at character {error.start + 1}. Save the file as UTF-8."
    return None


def read_plain(source: Source) -> Iterator[Record]:
    name = next(iter(source.prompt_names))
    for number, line in numbered_lines(open_text(source.file)):
        if line is None:
            yield Record(number, error=TOO_LONG)
        elif line.strip():
            error = find_bad_byte(line)
            yield Record(number, {} if error else {name: line.rstrip("\r\n").removeprefix("\N{BOM}")}, error)
