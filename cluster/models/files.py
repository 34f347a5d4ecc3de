"""A model's files, from a folder or from the hub."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import get_token

from shardstep.cluster.api.errors import ShardstepError
from shardstep.cluster.models import hub
from shardstep.cluster.models.digests import digest_files
from shardstep.cluster.models.layout import (
    DESCRIPTIONS,
    ESSENTIALS,
    find_other_weights,
    read_json,
    read_layout,
    refuse_adapter,
    refuse_two_checkpoints,
)
from shardstep.cluster.models.node_copy import HubModel
from shardstep.engine.spec.overrides import merge_overrides


class ModelFiles:
    """The small files come first, so that a model that cannot run is refused before its weights are fetched."""

    def __init__(
        self, name: str, revision: str | None, with_code: bool, config_overrides: Mapping[str, Any] | None = None
    ) -> None:
        self.name, self.with_code, self.config_overrides = name, with_code, dict(config_overrides or {})
        self.commit: str | None = None
        """The commit on the hub, or None for a folder."""
        if os.path.isdir(os.path.expanduser(name)):  # Unlike Path, these raise nothing for an odd name.
            if revision:
                raise ShardstepError(f"revision={revision} is for models on the hub, and {name} is a folder.")
            self.folder = Path(name).expanduser().resolve()
        else:
            patterns = (*DESCRIPTIONS, "*.safetensors.index.json", *(["*.py"] if with_code else []))
            self.folder = hub.fetch_snapshot(name, revision, patterns, essential=ESSENTIALS)
            self.commit = self.folder.name
        listed = hub.list_files(name, self.commit) if self.commit else None
        self._names, self._is_list_whole = {*(listed or ()), *self._list_folder()}, bool(listed or not self.commit)
        refuse_adapter(name, self._names)
        if not os.path.isfile(self.folder / "config.json"):
            raise ShardstepError(f"{name} has no config.json, so it is not a transformers model.")
        self.layout = layout = read_layout(self.folder, self._names, with_code)
        self.descriptions = digest_files(self.folder, (*layout.descriptions, *layout.code), False, {})
        """Digests of the small files. They are taken before the files are parsed, so that any later change shows."""

    def read_json(self, name: str) -> dict[str, Any]:
        """Returns an empty object if there is no such file. config.json comes with its overrides."""
        return merge_overrides(read_json(self.folder / name), self.config_overrides if name == "config.json" else {})

    @property
    def short_name(self) -> str:
        """The name on the hub, or the last part of the folder as it was given."""
        return self.name if self.commit else os.path.basename(os.path.abspath(os.path.expanduser(self.name)))

    @property
    def weight_paths(self) -> tuple[str, ...]:
        """Where the weights are, or will be once they are fetched."""
        return tuple(str(self.folder / name) for name in self.layout.weights)

    @property
    def has_no_weights(self) -> bool:
        """True of a folder that holds a config, and no weights in any format."""
        return not (self.commit or self.layout.index or find_other_weights(self._names))

    @property
    def on_hub(self) -> HubModel | None:
        """What another node needs to fetch the same files."""
        return HubModel(self.name, self.commit, get_token()) if self.commit else None

    def check_weights(self) -> None:
        """Refuses a model that does not have one whole safetensors checkpoint. Nothing is fetched."""
        if not self.commit:  # On the hub nobody could remove one, so transformers' choice of the single file holds.
            refuse_two_checkpoints(self.folder, self.layout, self._names)
        for name in self.layout.weights:
            if name in self._names or (self.folder / name).exists() or not self._is_list_whole:
                continue
            if self.layout.index:
                raise ShardstepError(f"{self.name} has no {name}, which its index lists.")
            message = f"{self.name} has no {name}. Only safetensors checkpoints are read."
            if others := find_other_weights(self._names):
                message += f" It has {others[0]}: load the model with transformers, and save it with save_pretrained."
            raise ShardstepError(message)

    def fetch_weights(self) -> tuple[str, ...]:
        self.check_weights()
        for name in self.layout.weights:
            if self.commit and not (self.folder / name).exists():
                hub.fetch_file(self.name, self.commit, name)
        return self.weight_paths

    def _list_folder(self) -> list[str]:
        paths = (*self.folder.glob("*"), *self.folder.glob("additional_chat_templates/*"))
        return [str(path.relative_to(self.folder)) for path in paths if os.path.isfile(path)]
