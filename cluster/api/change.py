"""A call that changes the pool itself. A server takes it only with an admin key."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from shardstep.cluster.api.errors import InvalidRequest, brief

WeightSource = str | os.PathLike[str] | Mapping[str, Any] | Iterable[tuple[str, Any]]
ChangeKind = Literal["update_weights", "pause", "resume", "sleep", "wake", "reset_prefix_cache"]


@dataclass(frozen=True)
class Change:
    kind: ChangeKind
    drain: bool = True
    """Whether open requests finish first. Otherwise they are cancelled."""
    source: WeightSource = ()

    def __post_init__(self) -> None:
        if not isinstance(self.drain, bool):
            raise InvalidRequest(f"drain must be true or false, not {brief(self.drain)}.", "drain")
