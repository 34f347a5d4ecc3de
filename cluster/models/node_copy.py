"""Finding a model's weights on the node of a rank."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from xxhash import xxh3_128_hexdigest

from shardstep.cluster.models.digests import FileDigest, digest_files
from shardstep.engine.errors import EngineError
from shardstep.engine.spec.model import FallbackSpec, ModelSpec
from shardstep.worker.config import GroupConfig


@dataclass(frozen=True)
class HubModel:
    name: str
    commit: str
    token: str | None = field(repr=False)


@dataclass(frozen=True)
class WantedFiles:
    """The files that a rank reads: those of the weights first, and in their order."""

    folder: str
    """The model's folder on the driver's node."""
    names: tuple[str, ...]
    hub: HubModel | None
    known: dict[str, FileDigest]
    """The digests of the driver's files. Empty until a group has been accepted."""


@dataclass(frozen=True)
class NodeCopy:
    folder: str
    files: dict[str, FileDigest]
    """The files are in the order of `WantedFiles.names`."""
    draft: "NodeCopy | None" = None


def find_copy(wanted: WantedFiles) -> NodeCopy:
    """Runs on the node of a rank. Weights that are read for their digest are then in the page cache for the load."""
    folder, names, hub = Path(wanted.folder), wanted.names, wanted.hub
    missing = [name for name in names if not os.path.exists(folder / name)]
    if missing and hub:
        from shardstep.cluster.models.hub import fetch_snapshot  # A rank that has its files need not import it.

        # The hub's cache fetches each file once for all the ranks of the node.
        folder = fetch_snapshot(hub.name, hub.commit, names, hub.token)
    elif missing and wanted.known and os.path.exists(folder / "config.json"):
        # The folder is mounted, so it has been saved anew. The driver names what is gone, and does not try again.
        names = tuple(name for name in names if name not in missing)
    elif missing:
        path = folder / missing[0]
        raise EngineError(f"Its node has no {path}. A model's folder must be at the same path on every node.")
    return NodeCopy(str(folder), digest_files(folder, names, hub is not None, wanted.known))


def reading_from(config: GroupConfig, copy: NodeCopy) -> GroupConfig:
    """The config for a rank that must load this copy, as it was when its digests were taken."""
    stamps = {os.path.join(copy.folder, name): file.stamp for name, file in copy.files.items()}
    spec = replace(config.spec, folder=copy.folder) if isinstance(config.spec, FallbackSpec) else config.spec
    paths, digest = tuple(stamps)[: len(config.weight_paths)], None
    if isinstance(spec, ModelSpec) and spec.quantize == "int4":
        digests = [file.digest for file in copy.files.values()]
        digest = xxh3_128_hexdigest(repr((digests, sorted(config.weight_index.items()))).encode())
    if (draft := config.draft) and copy.draft:
        draft = replace(draft, weight_paths=tuple(os.path.join(copy.draft.folder, name) for name in copy.draft.files))
    return replace(config, spec=spec, weight_paths=paths, stamps=stamps, weights_digest=digest, draft=draft)
