"""Excel workbooks."""

import warnings
from collections.abc import Iterator
from itertools import islice
from typing import Any

from shardstep.cluster.api.errors import brief
from shardstep.cluster.batch.formats.header import MAX_HEADER_LINE, SplitLine, find_header, measure_width, name_cells
from shardstep.cluster.batch.formats.records import Cell, Record, Source, Unreadable, normalise


def read_excel(source: Source) -> Iterator[Record]:
    """The rows of the one visible sheet that has a prompt column."""
    import openpyxl

    warnings.filterwarnings("ignore", module="openpyxl")  # openpyxl warns of what saving the file would lose.
    # openpyxl gives a cell's value or its formula, and only both tell an empty cell from one never calculated.
    values, formulas = (openpyxl.load_workbook(source.file, read_only=True, data_only=only) for only in (True, False))
    starts, headers = list[list[str]](), {}
    for sheet in values.worksheets:
        if sheet.sheet_state == "visible":
            rows = islice(_read_sheet(sheet, formulas[sheet.title]), MAX_HEADER_LINE)
            texts = {number: list(map(str, cells)) for number, cells in rows}
            starts += filter(any, texts.values())
            padding = [""] * max(map(len, texts.values()), default=0)
            splits = [SplitLine(line, row + padding[len(row) :], measure_width(row)) for line, row in texts.items()]
            if header := find_header(splits, source):
                headers[sheet.title] = header
    if len(headers) > 1:
        raise Unreadable(f"has prompts on several sheets, {brief(list(headers), 200)}. Hide all but one, or split it")
    if starts and not headers:
        raise Unreadable(source.explain_missing_column(brief(starts[0], 200)))
    for title, header in headers.items():
        rows = islice(_read_sheet(values[title], formulas[title]), header.line, None)
        for record in name_cells(header, rows, source):
            for name in (name for name in record.columns if normalise(name) in source.prompt_names):
                if isinstance(value := record.columns[name], _NoValue):
                    record.error = (
                        f"{name} has {brief(value)} and no value. Calculate the workbook in Excel, and save it."
                    )
                record.columns[name] = Cell(value)  # Excel takes the prompt 42 for a number.
            yield record


class _NoValue(Cell):
    """A formula that failed, or that no spreadsheet program has calculated."""


def _read_sheet(values: Any, formulas: Any) -> Iterator[tuple[int, list[Any]]]:
    for sheet in (values, formulas):
        sheet.reset_dimensions()  # Some programs state a wrong size, which would cut rows off.
    for number, rows in enumerate(zip(values.iter_rows(), formulas.iter_rows(), strict=True), 1):
        yield number, list(map(_read_cell, *rows))


def _read_cell(cell: Any, formula: Any) -> Any:
    value = cell.value
    if cell.data_type == "e" or (value is None and formula.data_type == "f" and cell.data_type != "str"):
        return _NoValue(value or formula.value)
    if value is None or isinstance(value, str):
        return (value or "").replace("_x000D_", "\r")
    return value if isinstance(value, int | float) else getattr(value, "isoformat", value.__str__)()
