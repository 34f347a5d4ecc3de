"""JSON Lines, where a broken row spoils no other, and one JSON array."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, Any

from shardstep.cluster.api.checks import MAX_NESTING, is_too_deep
from shardstep.cluster.api.errors import brief
from shardstep.cluster.batch.formats.records import MAX_ROW_CHARACTERS, TOO_LONG, Record, Source, Unreadable
from shardstep.cluster.batch.formats.text import find_bad_byte, numbered_lines, open_text

_TOO_DEEP = f"The row is nested too deeply; the limit is {MAX_NESTING} levels."
_USE_RECORDS = 'Give an array of rows, or an object on each line, as pandas does with to_json(orient="records")'
# NaN is how a data frame leaves a cell empty.
_DECODER = json.JSONDecoder(parse_constant=lambda name: None if name == "NaN" else float(name))


def read_json(source: Source) -> Iterator[Record]:
    """The content tells which of the two it is, since people give either ending to both."""
    text = open_text(source)
    start = text.read(4096).lstrip()
    lines = ((number, line) for number, line in numbered_lines(text) if line is None or line.strip())
    head = list(islice(lines, 2))
    values = [_parse(*line) for line in head]
    if re.match(r'\{[ \t]*[\r\n]\s*"', start):
        raise Unreadable(f"has an object that is spread over lines. {_USE_RECORDS}")
    if len(values) == 1 and isinstance(values[0], dict) and _is_whole_table(values[0]):
        raise Unreadable(f"has a whole table in one object, with the keys {brief([*values[0]], 100)}. {_USE_RECORDS}")
    # In an array, a line before a whole row ends with a bracket or a comma. Else it is a bad row of JSON Lines.
    has_bad_start = (
        len(head) == 2 and isinstance(values[1], dict | list) and not re.search(r"[\[,:]\s*$", head[0][1] or "")
    )
    is_array = start.startswith("[") and not has_bad_start
    rows = _read_array(text) if is_array else ((line[0], _parse(*line)) for line in chain(head, lines))
    takes_strings, num_bad, num_good, fault = None, 0, 0, ""
    for number, row in rows:
        takes_strings = isinstance(row, str) if takes_strings is None else takes_strings
        record = _record(number, {source.prompt_names[0]: row} if takes_strings and isinstance(row, str) else row)
        num_bad, num_good = num_bad + bool(record.error), num_good + (not record.error)
        fault = fault or record.error or ""
        yield record
    if num_bad > 1 and not num_good:
        raise Unreadable(f"has {num_bad:,} rows, and none can be read. The first: {fault.rstrip('.')}")


def _parse(number: int, text: str | None) -> Any:
    """The line's value, or a record with its fault."""
    if text is None or (error := find_bad_byte(text)):
        return Record(number, error=TOO_LONG if text is None else error)
    try:
        return _DECODER.decode(text.strip())
    except json.JSONDecodeError as fault:
        return Record(number, error=f"The row is not valid JSON: {fault.msg}, at character {fault.pos + 1}.")
    except RecursionError:
        return Record(number, error=_TOO_DEEP)
    except ValueError:
        return Record(number, error="The row has a number that is too long.")


def _read_array(text: IO[str]) -> Iterator[tuple[int, Any]]:
    text.seek(0)
    content = text.read()
    try:
        rows = _DECODER.decode(content)
    except json.JSONDecodeError as fault:
        cause = "it is cut short" if fault.pos >= len(content.rstrip()) or "Unterminated" in fault.msg else fault.msg
        raise Unreadable(f"is not a valid JSON array, at line {fault.lineno}, column {fault.colno}: {cause}") from None
    if find_bad_byte(content):
        raise Unreadable("is not valid UTF-8. Save it as UTF-8, or name its encoding with --encoding")
    for number, row in enumerate(rows, 1):
        is_long = len(content) > MAX_ROW_CHARACTERS and len(json.dumps(row, ensure_ascii=False)) > MAX_ROW_CHARACTERS
        yield number, Record(number, error=TOO_LONG) if is_long else row


def _record(number: int, row: Any) -> Record:
    if isinstance(row, Record):
        return row
    if not isinstance(row, dict):
        return Record(number, error=f"The row must be a JSON object, not {brief(row)}.")
    return Record(number, error=_TOO_DEEP) if is_too_deep(row) else Record(number, row)


def _is_whole_table(row: dict[str, Any]) -> bool:
    """Whether each value is a column: a map from row labels, or a list where a row would have text."""
    values = list(row.values())
    if all(isinstance(value, list) for value in values):
        has_text = any(isinstance(item, str) for value in values for item in value)
        return has_text and not row.keys() & {"messages", "token_ids"}
    return all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values)
