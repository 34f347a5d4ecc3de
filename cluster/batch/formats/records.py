"""What every reader takes and gives."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import lru_cache
from typing import IO, Any, NamedTuple

MAX_ROW_CHARACTERS = 16 << 20
TOO_LONG = f"The row has more than {MAX_ROW_CHARACTERS:,} characters, which is the limit."
PROMPT_COLUMNS = ("prompt", "messages", "token_ids")
SHAREGPT_COLUMNS = ("conversations", "conversation")


class Unreadable(Exception):
    """The file is refused as a whole. The message follows the file's name."""


class Cell(str):
    """Text from a format that has no types, so that it may also spell a number, a list or a missing value."""


@dataclass
class Record:
    line: int
    columns: dict[str, Any] = field(default_factory=dict)
    error: str | None = None


class Source(NamedTuple):
    file: IO[bytes]
    name: str
    named_columns: Collection[str] = ()
    """The columns that --prompt-field or --template names, normalised."""
    encoding: str | None = None
    format: str | None = None

    @property
    def prompt_names(self) -> list[str]:
        """The columns that can hold a prompt. Formats without column names use the first."""
        return list(self.named_columns or (*PROMPT_COLUMNS, *SHAREGPT_COLUMNS))

    def explain_missing_column(self, found: str) -> str:
        wanted = " or ".join(self.named_columns or PROMPT_COLUMNS)
        return f"has no column {wanted}; it begins with {found}. --prompt-field or --template names the columns to use"


@lru_cache(maxsize=1024)
def normalise(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().casefold())
