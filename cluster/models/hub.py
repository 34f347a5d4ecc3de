"""A model's repository on the Hugging Face hub, and why it cannot be had."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, tqdm

from shardstep.cluster.api.errors import ShardstepError, describe
from shardstep.cluster.models.digests import FileDigest


def fetch_snapshot(
    name: str,
    revision: str | None,
    patterns: Sequence[str],
    token: str | None = None,
    essential: Sequence[str] | None = None,
) -> Path:
    """If the hub is away, a cached snapshot will do if it has each `essential` file, which by default means all."""
    options: dict[str, Any] = {"allow_patterns": list(patterns), "tqdm_class": _NoBar}
    try:
        return Path(huggingface_hub.snapshot_download(name, revision=revision, token=token, **options))
    except errors.IncompleteSnapshotError as error:
        folder = Path(error.snapshot_path)
        listed = set(list_files(name, folder.name) or ())
        for file in patterns if essential is None else essential:
            if file in listed and not (folder / file).exists():
                raise ShardstepError(f"Cannot fetch {file} of {name}: {_explain(error)}") from error
        return folder
    except Exception as error:
        raise ShardstepError(f"Cannot find the model {name}: {_explain(error)}") from error


def list_files(name: str, commit: str) -> list[str] | None:
    """All the files of a commit, whether fetched or not. None if neither the cache nor the hub tells."""
    with suppress(errors.CachedRepoTreeNotFoundError):
        return [file.path for file in huggingface_hub.get_cached_repo_tree(name, revision=commit)]
    with suppress(Exception):  # Whatever keeps the hub away is explained if a file is then needed.
        return huggingface_hub.list_repo_files(name, revision=commit)
    return None


def fetch_file(name: str, commit: str, file: str) -> None:
    with _explaining(f"Cannot fetch {file} of {name}"):
        huggingface_hub.hf_hub_download(name, file, revision=commit, tqdm_class=_Bar)


def fetch_digest(name: str, commit: str, file: str) -> FileDigest:
    """Asks the hub for the SHA-256 of a weights file, which is also the name of its blob in the cache."""
    with _explaining(f"Cannot fetch {file} of {name}"):
        metadata = huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(name, file, revision=commit))
    return FileDigest(f"sha256:{metadata.etag}", None)


class _Bar(tqdm):
    """A progress bar that also writes to a log, less often. The hub's own would be silent there in a long download."""

    is_wanted = True

    def __init__(self, *args: Any, **named: Any) -> None:
        named["disable"] = not self.is_wanted or are_progress_bars_disabled()
        named["mininterval"] = 0.1 if sys.stderr.isatty() else 10
        super().__init__(*args, **named)  # type: ignore[no-untyped-call]


class _NoBar(_Bar):
    is_wanted = False


@contextmanager
def _explaining(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ShardstepError(f"{what}: {_explain(error)}") from error


def _explain(error: BaseException) -> str:
    # The hub's client reports most failures as a miss in its cache, with the real one as the cause.
    cause = (error.__cause__ or error) if isinstance(error, errors.LocalEntryNotFoundError) else error
    for kind, reason in (
        (errors.HFValidationError, "it is neither a folder nor a valid name on the hub."),
        (errors.GatedRepoError, "it is gated. Accept its terms on the hub and set HF_TOKEN."),
        (errors.DisabledRepoError, "the hub has disabled its repository."),
        (errors.RevisionNotFoundError, "the hub has no such revision of it."),
        (errors.RepositoryNotFoundError, "it is neither a folder nor on the hub. For a private one, set HF_TOKEN."),
        (errors.RemoteEntryNotFoundError, "its repository has no such file."),
    ):
        if isinstance(cause, kind):
            return reason
    endpoint = huggingface_hub.constants.ENDPOINT
    if isinstance(cause, errors.OfflineModeIsEnabled):
        return "it is not in the cache, and HF_HUB_OFFLINE has switched the hub off."
    if isinstance(cause, errors.HfHubHTTPError):
        return _explain_status(endpoint, cause.response.status_code)
    if cause is not error:
        return f"it is not in the cache, and the hub at {endpoint} cannot be reached: {describe(cause)}"
    return describe(error)


def _explain_status(endpoint: str, status: int) -> str:
    advice = {
        401: "It does not accept the token. Set HF_TOKEN to a valid one.",
        403: "Access is forbidden. Check that HF_TOKEN may read this repository, and that no proxy blocks it.",
        429: "That is its rate limit. Try again later, or set HF_TOKEN for a higher limit.",
    }.get(status, "It is unavailable. Try again later." if status >= 500 else "Check the name and HF_ENDPOINT.")
    return f"the hub at {endpoint} answered {status}. {advice}"
