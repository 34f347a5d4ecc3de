"""What identifies a model: a digest of each file that is loaded, and of no other."""

import hashlib
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardstep.cluster.api.errors import ShardstepError
from shardstep.cluster.api.options import Options
from shardstep.cluster.models import hub
from shardstep.cluster.models.digests import FileDigest, digest_files
from shardstep.cluster.models.files import ModelFiles

_MAX_NAMED_FILES = 3
_FORMAT_1_END_BYTES = 1 << 20


@dataclass(frozen=True)
class Identity:
    commit: str | None
    """None for a model in a folder. Two commits are the same model if their files are the same."""
    files: dict[str, FileDigest]

    @classmethod
    def from_json(cls, stored: Any) -> "Identity":
        try:
            return cls(stored["commit"], {name: FileDigest(**file) for name, file in stored["files"].items()})
        except (KeyError, TypeError, AttributeError):
            raise ShardstepError("The job's record of its model is damaged. Add --overwrite to start again.") from None

    def to_json(self) -> dict[str, Any]:
        return {"commit": self.commit, "files": {name: file._asdict() for name, file in sorted(self.files.items())}}

    def changes_since(self, old: "Identity") -> str:
        """Names the files that differ. The text is empty if this is the same model."""
        changes = []
        for name in sorted({*old.files, *self.files}):
            if name not in old.files or name not in self.files:
                changes.append(f"{name} is new" if name in self.files else f"{name} is gone")
            elif old.files[name].digest != self.files[name].digest:
                changes.append(f"{name} has changed")
        rest = len(changes) - _MAX_NAMED_FILES
        return ", ".join([*changes[:_MAX_NAMED_FILES], *([f"and {rest} more"] if rest > 0 else [])])


def identify(files: ModelFiles, known: Identity | None = None) -> Identity:
    """Fetches no weights, and reads none whose stamp is still the one in `known`."""
    files.check_weights()
    hints = known.files if known and bool(known.commit) == bool(files.commit) else {}
    present = [name for name in files.layout.weights if not files.commit or (files.folder / name).exists()]
    digests = files.descriptions | digest_files(files.folder, present, bool(files.commit), hints)
    for name in files.layout.weights:
        if files.commit and name not in digests:
            is_known = known and known.commit == files.commit and name in hints
            digests[name] = hints[name] if is_known else hub.fetch_digest(files.name, files.commit, name)
    return Identity(files.commit, digests)


class JobModel:
    """The model of a batch job: whether it is the one that the job began with, and what the job stores of it."""

    def __init__(self, options: Options) -> None:
        assert options.model
        self._files = ModelFiles(options.model, options.revision, options.trust_remote_code)
        self._compared: Identity | None = None

    def changes_since(self, stored: object) -> list[str]:
        """Empty if the job may resume. `stored` is an earlier `record`, or the string that format 1 has instead."""
        files = self._files
        if isinstance(stored, str):
            self._compared, is_commit = identify(files), len(stored) == 40
            commit, changes = stored if is_commit else None, self._changes_since_format_1(stored, is_commit)
        else:
            old = Identity.from_json(stored)
            self._compared = identify(files, old)
            commit, changes = old.commit, self._compared.changes_since(old)
        if commit and not files.commit:
            return [f"the model was the hub's commit {commit} and is now a folder"]
        if files.commit and not commit:
            return ["the model was a folder and is now one on the hub"]
        if changes and commit and commit != files.commit:
            return [f"the model has changed since its commit {commit} ({changes}), so resume with --revision {commit}"]
        return [f"the model has changed ({changes})"] if changes else []

    def refuse_newer_files(self, stored: object, created: int) -> None:
        """Format 1 hashed only the ends of a large file, so only the file's mtime can vouch for its middle."""
        files = self._files
        if not isinstance(stored, str) or files.commit:
            return
        loaded = {files.folder / name for name in (*files.descriptions, *files.layout.weights)}
        whole = {path for path in _format_1_paths(files) if path.stat().st_size <= 2 * _FORMAT_1_END_BYTES}
        if newer := sorted(str(path) for path in loaded - whole if int(path.stat().st_mtime) > created):
            raise ShardstepError(
                f"{newer[0]} was written after this job began, and the earlier release that began the job did not "
                "record all of that file. If the model is only a new copy of the same files, run "
                f"`touch -d @{created} {shlex.join(newer)}` and resume: no finished row is lost. If the model has "
                "changed, give another output, or add --overwrite to start again."
            )

    def record(self, loaded: Identity | None) -> dict[str, Any]:
        """What the job stores, as JSON data. A model that its pool `loaded` must be the one that was compared."""
        if loaded and self._compared and (changes := loaded.changes_since(self._compared)):
            raise ShardstepError(f"The model changed while it was loading ({changes}), so the job did not resume.")
        return (loaded or self._compared or identify(self._files)).to_json()

    def _changes_since_format_1(self, stored: str, is_commit: bool) -> str:
        files = self._files
        if not is_commit:
            return "" if files.commit or stored == _hash_as_format_1(files) else "its folder's files are not the same"
        if files.commit in (stored, None):
            return ""
        try:
            old = identify(ModelFiles(files.name, stored, files.with_code))
            return identify(files, self._compared).changes_since(old)
        except ShardstepError:
            return "that commit cannot be fetched to compare them"


def _format_1_paths(files: ModelFiles) -> list[Path]:
    """The files that format 1 hashed, whether they were loaded or not."""
    patterns = ["*config.json", "*token*.json", "*.safetensors.index.json", "vocab.*", "merges.txt", "*.model"]
    patterns += ["*.jinja", "*.safetensors", *(["*.py"] if files.with_code else [])]
    return sorted({path for pattern in patterns for path in files.folder.glob(pattern)})


def _hash_as_format_1(files: ModelFiles) -> str:
    digest = hashlib.sha256()
    for path in _format_1_paths(files):
        with path.open("rb") as file:
            digest.update(f"{path.name} {path.stat().st_size}".encode() + file.read(_FORMAT_1_END_BYTES))
            file.seek(max(path.stat().st_size - _FORMAT_1_END_BYTES, 0))
            digest.update(file.read())
    return digest.hexdigest()
