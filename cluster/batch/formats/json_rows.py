"""JSON Lines, and one JSON array. Either way each row is parsed by itself, so a broken one spoils no other."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from shardstep.cluster.api.checks import MAX_NESTING, is_too_deep
from shardstep.cluster.api.errors import brief
from shardstep.cluster.batch.formats.records import (
    MAX_ROW_CHARACTERS,
    TOO_LONG,
    Record,
    Source,
    Unreadable,
    find_bad_byte,
    numbered_lines,
    open_text,
)

_CHUNK_CHARACTERS = 1 << 20
_STRUCTURE, _STRING_END = re.compile(r'["\[\]{},]'), re.compile(r'["\\]')
TOO_DEEP = f"The row is nested too deeply; the limit is {MAX_NESTING} levels."


def read_json(source: Source) -> Iterator[Record]:
    """The content tells which it is: people give either ending to both."""
    text = open_text(source.file)
    start = text.read(_CHUNK_CHARACTERS).lstrip()
    text.seek(0)
    # A first line that is a list, with more lines after it, is a bad row.
    if start.startswith("[") and not re.match(r"\[[^\r\n]*\][ \t]*[\r\n]\s*[^\s,\]]|\[\[", start):
        for number, element in enumerate(_split_array(text), 1):
            yield _parse(number, element)
    elif re.match(r"\{[ \t]*[\r\n]\s*\"", start):
        raise Unreadable("has an object that is spread over lines. Give an array of rows, or an object on each line")
    else:
        for number, line in numbered_lines(text):
            # Files that were joined end to end have byte order marks inside.
            if line is None or (line := line.lstrip("\N{BOM}").strip()):
                yield _parse(number, line)


def _parse(number: int, text: str | None) -> Record:
    if text is None:
        return Record(number, error=TOO_LONG)
    if error := find_bad_byte(text):
        return Record(number, error=error)
    try:
        columns: Any = json.loads(text)
    except json.JSONDecodeError as fault:
        return Record(number, error=f"The row is not valid JSON: {fault.msg}, at character {fault.pos + 1}.")
    except RecursionError:
        return Record(number, error=TOO_DEEP)
    except ValueError:
        return Record(number, error="The row has a number that is too long.")
    if not isinstance(columns, dict):
        return Record(number, error=f"The row must be a JSON object, not {brief(text[:100])}.")
    if text.count("[") + text.count("{") > MAX_NESTING and is_too_deep(columns):
        return Record(number, error=TOO_DEEP)
    return Record(number, columns)


def _split_array(text: IO[str]) -> Iterator[str | None]:
    """The text of each element, or None for one over the limit."""
    pieces: list[str] = []
    size = depth = count = skipped = 0
    in_string = False
    while chunk := text.read(_CHUNK_CHARACTERS):
        start, position = 0, skipped
        while match := (_STRING_END if in_string else _STRUCTURE).search(chunk, position):
            mark, position = match[0], match.end()
            position += mark == "\\"
            in_string ^= mark == '"'
            depth += (mark in "[{") - (mark in "]}")
            if (mark, depth) == ("[", 1):
                start, pieces, size = position, [], 0
            elif (mark, depth) == (",", 1) or not depth:
                element = "".join([*pieces, chunk[start : match.start()]]).strip()
                if element:
                    count += 1
                    yield element if size + match.start() - start <= MAX_ROW_CHARACTERS else None
                start, pieces, size = position, [], 0
                if not depth:
                    if (chunk[position:] + text.read(_CHUNK_CHARACTERS)).strip():
                        raise Unreadable(f"has more text after its JSON array, which ends with row {count}")
                    return
        skipped, size = max(position - len(chunk), 0), size + len(chunk) - start
        pieces += [chunk[start:]] if size <= MAX_ROW_CHARACTERS + _CHUNK_CHARACTERS else []
    raise Unreadable(f"ends inside its JSON array: it is cut short, or row {count + 1} has a stray quote or bracket")
