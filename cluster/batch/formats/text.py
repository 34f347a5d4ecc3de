"""The lines that the text formats are made of."""

import codecs
import io
from collections.abc import Iterable, Iterator
from typing import IO

from shardstep.cluster.batch.formats.records import MAX_ROW_CHARACTERS, Source, Unreadable

Line = tuple[int, str | None]
"""A line's number and its text with its ending, or None for a line over the limit."""

_BYTE_ORDER_MARKS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
    (codecs.BOM_UTF8,): "utf-8-sig",
}


def open_text(source: Source) -> IO[str]:
    """A byte that cannot be decoded becomes a lone surrogate, so that its line can be named."""
    start = source.file.read(64)
    source.file.seek(0)
    encoding = next((name for marks, name in _BYTE_ORDER_MARKS.items() if start.startswith(marks)), source.encoding)
    if encoding is None and start.count(b"\0") > 1:
        raise Unreadable("is binary, or UTF-16 without a BOM. For the latter, give --encoding utf-16-le")
    return io.TextIOWrapper(source.file, encoding or "utf-8", errors="surrogateescape", newline="")


def numbered_lines(text: IO[str]) -> Iterator[Line]:
    """Each line, from the start of the file. A line over the limit is never held whole."""
    number = text.seek(0)
    while line := text.readline(MAX_ROW_CHARACTERS + 2):
        number += 1
        is_too_long = len(line) > MAX_ROW_CHARACTERS and len(line.rstrip("\r\n")) > MAX_ROW_CHARACTERS
        while is_too_long and line and not line.endswith(("\n", "\r")):
            line = text.readline(MAX_ROW_CHARACTERS)
        # Files that were joined end to end have byte order marks inside.
        yield number, None if is_too_long else line.removeprefix("\N{BOM}")


def find_bad_byte(text: str) -> str | None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return f"The row is not valid UTF-8, at character {error.start + 1}. --encoding names another encoding."
    return None


def check_encoding(lines: Iterable[Line], source: Source) -> None:
    """A damaged line in a UTF-8 file is one bad row. If most lines beyond ASCII are bad, the file is not UTF-8."""
    balance, first_bad = 0, None
    for number, line in () if source.encoding else lines:
        if line and not line.isascii():
            is_bad = find_bad_byte(line) is not None
            balance, first_bad = balance + (1 if is_bad else -1), first_bad or (number if is_bad else None)
    if balance > 0:
        raise Unreadable(
            f"is not valid UTF-8, first on line {first_bad}. Save it as UTF-8, or name its encoding: Excel and Notepad "
            "in Western Europe and the Americas write --encoding cp1252"
        )
