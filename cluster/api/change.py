"""A call that changes the pool itself. A server takes it only with an admin key."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from shardstep.cluster.api.errors import InvalidRequest, brief

WeightSource = str | os.PathLike[str] | Mapping[str, Any] | Iterable[tuple[str, Any]]
ChangeKind = Literal[
    "update_weights", "pause", "resume", "sleep", "wake", "reset_prefix_cache", "load_adapter", "unload_adapter"
]


@dataclass(frozen=True)
class Change:
    kind: ChangeKind
    drain: bool = True
    """Whether open requests finish first. Otherwise they are cancelled."""
    source: WeightSource = ()
    name: str = ""
    """An adapter's."""

    def __post_init__(self) -> None:
        if not isinstance(self.drain, bool):
            raise InvalidRequest(f"drain must be true or false, not {brief(self.drain)}.", "drain")
        if not isinstance(self.name, str):
            raise InvalidRequest(f"An adapter's name must be text, not {brief(self.name)}.", "name")
        if self.kind == "load_adapter" and not isinstance(self.source, str | os.PathLike):
            raise InvalidRequest(f"An adapter's path must be a folder or a hub name, not {brief(self.source)}.", "path")
