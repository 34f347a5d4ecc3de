"""A model's files, from a folder or from the hub."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, tqdm

from shardstep.cluster.api.errors import ShardstepError, describe

_DESCRIPTIONS = [
    "*config.json",
    "*token*.json",
    "*.safetensors.index.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "*.jinja",
]
_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"


class ModelFiles:
    """The small files come first, so that a model that cannot run is refused before its weights are fetched."""

    def __init__(self, name: str, revision: str | None, with_code: bool) -> None:
        self.name = name
        self._is_local = os.path.isdir(os.path.expanduser(name))  # Unlike Path, these raise nothing for an odd name.
        if self._is_local and revision:
            raise ShardstepError(f"revision={revision} is for models on the hub, and {name} is a folder.")
        patterns = [*_DESCRIPTIONS, "*.py"] if with_code else _DESCRIPTIONS
        self.folder = Path(name).expanduser().resolve() if self._is_local else self._fetch(revision, patterns)
        if not os.path.isfile(self.folder / "config.json"):
            raise ShardstepError(f"{name} has no config.json, so it is not a transformers model.")

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        path = self.folder / name
        try:
            content = json.loads(path.read_bytes()) if path.exists() else {}
        except (OSError, ValueError) as error:
            raise ShardstepError(f"Cannot read {path}: {describe(error)}") from error
        if not isinstance(content, dict):
            raise ShardstepError(f"{path} does not hold a JSON object.")
        return content

    def fetch_weights(self) -> tuple[str, ...]:
        names = sorted(set(self.read_json(_INDEX).get("weight_map", {}).values())) or [_SINGLE]
        if (self.folder / _SINGLE).exists():
            names = [_SINGLE]
        for name in names:
            if not (self.folder / name).exists() and not self._is_local:
                try:
                    # The folder is named by its commit.
                    hf_hub_download(self.name, name, revision=self.folder.name, tqdm_class=_Bar)
                except Exception as error:
                    raise ShardstepError(f"Cannot fetch {name} of {self.name}: {_explain(error)}") from error
            if not (self.folder / name).exists():
                raise ShardstepError(f"{self.name} has no {name}. Only safetensors checkpoints are read.")
        return tuple(str(self.folder / name) for name in names)

    def _fetch(self, revision: str | None, patterns: list[str]) -> Path:
        try:
            options: dict[str, Any] = {"allow_patterns": patterns, "ignore_patterns": "*/*", "tqdm_class": _NoBar}
            return Path(snapshot_download(self.name, revision=revision, **options))
        except Exception as error:
            raise ShardstepError(f"Cannot find the model {self.name}: {_explain(error)}") from error


class _Bar(tqdm):
    """Also in a log, less often: the hub's own bar would leave a long download there without a sign of life."""

    is_wanted = True

    def __init__(self, *args: Any, **named: Any) -> None:
        named["disable"] = not self.is_wanted or are_progress_bars_disabled()
        named["mininterval"] = 0.1 if sys.stderr.isatty() else 10
        super().__init__(*args, **named)  # type: ignore[no-untyped-call]


class _NoBar(_Bar):
    is_wanted = False


def _explain(error: Exception) -> str:
    for kind, reason in (
        (HFValidationError, "it is neither a folder nor a valid name on the hub."),
        (GatedRepoError, "it is gated. Accept its terms on the hub and set HF_TOKEN."),
        (RevisionNotFoundError, "the hub has no such revision of it."),
        (RepositoryNotFoundError, "it is neither a folder nor on the hub. For a private one, set HF_TOKEN."),
        (
            LocalEntryNotFoundError,
            "it is not a folder, not in the cache, and the hub is switched off or did not give it.",
        ),
    ):
        if isinstance(error, kind):
            return reason
    return describe(error)
