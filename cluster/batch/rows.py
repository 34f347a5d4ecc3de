"""What a record's columns mean. A bad record becomes a row with an error."""

import json
import logging
import re
from dataclasses import dataclass, field, fields, replace
from difflib import SequenceMatcher
from functools import lru_cache
from typing import Any

from shardstep.cluster.api.checks import check_sampling
from shardstep.cluster.api.errors import InvalidRequest, brief
from shardstep.cluster.api.sampling import Sampling
from shardstep.cluster.batch.formats.records import Record, normalise
from shardstep.cluster.openai.calls import Call, read_call

logger = logging.getLogger(__name__)

_SAMPLING_FIELDS = [field.name for field in fields(Sampling)]
# Other engines' settings: as extra columns they would be ignored, and the results would not be what was asked for.
_FOREIGN_FIELDS = (
    *("max_new_tokens", "max_completion_tokens", "max_output_tokens", "min_new_tokens", "num_return_sequences"),
    *("stop_sequences", "stop_strings", "response_format", "guided_json", "guided_regex", "num_beams"),
    *("sampling", "sampling_params", "generation_config", "rep_penalty", "max_gen_len", "best_of"),
)
_SHORTHANDS = {"temp": "temperature", "max_length": "max_tokens", "max_len": "max_tokens", "stop_words": "stop"}
_PROMPT_KINDS = {
    "prompt": (str, "text"),
    "messages": (list, "a list of messages"),
    "token_ids": (list, "a list of ids"),
}
_PERHAPS_MISSPELT, _SURELY_MISSPELT = 0.75, 0.9
_MAX_WARNINGS = 100


@dataclass
class Row:
    source: str
    line: int
    id: Any = None
    prompts: list[Any] = field(default_factory=list)
    """One, but for an OpenAI line that has several."""
    sampling: Sampling = field(default_factory=Sampling)
    extra: dict[str, Any] = field(default_factory=dict)
    is_openai: bool | None = None
    """None if the record could not be read."""
    call: Call | None = None
    error: str | None = None


