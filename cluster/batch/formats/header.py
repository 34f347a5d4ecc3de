"""The header of a CSV file or a worksheet, and the records below it."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from shardstep.cluster.api.errors import brief
from shardstep.cluster.batch.formats.records import PROMPT_COLUMNS, Cell, Record, Source, Unreadable, normalise
from shardstep.engine.core.sampling import SAMPLING_FIELDS

logger = logging.getLogger(__name__)

MAX_HEADER_LINE = 30
_OWN_COLUMNS = {"id", *PROMPT_COLUMNS, *SAMPLING_FIELDS}


class SplitLine(NamedTuple):
    """One of a table's first lines, split at one delimiter."""

    line: int
    cells: list[str]
    width: int
    """See `measure_width`."""
    delimiter: str = ""

    @property
    def names(self) -> list[str]:
        return [normalise(cell) for cell in self.cells if cell.strip()]

    @property
    def num_own_columns(self) -> int:
        return len(_OWN_COLUMNS.intersection(self.names))


def measure_width(cells: list[str]) -> int:
    """The number of cells up to the last filled one. A comma with a space after it may be prose, and adds none."""
    return max((number for number, cell in enumerate(cells, 1) if cell[:1].strip()), default=1)


def find_header(splits: list[SplitLine], source: Source) -> SplitLine | None:
    """The first line that names a prompt column. The file is refused if that line may be a row that says "prompt"."""
    blank = {split.line for split in splits if not split.names}
    splits = [split for split in splits if split.line not in blank]
    if not (naming := [split for split in splits if set(split.names).intersection(source.prompt_names)]):
        return None
    header = max((split for split in naming if split.line == naming[0].line), key=lambda split: len(split.cells))
    if not len(header.names) == len(header.cells) > 1:  # This may be the title "Prompt", with the header below it.
        next_line = min((split.line for split in splits if split.line > header.line), default=None)
        below = [split for split in naming if split.line == next_line]
        header = max([header, *below], key=lambda split: (split.num_own_columns > 1, split.width))
    if above := [split for split in splits if split.line < header.line]:
        is_widest = all(each.width < (header.width if each.delimiter == header.delimiter else 2) for each in above)
        is_set_apart = header.line - 1 in blank and header.line + 1 not in blank
        has_only_titles = is_widest or (is_set_apart and all(len(each.names) == 1 == each.width for each in above))
        if not (source.named_columns or header.num_own_columns > 1 or has_only_titles):
            raise Unreadable(
                f"has no prompt column in {brief(above[0].cells, 200)}, and its header may be on line {above[0].line}, "
                f"or on line {header.line}. --prompt-field names the column to use"
            )
        logger.info("The header of %s is on line %d; what is above it is left out.", source.name, header.line)
    if repeated := [name for name, count in Counter(header.names).items() if count > 1]:
        raise Unreadable(f"has two columns named {brief(repeated[0])}, on line {header.line}")
    return header


def name_cells(header: SplitLine, rows: Iterable[tuple[int, Sequence[Any] | str]], source: Source) -> Iterator[Record]:
    """A record for each row, which is given as its line number and either its cells or an error message."""
    names = [cell.strip() for cell in header.cells]
    for number, cells in rows:
        if isinstance(cells, str):
            yield Record(number, error=cells)
        elif len(names) > 1 and [str(cell).strip() for cell in cells] == names:
            logger.info("Line %d of %s repeats the header, and is left out.", number, source.name)
        elif any(str(cell).strip() for cell in cells):
            columns = {}
            for position, (name, cell) in enumerate(zip_longest(names, cells, fillvalue=""), 1):
                if name or cell != "":
                    columns[name or f"column_{position}"] = Cell(cell) if type(cell) is str else cell
            yield Record(number, columns)
