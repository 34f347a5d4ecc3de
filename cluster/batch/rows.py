"""Reading a JSON Lines file as requests. A bad row is an error of its own, and the rest are read on."""

import codecs
import io
import json
import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from difflib import SequenceMatcher
from functools import lru_cache
from pathlib import Path
from typing import Any

from shardstep.cluster.api.checks import check_sampling
from shardstep.cluster.api.errors import InvalidOption, InvalidRequest, ShardstepError, brief
from shardstep.cluster.api.sampling import Sampling

logger = logging.getLogger(__name__)

_SAMPLING_FIELDS = [field.name for field in fields(Sampling)]
# Other engines' settings: as extra columns they would be ignored, and the results would not be what was asked for.
_FOREIGN_FIELDS = (
    "max_new_tokens",
    "max_completion_tokens",
    "json_schema",
    "regex",
    "response_format",
    "num_beams",
    "sampling",
    "sampling_params",
)
_PROMPT_KINDS = {
    "prompt": (str, "text"),
    "messages": (list, "a list of messages"),
    "token_ids": (list, "a list of ids"),
}
_PERHAPS_MISSPELT, _SURELY_MISSPELT = 0.75, 0.9


@dataclass
class Row:
    line: int
    id: Any = None
    prompt: Any = None
    sampling: Sampling | None = None
    extra: dict[str, Any] = field(default_factory=dict)
    error: InvalidRequest | None = None


@dataclass(frozen=True)
class RowReader:
    path: Path
    defaults: Sampling
    """What a row's own sampling fields override."""
    prompt_field: str | None = None
    as_chat: bool = False
    _doubted: set[str] = field(default_factory=set)

    def count(self) -> int:
        """Also finds a file that cannot be read at all, before a model is loaded for it."""
        count, has_field = 0, self.prompt_field is None
        for _, text in self._lines():
            count += 1
            with suppress(InvalidRequest):
                has_field = has_field or self.prompt_field in _parse(text)
        if count and not has_field:
            raise InvalidOption(f"No row of {self.path} has the column {self.prompt_field}.")
        return count

    def __iter__(self) -> Iterator[Row]:
        line_of_id: dict[str, int] = {}
        for number, text in self._lines():
            row = Row(number)
            try:
                columns = _parse(text)
                row.id, row.extra = columns.pop("id", None), columns
                if row.id is not None and (first := line_of_id.setdefault(json.dumps(row.id), number)) != number:
                    raise InvalidRequest(f"The id {brief(row.id)} of line {number} is also that of line {first}.")
                row.prompt = self._take_prompt(columns)
                row.sampling = self._take_sampling(columns)
            except InvalidRequest as error:
                row.error = error
            yield row

    def _lines(self) -> Iterator[tuple[int, str]]:
        try:
            with self.path.open("rb") as file:
                encoding = self._encoding(file.peek(64)[:64])
                for number, line in enumerate(io.TextIOWrapper(file, encoding, errors="surrogateescape"), 1):
                    # Files that were joined end to end have byte order marks inside.
                    if text := line.strip().lstrip("\N{BOM}"):
                        yield number, text
        except (OSError, UnicodeError) as error:
            raise ShardstepError(f"Cannot read {self.path}: {getattr(error, 'strerror', error)}.") from None

    def _encoding(self, start: bytes) -> str:
        if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
            return "utf-32"
        if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return "utf-16"
        if b"\0" in start or start.startswith((b"\x1f\x8b", b"PAR1")):
            raise ShardstepError(f"{self.path} is not JSON Lines: it is binary, compressed, or UTF-16 without a BOM.")
        if b"".join(start.removeprefix(codecs.BOM_UTF8).split()).startswith(b"[{"):
            raise ShardstepError(f"{self.path} is one JSON array. Give JSON Lines, with an object on each line.")
        return "utf-8"

    def _take_prompt(self, columns: dict[str, Any]) -> Any:
        names = [self.prompt_field] if self.prompt_field else list(_PROMPT_KINDS)
        given = [name for name in names if columns.get(name) is not None]
        if len(given) > 1:
            raise InvalidRequest(f"The row has both {given[0]} and {given[1]}; it needs exactly one.")
        if not given:
            raise InvalidRequest(
                f"The row has no {' or '.join(names)}; its columns are {brief(list(columns), 200)}. "
                "--prompt-field names the column to use."
            )
        prompt = columns.pop(given[0])
        if not self.prompt_field and not isinstance(prompt, _PROMPT_KINDS[given[0]][0]):
            raise InvalidRequest(f"{given[0]} must be {_PROMPT_KINDS[given[0]][1]}, not {brief(prompt)}.")
        return [{"role": "user", "content": prompt}] if self.as_chat and prompt and isinstance(prompt, str) else prompt

    def _take_sampling(self, columns: dict[str, Any]) -> Sampling:
        own = {name: value for name in _SAMPLING_FIELDS if (value := columns.pop(name, None)) is not None}
        for name, value in columns.items():
            if name in _FOREIGN_FIELDS:
                raise InvalidRequest(f"{name} is not a sampling field. These are: {', '.join(_SAMPLING_FIELDS)}.")
            match, similarity = _nearest_field(name)
            if similarity >= _SURELY_MISSPELT and _would_do(match, value):
                raise InvalidRequest(
                    f"The column {brief(name)} looks like the sampling field {match}. Correct or rename it."
                )
            if similarity >= _PERHAPS_MISSPELT and name not in self._doubted:
                self._doubted.add(name)
                logger.warning("The column %s is kept as an extra. If you meant %s, correct it.", brief(name), match)
        return replace(self.defaults, **own)


@lru_cache(maxsize=1024)
def _nearest_field(name: str) -> tuple[str, float]:
    similarities = {known: SequenceMatcher(None, name[:40].lower(), known).ratio() for known in _SAMPLING_FIELDS}
    return max(similarities.items(), key=lambda pair: pair[1])


def _would_do(name: str, value: Any) -> bool:
    try:
        check_sampling(Sampling(**{name: value}))
    except InvalidRequest:
        return False
    return True


def _parse(text: str) -> dict[str, Any]:
    try:
        text.encode()
        columns = json.loads(text)
    except UnicodeEncodeError as error:
        raise InvalidRequest(f"The line is not valid UTF-8, at character {error.start + 1}.") from None
    except json.JSONDecodeError as error:
        raise InvalidRequest(f"The line is not valid JSON: {error.msg}, at character {error.colno}.") from None
    except (ValueError, RecursionError):
        raise InvalidRequest("The line's JSON is nested too deeply, or has a number that is too long.") from None
    if not isinstance(columns, dict):
        raise InvalidRequest(f"The line must be a JSON object, not {brief(text)}.")
    return columns
