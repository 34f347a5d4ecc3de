"""One model for the whole life of a pool: every rank of every group must find the same bytes."""

import threading
from collections.abc import Sequence

from shardstep.cluster.api.errors import Unavailable
from shardstep.cluster.models.digests import digest_files
from shardstep.cluster.models.files import ModelFiles
from shardstep.cluster.models.identity import Identity, identify, name_changes
from shardstep.cluster.models.node_copy import NodeCopy, WantedFiles


class PinnedModel:
    """The driver's files decide what the model is. Where a node shares them, only that node reads the weights."""

    def __init__(self, files: ModelFiles, ranks_read_config: bool) -> None:
        self._files = files
        layout = files.layout
        self._names = (*layout.weights, *(("config.json", *layout.code) if ranks_read_config else ()))
        self._lock = threading.Lock()
        self.identity: Identity | None = None
        """That of the files as they were when the first group was about to load."""

    @property
    def wanted(self) -> WantedFiles:
        known = self.identity.files if self.identity else {}
        return WantedFiles(str(self._files.folder), self._names, self._files.on_hub, known)

    def accept(self, copies: Sequence[NodeCopy], hosts: Sequence[str]) -> None:
        """Checks each rank's copy before a group loads. No restart would help, so the error is not a `GroupFailed`."""
        with self._lock:
            pinned = self.identity = self.identity or self._identify(copies[0])
        for copy, host in zip(copies, hosts, strict=True):
            if changes := name_changes({name: pinned.files[name] for name in self._names}, copy.files):
                raise Unavailable(
                    f"The files in {copy.folder} on the node {host} are not those of the model that the pool started "
                    f"with: {changes}. Give every node the same files, and start a new pool."
                )

    def _identify(self, first_copy: NodeCopy) -> Identity:
        files = self._files
        identity = identify(files, Identity(files.commit, first_copy.files))
        # The driver read its config and tokeniser some time ago, and these weights must belong with them.
        now = digest_files(files.folder, files.descriptions, False, files.descriptions)
        if changes := name_changes(files.descriptions, now):
            raise Unavailable(f"{files.name} changed while the pool was starting: {changes}. Start it again.")
        return identity
