"""What a record's columns mean. A bad record becomes a row with an error, and an ambiguous one refuses the job."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from shardstep.cluster.api.chat import Chat
from shardstep.cluster.api.errors import InvalidOption, InvalidRequest, brief
from shardstep.cluster.batch.cells import read_value
from shardstep.cluster.batch.chats import is_chat, parse_chat, to_openai
from shardstep.cluster.batch.formats.records import PROMPT_COLUMNS, SHAREGPT_COLUMNS, Cell, Record, normalise
from shardstep.cluster.batch.settings import FOREIGN_FIELDS, ExtraColumns
from shardstep.cluster.batch.spec import InputFlags
from shardstep.cluster.batch.template import Template
from shardstep.cluster.batch.tool_columns import TOOL_COLUMNS, read_tool_column
from shardstep.cluster.openai.calls import Call, read_call
from shardstep.engine.core.sampling import SAMPLING_FIELDS, Sampling

_SYSTEM_ROLES = ("system", "developer")
_MAX_PLAUSIBLE_TEMPERATURE = 2


@dataclass
class Row:
    source: str
    line: int
    id: Any = None
    prompts: list[Any] = field(default_factory=list)
    """Only an OpenAI line can have more than one."""
    sampling: Sampling = field(default_factory=Sampling)
    extra: dict[str, Any] = field(default_factory=dict)
    is_openai: bool | None = None
    """Whether it is a line of OpenAI's batch format. None if the record could not be read."""
    call: Call | None = None
    error: str | None = None

    @property
    def num_requests(self) -> int:
        """A row with an error counts as one request, which is refused."""
        return 1 if self.error else len(self.prompts)

    @property
    def where(self) -> str:
        return f"Line {self.line} of {self.source}"


