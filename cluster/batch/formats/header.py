"""The header of a CSV file or a worksheet, and the records below it."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from typing import Any, NamedTuple

from shardstep.cluster.api.errors import brief
from shardstep.cluster.api.sampling import Sampling
from shardstep.cluster.batch.formats.records import PROMPT_COLUMNS, Cell, Record, Source, Unreadable, normalise

logger = logging.getLogger(__name__)

MAX_HEADER_LINE = 30
_OWN_COLUMNS = {"id", *PROMPT_COLUMNS, *(field.name for field in fields(Sampling))}


class Split(NamedTuple):
    """One of a table's first lines, split at one delimiter."""

    line: int
    cells: list[str]
    delimiter: str = ""

    @property
    def num_filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def find_header(splits: Iterable[Split], source: Source) -> Split | None:
    """The first line that names a prompt column. A title may be that word too, so it gives way to a wider line."""
    splits = [split for split in splits if split.num_filled]
    for wanted in (source.named_columns or PROMPT_COLUMNS, source.prompt_names):
        if naming := [split for split in splits if any(normalise(cell) in wanted for cell in split.cells)]:
            break
    else:
        return None
    header = max((split for split in naming if split.line == naming[0].line), key=lambda split: len(split.cells))
    next_line = min((split.line for split in splits if split.line > header.line), default=header.line + 1)
    if not header.num_filled == len(header.cells) > 1:
        header = max([header, *(s for s in naming if s.line == next_line)], key=lambda split: split.num_filled)
    names = Counter(normalise(cell) for cell in header.cells if cell.strip())
    if above := [split for split in splits if split.line < header.line and split.delimiter == header.delimiter]:
        # A line of the table's shape and spacing may be the real header, and this one a row that says "prompt".
        is_adjacent = header.line - above[-1].line <= max(next_line - header.line, 1)
        is_alike = len(above[-1].cells) == len(header.cells) and above[-1].num_filled > 1
        recurs = any(
            s.line > header.line and s.delimiter == header.delimiter and s.cells != header.cells for s in naming
        )
        is_sure = len(names.keys() & _OWN_COLUMNS) > 1 or (source.named_columns and not recurs)
        if is_adjacent and is_alike and not is_sure:
            raise Unreadable(
                f"has no prompt column in {brief(above[0].cells, 200)}, and its header may be on line {above[0].line}, "
                f"or on line {header.line}. --prompt-field names the column to use"
            )
        logger.info("The header of %s is on line %d; what is above it is left out.", source.name, header.line)
    if repeated := [name for name, count in names.items() if count > 1]:
        raise Unreadable(f"has two columns named {brief(repeated[0])}, on line {header.line}")
    return header


def name_cells(header: Split, rows: Iterable[tuple[int, Sequence[Any] | str]], source: Source) -> Iterator[Record]:
    """Each row comes with its line, and with its cells or its fault."""
    names = [cell.strip() for cell in header.cells]
    for number, cells in rows:
        if isinstance(cells, str):
            yield Record(number, error=cells)
        elif len(names) > 1 and [str(cell).strip() for cell in cells] == names:
            logger.info("Line %d of %s repeats the header, and is left out.", number, source.name)
        elif any(str(cell).strip() for cell in cells):
            columns = {}
            for index in range(max(len(names), len(cells))):
                name, cell = names[index] if index < len(names) else "", cells[index] if index < len(cells) else ""
                if name or cell != "":
                    columns[name or f"column_{index + 1}"] = Cell(cell) if type(cell) is str else cell
            yield Record(number, columns)
