"""One model for the whole life of a pool: every rank of every group must find the same bytes."""

import threading
from collections.abc import Sequence

from shardstep.cluster.api.errors import Unavailable
from shardstep.cluster.models.digests import digest_files
from shardstep.cluster.models.files import ModelFiles
from shardstep.cluster.models.identity import Identity, identify
from shardstep.cluster.models.node_copy import NodeCopy, WantedFiles


class PinnedModel:
    """The driver's files decide what the model is. Where a node shares them, only that node reads the weights."""

    def __init__(self, files: ModelFiles, ranks_read_config: bool) -> None:
        self._files = files
        layout = files.layout
        self._names = (*layout.weights, *(("config.json", *layout.code) if ranks_read_config else ()))
        self._identity: Identity | None = None
        self._lock = threading.Lock()

    @property
    def identity(self) -> Identity:
        """The identity of the files as they were when the first group was about to load."""
        assert self._identity
        return self._identity

    @property
    def wanted(self) -> WantedFiles:
        known = self._identity.files if self._identity else {}
        return WantedFiles(str(self._files.folder), self._names, self._files.on_hub, known)

    def accept(self, copies: Sequence[NodeCopy], hosts: Sequence[str]) -> None:
        """Checks each rank's copy before a group loads. No restart would help, so the error is not a `GroupFailed`."""
        commit = self._files.commit
        pinned = self._pin(Identity(commit, copies[0].files))
        expected = Identity(commit, {name: pinned.files[name] for name in self._names})
        for copy, host in zip(copies, hosts, strict=True):
            if changes := Identity(commit, copy.files).changes_since(expected):
                raise Unavailable(
                    f"The files in {copy.folder} on the node {host} are not those of the model that the pool started "
                    f"with: {changes}. Give every node the same files, and start a new pool."
                )

    def _pin(self, known: Identity) -> Identity:
        with self._lock:
            if self._identity is None:
                files = self._files
                identity = identify(files, known)
                # The driver read its config and tokeniser some time ago, and these weights must belong with them.
                now = digest_files(files.folder, files.descriptions, False, files.descriptions)
                if changes := Identity(None, now).changes_since(Identity(None, files.descriptions)):
                    raise Unavailable(f"{files.name} changed while the pool was starting: {changes}. Start it again.")
                self._identity = identity
            return self._identity
