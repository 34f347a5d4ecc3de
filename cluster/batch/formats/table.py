"""CSV and TSV. The header is the row that names a prompt column, and that also tells the delimiter."""

import csv
import logging
import re
from collections import Counter, deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

from shardstep.cluster.api.errors import brief
from shardstep.cluster.batch.formats.records import (
    MAX_ROW_CHARACTERS,
    TOO_LONG,
    Record,
    Source,
    Unreadable,
    find_bad_byte,
    normalise,
    numbered_lines,
    open_text,
)

logger = logging.getLogger(__name__)

_DELIMITERS = ",;\t|"
_HEADER_LINES = 30

Line = tuple[int, str | None]


class _Header(NamedTuple):
    line: int
    cells: list[str]
    delimiter: str
    is_spaced: bool
    """Whether the delimiter is written with a space after it."""

    @property
    def num_named(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def read_table(source: Source) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_CHARACTERS))
    file = open_text(source.file)
    ahead = list(islice(numbered_lines(file), _HEADER_LINES))
    if not any(text is None or text.strip() for _, text in ahead):
        return
    header = _find_header(ahead, source)
    above = [text or "" for _, text in ahead[: header.line - 1]]
    if len(header.cells) > 1 < len(above) and all(_count_filled(text, header) == len(header.cells) for text in above):
        raise Unreadable(
            f"may have its header on line 1, or on line {header.line}, the first that names a column "
            f"{' or '.join(source.prompt_names)}. Give --prompt-field, or remove what is above the header"
        )
    if any(text.strip(f"{_DELIMITERS} \r\n") for text in above):
        logger.info("The header of %s is on line %d; what is above it is left out.", source.name, header.line)
    names = [cell.strip() for cell in header.cells]
    if repeated := [name for name, count in Counter(map(normalise, filter(None, names))).items() if count > 1]:
        raise Unreadable(f"has two columns named {brief(repeated[0])}, on line {header.line}")

    def body() -> Iterator[Line]:
        file.seek(0)
        return islice(numbered_lines(file), header.line, None)

    is_unquoted = header.delimiter == "\t" and _is_unquoted(body, header)
    for number, cells in map(_split_at_tabs, body()) if is_unquoted else _rows(body(), header):
        if isinstance(cells, str):
            yield Record(number, error=cells)
        elif len(names) > 1 and [cell.strip().lstrip("\N{BOM}") for cell in cells] == names:
            logger.info("Line %d of %s repeats the header, and is left out.", number, source.name)
        elif any(cell.strip() for cell in cells):
            yield _record(number, cells, names, header.delimiter)


def _find_header(lines: list[Line], source: Source) -> _Header:
    """A title may itself be the word prompt. So a line gives way to a wider header right below it."""
    delimiters = f"\t{_DELIMITERS}" if re.search(r"\.tsv(\.gz)?$", source.name, re.IGNORECASE) else _DELIMITERS
    filled = [(number, text) for number, text in lines if text and text.strip(f"{_DELIMITERS} \r\n")]
    found: _Header | None = None
    for number, text in filled:
        readings = [
            _Header(number, cells, mark, text.count(f"{mark} ") == len(cells) - 1 > 0)
            for mark in delimiters
            for cells in csv.reader([text], delimiter=mark, skipinitialspace=True)
            if any(normalise(cell) in source.prompt_names for cell in cells)
        ]
        best = max(readings, key=lambda header: len(header.cells), default=None)
        if found:
            return best if best and best.num_named > found.num_named else found
        if best and best.num_named == len(best.cells) > 1:
            return best
        found = best
    if found:
        return found
    raise Unreadable(
        f"has no header that names a column {' or '.join(source.prompt_names)}. It begins with "
        f"{brief(filled[0][1].strip() if filled else '', 200)}. --prompt-field names the column to use"
    )


def _count_filled(text: str, header: _Header) -> int:
    return sum(bool(cell.strip()) for cell in text.split(header.delimiter))


def _is_unquoted(body: Callable[[], Iterator[Line]], header: _Header) -> bool:
    """Most programs write TSV with no quoting. Each line is then a whole row, and some line has a stray quote."""
    width, has_stray_quote = len(header.cells), False
    for _, text in body():
        if text and text.strip():
            if text.count("\t") != width - 1:
                return False
            try:
                next(csv.reader([text], delimiter="\t", strict=True))
            except csv.Error as error:  # With one column, a quote that stays open is no sign of anything.
                has_stray_quote |= width > 1 or "unexpected end" not in str(error)
    return has_stray_quote


def _split_at_tabs(line: Line) -> tuple[int, list[str] | str]:
    return line[0], TOO_LONG if line[1] is None else line[1].rstrip("\r\n").split("\t")


def _rows(rest: Iterator[Line], header: _Header) -> Iterator[tuple[int, list[str] | str]]:
    """Each row's first line, with its cells or its fault. Lines that a stray quote swallowed are read again."""
    taken, ahead = list[Line](), deque[Line]()

    def feed() -> Iterator[str]:
        size = 0
        while line := ahead.popleft() if ahead else next(rest, None):
            taken.append(line)
            if line[1] is None or (size := size + len(line[1])) > MAX_ROW_CHARACTERS + 2:
                raise OverflowError
            yield line[1]

    while True:
        taken.clear()
        reader = csv.reader(feed(), delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True)
        try:
            if (cells := next(reader, None)) is None:
                return
            yield taken[0][0], cells
        except (csv.Error, OverflowError) as error:
            ahead.extendleft(reversed(taken[1:]))
            number, text = taken[0]
            if text is None or header.delimiter == "\t":
                yield _split_at_tabs(taken[0])
            else:
                cause = error if isinstance(error, csv.Error) else "it is open for longer than a row may be"
                yield number, f"A quote in the row is not closed, or is followed by more text: {cause}."


def _record(number: int, cells: list[str], names: list[str], delimiter: str) -> Record:
    if error := find_bad_byte(delimiter.join(cells)):
        return Record(number, error=error)
    # With one column, even an empty cell after it may be a comma that ends the prompt.
    if len(cells) > len(names) and (len(names) == 1 or any(cell.strip() for cell in cells[len(names) :])):
        counts = f"The row has {len(cells)} cells and the header has {len(names)}"
        return Record(number, error=f"{counts}. A cell with {delimiter!r} in it must be in double quotes.")
    cells += [""] * (len(names) - len(cells))
    pairs = enumerate(zip(names, cells, strict=False), 1)
    columns = {name or f"column_{index}": cell for index, (name, cell) in pairs if name or cell}
    return Record(number, columns, delimiter=delimiter)
