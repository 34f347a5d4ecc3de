"""Finding a model's weights on the node of a rank."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from shardstep.cluster.models.digests import FileDigest, digest_files
from shardstep.engine.errors import EngineError
from shardstep.engine.model.spec import ForeignSpec
from shardstep.worker.config import GroupConfig


@dataclass(frozen=True)
class HubModel:
    name: str
    commit: str
    patterns: tuple[str, ...]
    token: str | None = field(repr=False)


@dataclass(frozen=True)
class WantedFiles:
    """The files that a rank reads."""

    folder: str
    """The driver's."""
    names: tuple[str, ...]
    hub: HubModel | None
    known: dict[str, FileDigest]


@dataclass(frozen=True)
class NodeCopy:
    folder: str
    files: dict[str, FileDigest]


def find_copy(wanted: WantedFiles) -> NodeCopy:
    """On the node of a rank. Weights that are read for their digest are then in the page cache for the load."""
    paths = tuple(os.path.join(wanted.folder, name) for name in wanted.names)
    folder = find_on_node(paths, wanted.hub) or wanted.folder
    return NodeCopy(folder, digest_files(Path(folder), wanted.names, wanted.hub is not None, wanted.known))


def reading_from(config: GroupConfig, copy: NodeCopy) -> GroupConfig:
    """The config for a rank that must load this copy, as it was when its digests were taken."""
    stamps = {os.path.join(copy.folder, name): file.stamp for name, file in copy.files.items()}
    return replace(moved(config, copy.folder), stamps=stamps)


def find_on_node(paths: tuple[str, ...], hub: HubModel | None) -> str | None:
    """None if the driver's paths hold here. Else the hub's cache fetches it, once for all the ranks of the node."""
    missing = next((path for path in paths if not os.path.exists(path)), None)
    if missing is None:
        return None
    if hub is None:
        raise EngineError(f"Its node has no {missing}. A model's folder must be at the same path on every node.")
    from shardstep.cluster.models.hub import fetch_snapshot  # A rank that has its files need not import it.

    return str(fetch_snapshot(hub.name, hub.commit, hub.patterns, hub.token))


def moved(config: GroupConfig, folder: str | None) -> GroupConfig:
    if folder is None:
        return config
    paths = tuple(os.path.join(folder, os.path.basename(path)) for path in config.weight_paths)
    spec = replace(config.spec, folder=folder) if isinstance(config.spec, ForeignSpec) else config.spec
    return replace(config, spec=spec, weight_paths=paths)
