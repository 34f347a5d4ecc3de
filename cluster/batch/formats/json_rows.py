"""JSON Lines and JSON arrays. Each row is parsed by itself, so memory stays flat and a broken row spoils no other."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, Any

from shardstep.cluster.api.errors import brief
from shardstep.cluster.api.sizes import MAX_NESTING, is_too_deep
from shardstep.cluster.batch.formats.records import MAX_ROW_CHARACTERS, TOO_LONG, Record, Source, Unreadable, normalise
from shardstep.cluster.batch.formats.text import Line, find_bad_byte, numbered_lines, open_text

_TOO_DEEP = f"The row is nested too deeply; the limit is {MAX_NESTING} levels."
_USE_RECORDS = 'Give an array of rows, or an object on each line, as pandas does with to_json(orient="records")'
# NaN is how a data frame leaves a cell empty.
_DECODER = json.JSONDecoder(parse_constant=lambda name: None if name == "NaN" else float(name))
_CHUNK_CHARACTERS = 1 << 20
_STRUCTURE, _STRING_END = re.compile(r'["\[\]{},]'), re.compile(r'["\\]')
# In an array, a row follows a bracket, a comma or a colon. After anything else, the first line is a bad row.
_BAD_FIRST_LINE = re.compile(r"\[[^\r\n]*[^\s\[,:][ \t]*[\r\n]\s*[\[{]")


def read_json(source: Source) -> Iterator[Record]:
    """The content tells an array from JSON Lines, since people give either ending to both."""
    text = open_text(source)
    start = text.read(_CHUNK_CHARACTERS).lstrip()
    if re.match(r'\{[ \t]*[\r\n]\s*"', start):
        raise Unreadable(f"has an object that is spread over lines. {_USE_RECORDS}")
    if start.startswith("[") and not _BAD_FIRST_LINE.match(start):
        texts: Iterator[Line] = enumerate(_split_array(text), 1)
    else:
        texts = ((number, line) for number, line in numbered_lines(text) if line is None or line.strip())
    # If the first row is a string, then each string is a prompt.
    string_column = source.prompt_names[0] if re.match(r'\[?\s*"', start) else None
    records = (_parse(number, row_text, string_column) for number, row_text in texts)
    head, is_all_bad = list(islice(records, 2)), True
    if len(head) == 1 and start.startswith("{") and _is_whole_table(table := head[0].columns, source):
        raise Unreadable(
            f"has a whole table in one object, with the keys {brief([*table], 100)}. {_USE_RECORDS}. If it is one row, "
            "--prompt-field names its prompt"
        )
    for record in chain(head, records):
        is_all_bad &= bool(record.error)
        yield record
    if is_all_bad and len(head) > 1:
        raise Unreadable(f"has rows, but none can be read. The first: {str(head[0].error).rstrip('.')}")


def _parse(number: int, text: str | None, string_column: str | None) -> Record:
    if text is None or (error := find_bad_byte(text)):
        return Record(number, error=TOO_LONG if text is None else error)
    try:
        row = _DECODER.decode(text.strip())
    except json.JSONDecodeError as fault:
        where = f"at character {fault.pos + 1} of {brief(fault.doc)}"
        return Record(number, error=f"The row is not valid JSON: {fault.msg}, {where}.")
    except RecursionError:
        return Record(number, error=_TOO_DEEP)
    except ValueError:
        return Record(number, error="The row has a number that is too long.")
    if string_column and isinstance(row, str):
        return Record(number, {string_column: row})
    if not isinstance(row, dict):
        return Record(number, error=f"The row must be a JSON object, not {brief(row)}.")
    return Record(number, error=_TOO_DEEP) if is_too_deep(row) else Record(number, row)


def _split_array(text: IO[str]) -> Iterator[str | None]:
    """The text of each element, or None for one over the limit. `json` itself cannot go on after a broken element."""
    text.seek(0)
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


def _is_whole_table(row: dict[str, Any], source: Source) -> bool:
    """Whether each value is a column, as a list or as a map from row labels. A chat or token ids are one prompt."""
    if set(map(type, row.values())) not in ({list}, {dict}):
        return False
    prompts = [value for name, value in row.items() if normalise(name) in source.prompt_names]
    return not any(isinstance(item, dict | int) for value in prompts for item in value)
