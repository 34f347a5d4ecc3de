"""CSV and TSV. The header tells the delimiter."""

import csv
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from shardstep.cluster.api.errors import brief
from shardstep.cluster.batch.formats.header import MAX_HEADER_LINE, Split, find_header, name_cells
from shardstep.cluster.batch.formats.records import MAX_ROW_CHARACTERS, TOO_LONG, Record, Source, Unreadable
from shardstep.cluster.batch.formats.text import Line, check_encoding, find_bad_byte, numbered_lines, open_text

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\ud800"  # Decoding never gives this character. A table of one column has nothing to split.


def read_delimited(source: Source, delimiters: str = _DELIMITERS) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_CHARACTERS))
    text = open_text(source)
    check_encoding(numbered_lines(text), source)
    start = {number: line for number, line in islice(numbered_lines(text), MAX_HEADER_LINE) if line and line.strip()}
    if not start:
        return
    if (header := find_header(_split_each_way(start, delimiters), source)) is None:
        raise Unreadable(source.explain_missing_column(brief(next(iter(start.values())).strip(), 200)))
    width, delimiter = len(header.cells), header.delimiter
    dialect: dict[str, Any] = {
        "delimiter": delimiter if width > 1 else _NO_DELIMITER,
        "skipinitialspace": start[header.line].count(f"{delimiter} ") == width - 1 > 0,
        "strict": True,
    }
    if delimiter == "\t" and _is_unquoted(islice(numbered_lines(text), header.line, None), width, dialect):
        dialect["quoting"] = csv.QUOTE_NONE
    rows = _read_rows(islice(numbered_lines(text), header.line, None), width, dialect, may_be_bare=delimiter == "\t")
    yield from name_cells(header, rows, source)


def _split_each_way(lines: dict[int, str], delimiters: str) -> Iterator[Split]:
    """A line inside a quoted cell is no header."""
    for delimiter in delimiters:
        num_quotes = 0
        for number, line in lines.items():
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if len(cells) > 1 or num_quotes % 2 == 0:
                yield Split(number, cells, delimiter)
            num_quotes += line.count('"')


def _is_unquoted(lines: Iterable[Line], width: int, dialect: dict[str, Any]) -> bool:
    """Most programs write TSV with no quoting. Each line is then a whole row, and some line has a stray quote."""
    has_stray_quote = False
    for number, line in lines:
        if line and line.strip():
            if line.count("\t") != width - 1:
                return False
            try:
                next(csv.reader([line], **dialect))
            except csv.Error as error:  # With one column, a quote that stays open is no sign of anything.
                _refuse_backslashes([(number, line)], dialect)
                has_stray_quote |= width > 1 or "unexpected end" not in str(error)
    return has_stray_quote


def _read_rows(
    rest: Iterator[Line], width: int, dialect: dict[str, Any], may_be_bare: bool
) -> Iterator[tuple[int, list[str] | str]]:
    """Each row's first line, with its cells or its fault. Lines that a stray quote swallowed are read again."""
    taken, ahead = list[Line](), deque[Line]()

    def feed() -> Iterator[str]:
        size = 0
        while line := ahead.popleft() if ahead else next(rest, None):
            taken.append(line)
            if line[1] is None or (size := size + len(line[1])) > MAX_ROW_CHARACTERS + 2:
                raise csv.Error("it is open for longer than a row may be")
            yield line[1]

    while True:
        taken.clear()
        cells: list[str] | str | None
        try:
            if (cells := next(csv.reader(feed(), **dialect), None)) is None:
                return
        except csv.Error as error:
            _refuse_backslashes(taken, dialect)
            ahead.extendleft(reversed(taken[1:]))
            if (line := taken[0][1]) is not None and may_be_bare:
                cells = line.rstrip("\r\n").split("\t")
            else:
                cells = f"A quote in the row is not closed, or is followed by more text: {error}." if line else TOO_LONG
        if isinstance(cells, list) and len(cells) > width and "".join(cells).strip():
            _refuse_backslashes(taken, dialect)
            cells = (
                f"The row has {len(cells)} cells and the header has {width}. "
                f"A cell with {dialect['delimiter']!r} in it must be in double quotes."
            )
        yield taken[0][0], (isinstance(cells, list) and find_bad_byte(",".join(cells))) or cells


def _refuse_backslashes(lines: list[Line], dialect: dict[str, Any]) -> None:
    """For lines that are not a valid row. If they are one in Spark's dialect, other rows would be misread too."""
    texts = [line or "" for _, line in lines]
    if any('\\"' in line for line in texts) and "quoting" not in dialect:
        try:
            next(csv.reader(texts, escapechar="\\", **dialect))
        except csv.Error as error:
            if "unexpected end" not in str(error):  # The cell may go on in the next line.
                return
        raise Unreadable(
            f'writes a quote as \\" on line {lines[0][0]}, as Spark does by default, where CSV has "". Save it with '
            """option("escape", '"'), or as Parquet or JSON Lines"""
        )
