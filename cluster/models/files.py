"""A model's files, from a folder or from the hub."""

import hashlib
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import get_token, hf_hub_download, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, tqdm

from shardstep.cluster.api.errors import ShardstepError, describe
from shardstep.cluster.placement.weights import HubModel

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
_SAMPLE_BYTES = 1 << 20


class ModelFiles:
    """The small files come first, so that a model that cannot run is refused before its weights are fetched."""

    def __init__(self, name: str, revision: str | None, with_code: bool) -> None:
        self.name = name
        self._is_local = os.path.isdir(os.path.expanduser(name))  # Unlike Path, these raise nothing for an odd name.
        if self._is_local and revision:
            raise ShardstepError(f"revision={revision} is for models on the hub, and {name} is a folder.")
        self._patterns = [*_DESCRIPTIONS, "*.py"] if with_code else _DESCRIPTIONS
        self.folder = (
            Path(name).expanduser().resolve() if self._is_local else fetch_snapshot(name, revision, self._patterns)
        )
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

    @property
    def weight_paths(self) -> tuple[str, ...]:
        """They need not have been fetched."""
        return tuple(str(self.folder / name) for name in self._weight_names())

    @property
    def on_hub(self) -> HubModel | None:
        """What another node needs to fetch the same files. The folder is named by its commit."""
        patterns = (*self._patterns, *self._weight_names())
        return None if self._is_local else HubModel(self.name, self.folder.name, patterns, get_token())

    def identify(self) -> str:
        """The commit, or a hash of a folder's files. Of a large file, only its size and both ends count."""
        if not self._is_local:
            return self.folder.name
        digest = hashlib.sha256()
        paths = {path for pattern in (*self._patterns, "*.safetensors") for path in self.folder.glob(pattern)}
        for path in sorted(paths):
            with path.open("rb") as file:
                digest.update(f"{path.name} {path.stat().st_size}".encode() + file.read(_SAMPLE_BYTES))
                file.seek(max(path.stat().st_size - _SAMPLE_BYTES, 0))
                digest.update(file.read())
        return digest.hexdigest()

    def fetch_weights(self) -> tuple[str, ...]:
        for name in self._weight_names():
            if not (self.folder / name).exists() and not self._is_local:
                try:
                    hf_hub_download(self.name, name, revision=self.folder.name, tqdm_class=_Bar)
                except Exception as error:
                    raise ShardstepError(f"Cannot fetch {name} of {self.name}: {_explain(error)}") from error
            if not (self.folder / name).exists():
                raise ShardstepError(f"{self.name} has no {name}. Only safetensors checkpoints are read.")
        return self.weight_paths

    def _weight_names(self) -> list[str]:
        if (self.folder / _SINGLE).exists():
            return [_SINGLE]
        return sorted(set(self.read_json(_INDEX).get("weight_map", {}).values())) or [_SINGLE]


def fetch_snapshot(name: str, revision: str | None, patterns: Sequence[str], token: str | None = None) -> Path:
    try:
        options: dict[str, Any] = {"allow_patterns": list(patterns), "ignore_patterns": "*/*", "tqdm_class": _NoBar}
        return Path(snapshot_download(name, revision=revision, token=token, **options))
    except Exception as error:
        raise ShardstepError(f"Cannot find the model {name}: {_explain(error)}") from error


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
