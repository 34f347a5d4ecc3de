"""Plain text, with a prompt on each line."""

import re
from collections.abc import Iterator
from itertools import islice

from shardstep.cluster.batch.formats.records import TOO_LONG, Record, Source, Unreadable, normalise
from shardstep.cluster.batch.formats.text import check_encoding, find_bad_byte, numbered_lines, open_text

# Column names between delimiters, which unlike the commas of prose have no space after them.
_COLUMN_NAMES = re.compile(r'"?[\w .-]*"?(?:([,;|])"?[^\W\d][\w .-]*"?)+')


def read_plain(source: Source) -> Iterator[Record]:
    text = open_text(source)
    start = list(islice((line.strip() for _, line in numbered_lines(text) if line and line.strip()), 30))
    if start and not source.format and (other := _other_format(start, source)):
        raise Unreadable(
            f"ends in .txt but looks like {other.upper()}. Give --format {other}, or --format txt if each line is a "
            "prompt as it stands"
        )
    check_encoding(numbered_lines(text), source)
    for number, line in numbered_lines(text):
        if line is None or (error := find_bad_byte(line)):
            yield Record(number, error=TOO_LONG if line is None else error)
        elif line.strip():
            yield Record(number, {source.prompt_names[0]: line.rstrip("\r\n")})


def _other_format(start: list[str], source: Source) -> str | None:
    """Notepad adds .txt to any name, and Excel gives that ending to its tab-separated files."""
    if re.match(r'(\[\s*)?\{\s*"[^"]*"\s*:|\[\s*".*"\s*[,\]]\s*("|$)', "".join(line[:200] for line in start[:3])):
        return "json"
    has_header = any(normalise(cell.strip('" ')) in source.prompt_names for cell in re.split("[,;\t|]", start[0]))
    is_tabbed = "\t" in start[0] and any(line.count("\t") == start[0].count("\t") for line in start[1:])
    is_delimited = (names := _COLUMN_NAMES.fullmatch(start[0])) and any(names[1] in line for line in start[1:])
    return ("tsv" if "\t" in start[0] else "csv") if has_header or is_tabbed or is_delimited else None
