"""The model of a batch job: whether it is the one that the job began with, and what the job stores of it."""

from dataclasses import asdict
from typing import Any

import msgspec

from shardstep.cluster.api.errors import ShardstepError
from shardstep.cluster.api.options import Options
from shardstep.cluster.batch import migration
from shardstep.cluster.models.files import ModelFiles
from shardstep.cluster.models.identity import Identity, identify, name_changes


class JobModel:
    def __init__(self, options: Options) -> None:
        assert options.model
        self.files = ModelFiles(options.model, options.revision, options.trust_remote_code)
        self._compared: Identity | None = None

    def changes_since(self, stored: object) -> list[str]:
        """Empty if the job may resume. `stored` is an earlier `record`, or the string that format 1 has instead."""
        files = self.files
        if isinstance(stored, str):
            self._compared = identify(files)
            commit, changes = migration.compare_model(stored, files, self._compared)
        else:
            try:
                old = msgspec.convert(stored, Identity)
            except msgspec.ValidationError:
                raise ShardstepError("The job's model record is damaged. Add --overwrite to start again.") from None
            self._compared = identify(files, old)
            commit, changes = old.commit, name_changes(old.files, self._compared.files)
        if commit and not files.commit:
            return [f"the model was the hub's commit {commit} and is now a folder"]
        if files.commit and not commit:
            return ["the model was a folder and is now one on the hub"]
        if changes and commit and commit != files.commit:
            return [f"the model has changed since its commit {commit} ({changes}), so resume with --revision {commit}"]
        return [f"the model has changed ({changes})"] if changes else []

    def record(self, loaded: Identity | None) -> dict[str, Any]:
        """What the job stores, as JSON data. A model that its pool `loaded` must be the one that was compared."""
        if loaded and self._compared and (changes := name_changes(self._compared.files, loaded.files)):
            raise ShardstepError(f"The model changed while it was loading ({changes}), so the job did not resume.")
        return asdict(loaded or self._compared or identify(self.files))
