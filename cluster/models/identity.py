"""What identifies a model: a digest of each file that is loaded, and of no other."""

from dataclasses import dataclass

from shardstep.cluster.models import hub
from shardstep.cluster.models.digests import FileDigest, digest_files
from shardstep.cluster.models.files import ModelFiles

_MAX_NAMED_FILES = 3


@dataclass(frozen=True)
class Identity:
    commit: str | None
    """None for a model in a folder. Two commits are the same model if their files are the same."""
    files: dict[str, FileDigest]


def name_changes(old: dict[str, FileDigest], new: dict[str, FileDigest]) -> str:
    """Names the files that differ. The text is empty if they are those of the same model."""
    changes = []
    for name in sorted({*old, *new}):
        if name not in old or name not in new:
            changes.append(f"{name} is new" if name in new else f"{name} is gone")
        elif old[name].digest != new[name].digest:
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