class RowReader:
    def __init__(self, defaults: Sampling, flags: InputFlags, data_columns: Collection[str] = ()) -> None:
        """`defaults` are what a row's own sampling fields override. `data_columns` are never read as settings."""
        if flags.template is not None and flags.prompt_field:
            raise InvalidOption("Give --template or --prompt-field, not both.")
        self.flags, self._defaults, self._extras = flags, defaults, ExtraColumns()
        self._template = None if flags.template is None else Template(flags.template)
        prompt_field = [normalise(flags.prompt_field)] if flags.prompt_field else []
        self.named_columns = self._template.columns if self._template else prompt_field
        self._data_columns = data_columns
        self.has_read_tools = False
        """Whether any row so far had a tool column or a tool call."""

    def read(self, source: str, record: Record) -> Row:
        row = Row(source, record.line, error=record.error)
        if record.error:
            return row
        row.extra = columns = dict(record.columns)
        has_call = "body" in columns and ("custom_id" in columns or "url" in columns)
        row.is_openai = has_call and not self.named_columns and not any(name in columns for name in PROMPT_COLUMNS)
        try:
            self._read_openai(row) if row.is_openai else self._read_own(row)
        except InvalidRequest as error:
            row.error = str(error)
        return row

    def _read_openai(self, row: Row) -> None:
        columns, flags = row.extra, self.flags
        if flags.system is not None or flags.row_settings is False or flags.last_answer in ("drop", "continue"):
            raise InvalidOption(
                f"{row.where} is in OpenAI's batch format, whose requests are sent as they are. Leave out --system, "
                "--last-answer and --no-row-settings."
            )
        row.id, row.extra = columns.get("custom_id"), {}
        if str(columns.get("method") or "POST").upper() != "POST":
            raise InvalidRequest(f"The method must be POST, not {brief(columns['method'])}.")
        if stray := [name for name in columns if name in (*SAMPLING_FIELDS, *FOREIGN_FIELDS, *TOOL_COLUMNS)]:
            raise InvalidRequest(f"In OpenAI's format, {stray[0]} belongs in the body.")
        url = columns.get("url")
        url = f"/v1{url}" if url in ("/completions", "/chat/completions") else url  # As Azure has them.
        call = read_call(url, read_value("body", _take(columns, "body")), self._defaults)
        row.prompts, row.sampling, row.call = call.prompts, call.sampling, replace(call, prompts=[])

    def _read_own(self, row: Row) -> None:
        columns = row.extra
        named = {name: _take(dict(columns), name) for name in self.named_columns}
        row_id = _take(columns, "id")
        row.id = (str(row_id) or None) if isinstance(row_id, Cell) else row_id
        prompt = self._template.fill(named) if self._template else self._take_prompt(columns, named)
        row.sampling = self._take_sampling(row)
        row.prompts = [self._apply_chat_flags(prompt, row)]

    def _take_prompt(self, columns: dict[str, Any], named: dict[str, Any]) -> Any:
        present = list(columns)
        kinds = set(map(normalise, present))
        names = list(named) or [name for name in PROMPT_COLUMNS if name in kinds]
        names = names or [name for name in SHAREGPT_COLUMNS if name in kinds]
        taken = {name: _read_prompt(name, named.get(name, _take(columns, name))) for name in names}
        given = [name for name, value in taken.items() if value not in (None, "", [])]
        if len(given) > 1:
            raise InvalidRequest(f"The row has both {given[0]} and {given[1]}. --prompt-field names the one to use.")
        if not given and kinds.intersection(names):
            raise InvalidRequest("The prompt is empty.")
        if not given:
            raise InvalidRequest(
                f"The row has no {' or '.join(named or PROMPT_COLUMNS)}; its columns are {brief(present, 200)}. "
                "--prompt-field names the column to use."
            )
        name, prompt = given[0], taken[given[0]]
        kind, expected = {"prompt": (str, "text"), "token_ids": (list, "a list of ids")}.get(
            name, (list, "a list of messages")
        )
        if not named and not isinstance(prompt, kind) and not is_chat(prompt):
            hint = f" --prompt-field {name} takes any kind of prompt." if isinstance(prompt, str | list) else ""
            raise InvalidRequest(f"{name} must be {expected}, not {brief(prompt)}.{hint}")
        return prompt

    def _apply_chat_flags(self, prompt: Any, row: Row) -> Any:
        system, last_answer = self.flags.system, self.flags.last_answer
        if (is_given_as_chat := is_chat(prompt)) and self.flags.row_settings is not False:
            system = _take_system(to_openai(prompt[0]), row.extra) or system
        if isinstance(prompt, str) and (self.flags.chat or system is not None):
            prompt = [{"role": "user", "content": prompt}]
        if not is_chat(prompt):
            if system is not None and isinstance(prompt, list):
                raise InvalidRequest("--system goes with text or messages, and the row has token ids.")
            return prompt
        messages = list(map(to_openai, prompt))
        if system is not None and messages[0].get("role") not in _SYSTEM_ROLES:
            messages.insert(0, {"role": "system", "content": system})
        fields = self._take_tool_columns(row, is_given_as_chat)
        self.has_read_tools |= bool(fields) or any(message.get("tool_calls") for message in messages)
        ends_with_answer = messages[-1].get("role") == "assistant"
        if ends_with_answer and last_answer is None:
            raise InvalidOption(
                f"{row.where} is a chat that ends with the assistant's answer. Give --last-answer drop to answer in "
                "its place, --last-answer continue to write on from it, or --last-answer keep to add another after it."
            )
        if ends_with_answer and last_answer == "drop":
            messages.pop()
        if ends_with_answer and last_answer == "continue":
            fields["continue_last"] = True
        return Chat(messages, **fields) if fields else messages

    def _take_tool_columns(self, row: Row, is_given_as_chat: bool) -> dict[str, Any]:
        """An empty column stays among the extras, and so does one that the prompt's text is made from."""
        if self.flags.row_settings is False:
            return {}
        names = [name for name in TOOL_COLUMNS if name not in (*self._data_columns, *self.named_columns)]
        values = {name: read_tool_column(name, _take(dict(row.extra), name)) for name in names}
        fields = {name: value for name, value in values.items() if value is not None}
        for name, value in fields.items():
            if self.flags.row_settings is None and self.named_columns and not is_given_as_chat:
                raise _in_doubt(row, name, value)
            _take(row.extra, name)
        return fields

    def _take_sampling(self, row: Row) -> Sampling:
        columns = row.extra
        if self.flags.row_settings is False:
            return self._defaults
        names = [name for name in map(normalise, columns) if name in SAMPLING_FIELDS and name not in self._data_columns]
        own = {name: value for name in names if (value := read_value(name, _take(columns, name))) is not None}
        is_hot = isinstance(heat := own.get("temperature"), int | float) and heat > _MAX_PLAUSIBLE_TEMPERATURE
        if self.flags.row_settings is None and (is_hot or (own and self.named_columns)):
            name = "temperature" if is_hot else next(iter(own))
            raise _in_doubt(row, name, own[name])
        if isinstance(bias := own.get("logit_bias"), dict):  # Data sets give each row the keys of all, with nulls.
            own["logit_bias"] = {token: value for token, value in bias.items() if value is not None}
        for name, value in columns.items():
            if value not in (None, "") and normalise(name) not in (*self.named_columns, *self._data_columns):
                self._extras.check(name, value)
        return replace(self._defaults, **own)


def _take(columns: dict[str, Any], name: str) -> Any:
    """Remove a column, in whatever letter case. None if it is missing."""
    keys = [key for key in columns if normalise(key) == name]
    if len(keys) > 1:
        raise InvalidRequest(f"The row has both {brief(keys[0])} and {brief(keys[1])}; it needs only one.")
    return columns.pop(keys[0]) if keys else None


def _in_doubt(row: Row, name: str, value: Any) -> InvalidOption:
    return InvalidOption(
        f"{row.where} has {brief(value)} in the column {name}, which may be a setting or your data. Give "
        "--row-settings to use such columns as settings, or --no-row-settings to keep them as data."
    )


def _take_system(first_message: dict[str, Any], columns: dict[str, Any]) -> str | None:
    """Data sets keep a chat's system message in a column. It is returned if the chat needs it."""
    system = read_value("system", _take(dict(columns), "system"))
    is_needed = isinstance(system, str) and system.strip() and first_message.get("role") not in _SYSTEM_ROLES
    return str(_take(columns, "system")) if is_needed else None


def _read_prompt(name: str, value: Any) -> Any:
    """Text is a chat if it spells one, in a table or in a column that is meant for chats."""
    if isinstance(value, Cell) and name in ("messages", "token_ids"):
        return parse_chat(value) or read_value(name, value)
    if isinstance(value, Cell) or (isinstance(value, str) and name in ("messages", *SHAREGPT_COLUMNS)):
        return parse_chat(value) or str(value)
    return value
