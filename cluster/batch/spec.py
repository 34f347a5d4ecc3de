"""What the command line asks of a job."""

from dataclasses import dataclass
from typing import Literal

from shardstep.cluster.api.options import Options
from shardstep.cluster.api.sampling import Sampling


@dataclass(frozen=True)
class InputFlags:
    """How files become rows, under the names of the flags. None is a flag that was not given."""

    format: str | None = None
    encoding: str | None = None
    prompt_field: str | None = None
    template: str | None = None
    chat: bool | None = None
    system: str | None = None
    row_settings: bool | None = None
    last_answer: Literal["drop", "continue", "keep"] | None = None


@dataclass(frozen=True)
class JobSpec:
    source: str
    target: str
    options: Options
    sampling: Sampling
    flags: InputFlags = InputFlags()
    overwrite: bool = False
