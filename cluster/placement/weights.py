"""Finding a model's weights on the node of a rank."""

import os
from dataclasses import dataclass, field, replace

from shardstep.engine.errors import EngineError
from shardstep.engine.model.spec import ForeignSpec
from shardstep.worker.config import GroupConfig


@dataclass(frozen=True)
class HubModel:
    name: str
    commit: str
    patterns: tuple[str, ...]
    token: str | None = field(repr=False)


def find_on_node(paths: tuple[str, ...], hub: HubModel | None) -> str | None:
    """None if the driver's paths hold here. Else the hub's cache fetches it, once for all the ranks of the node."""
    missing = next((path for path in paths if not os.path.exists(path)), None)
    if missing is None:
        return None
    if hub is None:
        raise EngineError(f"Its node has no {missing}. A model's folder must be at the same path on every node.")
    from shardstep.cluster.models.files import fetch_snapshot

    return str(fetch_snapshot(hub.name, hub.commit, hub.patterns, hub.token))


def moved(config: GroupConfig, folder: str | None) -> GroupConfig:
    if folder is None:
        return config
    paths = tuple(os.path.join(folder, os.path.basename(path)) for path in config.weight_paths)
    spec = replace(config.spec, folder=folder) if isinstance(config.spec, ForeignSpec) else config.spec
    return replace(config, spec=spec, weight_paths=paths)
