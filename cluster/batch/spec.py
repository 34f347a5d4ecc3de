"""What the command line asks of a job."""

from dataclasses import dataclass, field
from typing import Any, Literal

from shardstep.cluster.api.options import Options
from shardstep.engine.core.sampling import Sampling


def _flag(description: str) -> Any:
    return field(default=None, metadata={"description": description, "unset": None})


@dataclass(frozen=True)
class InputFlags:
    """The flags that say how files become rows. None is a flag that was not given."""

    prompt_field: str | None = _flag("The column that holds the prompt.")
    template: str | None = _flag("Make each prompt from this text, with a row's value in place of each {column}.")
    chat: bool | None = _flag("Send text prompts as a user's message, through the chat template.")
    system: str | None = _flag("The system message of each chat that has none. Text then becomes a user's message.")
    row_settings: bool | None = _flag("Whether columns named like sampling fields are settings, where in doubt.")
    last_answer: Literal["drop", "continue", "keep"] | None = _flag(
        "For a chat that ends with the assistant's answer: answer in its place, write on from it, or answer after it."
    )
    format: Literal["jsonl", "json", "csv", "tsv", "parquet", "arrow", "xlsx", "txt"] | None = _flag(
        "The input's format. Default: by its ending."
    )
    encoding: str | None = _flag("Of a text input without a byte order mark, such as cp1252. Default: UTF-8.")


@dataclass(frozen=True)
class JobSpec:
    source: str
    target: str
    options: Options
    sampling: Sampling
    flags: InputFlags = InputFlags()
    overwrite: bool = False
