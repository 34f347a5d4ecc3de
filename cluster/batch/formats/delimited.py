"""CSV and TSV. The header tells the delimiter."""

import csv
import logging
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from shardstep.cluster.api.errors import brief
from shardstep.cluster.batch.formats.header import MAX_HEADER_LINE, SplitLine, find_header, measure_width, name_cells
from shardstep.cluster.batch.formats.records import MAX_ROW_CHARACTERS, TOO_LONG, Record, Source, Unreadable
from shardstep.cluster.batch.formats.text import Line, check_encoding, find_bad_byte, numbered_lines, open_text

logger = logging.getLogger(__name__)

EMPTY_SURPLUS = "An empty cell at its end counts too."
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\ud800"  # Decoding never gives this character. A table of one column has nothing to split.
# A quoted cell with \" in it, up to its closing quote or to the end of the text.
_SPARK_CELL = re.compile(r'(?:^|[,;\t|])"(?:[^"\\]|\\[^"])*+\\"(?:[^"\\]|\\.)*+(?:"[,;\t|\r\n]|"?\Z)', re.DOTALL)


def read_delimited(source: Source, delimiters: str = _DELIMITERS) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_CHARACTERS))
    text = open_text(source)
    check_encoding(numbered_lines(text), source)
    start = [line or "" for _, line in islice(numbered_lines(text), MAX_HEADER_LINE)]
    if not (first := next(filter(None, map(str.strip, start)), None)):
        return
    if (header := find_header(list(_split_each_way(start, delimiters)), source)) is None:
        raise Unreadable(source.explain_missing_column(brief(first, 200)))
    width, delimiter = len(header.cells), header.delimiter
    dialect: dict[str, Any] = {
        "delimiter": delimiter if width > 1 else _NO_DELIMITER,
        "skipinitialspace": start[header.line - 1].count(f"{delimiter} ") == width - 1 > 0,
        "strict": True,
    }
    if delimiter == "\t" and _is_unquoted(islice(numbered_lines(text), header.line, None), width, dialect):
        logger.warning("%s has quotes that TSV's quoting does not allow, so all its quotes are text.", source.name)
        dialect["quoting"] = csv.QUOTE_NONE
    rows = _read_rows(islice(numbered_lines(text), header.line, None), width, dialect, is_tsv=delimiter == "\t")
    yield from name_cells(header, rows, source)


def _split_each_way(lines: list[str], delimiters: str) -> Iterator[SplitLine]:
    """Each line at each delimiter. A line that continues a quoted cell is left out, since it cannot be the header."""
    readers = [csv.reader(lines, delimiter=delimiter, skipinitialspace=True) for delimiter in delimiters]
    row_ends = set.intersection(*({0, *(reader.line_num for _ in reader)} for reader in readers))
    for index, line in enumerate(lines):
        for delimiter in delimiters if index in row_ends else ():
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            yield SplitLine(index + 1, cells, measure_width(next(csv.reader([line], delimiter=delimiter))), delimiter)


def _is_unquoted(lines: Iterable[Line], width: int, dialect: dict[str, Any]) -> bool:
    """Whether a TSV file has no quoting, as most programs write it: each line is a row, and one has a stray quote."""
    has_stray_quote = False
    for _, line in lines:
        if line and line.strip():
            if line.count("\t") != width - 1:
                return False
            try:
                next(csv.reader([line], **dialect))
            except csv.Error as error:  # With one column, an open quote may begin a cell of several lines.
                has_stray_quote |= width > 1 or "unexpected end" not in str(error)
    return has_stray_quote


def _read_rows(
    rest: Iterator[Line], width: int, dialect: dict[str, Any], is_tsv: bool
) -> Iterator[tuple[int, list[str] | str]]:
    """Each row's line number, with its cells or an error message. Lines that a stray quote took are read again."""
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
            _refuse_spark_quoting(taken)
            ahead.extendleft(reversed(taken[1:]))
            if (line := taken[0][1]) is not None and is_tsv:
                cells = line.rstrip("\r\n").split("\t")
            else:
                cells = f"A quote in the row is not closed, or is followed by more text: {error}." if line else TOO_LONG
        if isinstance(cells, list) and len(cells) > width and "".join(cells).strip():
            _refuse_spark_quoting(taken)
            note = "" if "".join(cells[width:]).strip() else f" {EMPTY_SURPLUS}"
            cells = (
                f"The row has {len(cells)} cells and the header has {width}.{note} "
                f"A cell with {dialect['delimiter']!r} in it must be in double quotes."
            )
        yield taken[0][0], (isinstance(cells, list) and find_bad_byte(",".join(cells))) or cells


def _refuse_spark_quoting(bad_row: list[Line]) -> None:
    """If Spark's quoting explains a bad row, the file's other rows may be misread, so the whole file is refused."""
    if _SPARK_CELL.search("".join(line or "" for _, line in bad_row)):
        raise Unreadable(
            f'writes a quote as \\" on line {bad_row[0][0]}, as Spark does by default, where CSV has "". Save it '
            """with option("escape", '"'), or as Parquet or JSON Lines"""
        )