@dataclass(frozen=True)
class RowReader:
    defaults: Sampling
    """What a row's own sampling fields override."""
    prompt_field: str | None = None
    as_chat: bool = False
    _doubted: set[str] = field(default_factory=set)

    @property
    def prompt_names(self) -> list[str]:
        return [normalise(self.prompt_field)] if self.prompt_field else list(_PROMPT_KINDS)

    def read(self, source: str, record: Record) -> Row:
        row = Row(source, record.line, error=record.error)
        if record.error:
            return row
        row.extra = columns = dict(record.columns)
        row.is_openai = not self.prompt_field and "body" in columns and ("custom_id" in columns or "url" in columns)
        try:
            if row.is_openai and not any(name in columns for name in _PROMPT_KINDS):
                self._read_openai(row, columns, record)
            else:
                row.is_openai, row.id = False, self._take(columns, "id", record, as_text=True)
                row.prompts = [self._take_prompt(columns, record)]
                row.sampling = self._take_sampling(columns, record)
        except InvalidRequest as error:
            row.error = str(error)
        return row

    def _read_openai(self, row: Row, columns: dict[str, Any], record: Record) -> None:
        row.id, row.extra = columns.get("custom_id"), {}
        if str(columns.get("method") or "POST").upper() != "POST":
            raise InvalidRequest(f"The method must be POST, not {brief(columns['method'])}.")
        if stray := [name for name in columns if name in (*_SAMPLING_FIELDS, *_FOREIGN_FIELDS)]:
            raise InvalidRequest(f"In OpenAI's format, {stray[0]} belongs in the body.")
        call = read_call(columns.get("url"), self._take(columns, "body", record), self.defaults)
        row.prompts, row.sampling, row.call = call.prompts, call.sampling, replace(call, prompts=[])

    def _take(self, columns: dict[str, Any], name: str, record: Record, as_text: bool = False) -> Any:
        """Remove a column, in whatever letter case. None if it is missing or empty."""
        keys = [key for key in columns if _normalised(key) == name]
        if len(keys) > 1:
            raise InvalidRequest(f"The row has both {brief(keys[0])} and {brief(keys[1])}; it needs only one.")
        value = columns.pop(keys[0]) if keys else None
        if record.delimiter is None or value is None:
            return value
        return (value or None) if as_text else _read_cell(name, value, record.delimiter)

    def _take_prompt(self, columns: dict[str, Any], record: Record) -> Any:
        names, present = self.prompt_names, list(columns)
        taken = {
            name: self._take(columns, name, record, as_text=name not in ("messages", "token_ids")) for name in names
        }
        given = [name for name, value in taken.items() if value is not None]
        given = [name for name in given if taken[name] not in ("", [])] or given[:1]
        if len(given) > 1:
            raise InvalidRequest(f"The row has both {given[0]} and {given[1]}. --prompt-field names the one to use.")
        if not given and any(_normalised(key) in names for key in present):
            raise InvalidRequest("The prompt is empty.")
        if not given:
            raise InvalidRequest(
                f"The row has no {' or '.join(names)}; its columns are {brief(present, 200)}. "
                "--prompt-field names the column to use."
            )
        prompt = taken[given[0]]
        if not self.prompt_field and not isinstance(prompt, _PROMPT_KINDS[given[0]][0]):
            hint = f" --prompt-field {given[0]} takes any kind of prompt." if isinstance(prompt, str | list) else ""
            raise InvalidRequest(f"{given[0]} must be {_PROMPT_KINDS[given[0]][1]}, not {brief(prompt)}.{hint}")
        return [{"role": "user", "content": prompt}] if self.as_chat and prompt and isinstance(prompt, str) else prompt

    def _take_sampling(self, columns: dict[str, Any], record: Record) -> Sampling:
        named = [name for name in map(_normalised, columns) if name in _SAMPLING_FIELDS]
        own = {name: value for name in named if (value := self._take(columns, name, record)) is not None}
        for name, value in columns.items():
            if value not in (None, ""):
                self._check_extra(name, value, record)
        return replace(self.defaults, **own)

    def _check_extra(self, name: str, value: Any, record: Record) -> None:
        if _normalised(name) in _FOREIGN_FIELDS:
            raise InvalidRequest(f"{name} is not a sampling field. These are: {', '.join(_SAMPLING_FIELDS)}.")
        match, similarity = _nearest_field(_normalised(name))
        if similarity >= _SURELY_MISSPELT:
            meant = value if record.delimiter is None else _read_cell(match, value, record.delimiter)
            if _would_do(match, meant):
                raise InvalidRequest(
                    f"The column {brief(name)} looks like the sampling field {match}. Correct or rename it."
                )
        if similarity >= _PERHAPS_MISSPELT and name not in self._doubted and len(self._doubted) < _MAX_WARNINGS:
            self._doubted.add(name)
            logger.warning("The column %s is kept as an extra. If you meant %s, correct it.", brief(name), match)


def _read_cell(name: str, cell: str, delimiter: str) -> Any:
    """A table's cell as the value it spells. What spells none stays text, for the checks to refuse by name."""
    text = cell.strip()
    if name == "regex" or (name == "stop" and not re.match(r'\[\s*["\]]', text)):
        return cell or None
    if text.lower() in ("", "true", "false"):
        return text.lower() == "true" if text else None
    if delimiter != "," and re.fullmatch(r"-?(0,\d+|\d+,(\d\d?|\d{4,}))", text):  # 1,024 could be either.
        text = text.replace(",", ".")
    if re.fullmatch(r"[1-9]\d{0,2}\.000", text) and name.endswith("tokens"):  # A thousand, in much of the world.
        return cell
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return float(text) if re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)", text) else cell


_normalised = lru_cache(maxsize=1024)(lambda name: normalise(name[:256]))


@lru_cache(maxsize=1024)
def _nearest_field(name: str) -> tuple[str, float]:
    if name in _SHORTHANDS:
        return _SHORTHANDS[name], _PERHAPS_MISSPELT
    letters = name[:40].replace("_", "")
    ratios = {known: SequenceMatcher(None, letters, known.replace("_", "")).ratio() for known in _SAMPLING_FIELDS}
    return max(ratios.items(), key=lambda pair: pair[1])


def _would_do(name: str, value: Any) -> bool:
    try:
        check_sampling(Sampling(**{name: value}))
    except InvalidRequest:
        return False
    return True
