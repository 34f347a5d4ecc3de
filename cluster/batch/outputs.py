"""The output file. Local JSON Lines grow as rows finish; the rest are written whole at the end."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any

from shardstep.cluster.api.errors import ShardstepError
from shardstep.cluster.batch.locations import Location
from shardstep.cluster.batch.parquet_output import read_outcomes, write_parquet
from shardstep.cluster.batch.spool import Spool
from shardstep.cluster.batch.state import Journal, Manifest


class JobOutput(ABC):
    def __init__(self, target: Location, spool: Spool, journal: Journal) -> None:
        self.num_written = 0
        self._target, self._spool, self._journal = target, spool, journal

    @abstractmethod
    def recover(self, manifest: Manifest) -> Iterator[dict[str, Any]]:
        """The fields of each row that an earlier run wrote, which `num_written` counts. Nothing is changed."""

    @abstractmethod
    def open(self, cleanup: ExitStack) -> None:
        """Discard whatever the file has beyond the recovered rows."""

    def add(self, place: int, text: bytes) -> None:
        """Keep a finished row until it can go into the file."""
        self._journal.add(place, text)
        self._spool.add_result(place, text)

    @abstractmethod
    def finish(self, manifest: Manifest, num_failed: int) -> None:
        """When this returns, every row is safely in the file, and the journal is no longer needed."""

    def changed(self, how: str) -> ShardstepError:
        return ShardstepError(
            f"{self._target.name} was changed after the job wrote it: {how}. Add --overwrite to start again."
        )


class AppendedOutput(JobOutput):
    """A local JSON Lines file, which grows in input order. Only rows that finish early go to the journal."""

    _recovered_bytes = 0

    def recover(self, manifest: Manifest) -> Iterator[dict[str, Any]]:
        with suppress(FileNotFoundError), open(self._target.path, "rb") as file:
            for text in file:
                fields: dict[str, Any] = {}
                with suppress(ValueError, RecursionError):
                    fields = json.loads(text) if text.startswith(b"{") and text.endswith(b"\n") else {}
                if not fields and not file.peek(1) and text.lstrip()[:1] in b"{\0":
                    break  # A kill tore the last line.
                self.num_written += 1
                self._recovered_bytes += len(text)
                yield fields

    def open(self, cleanup: ExitStack) -> None:
        self._file = cleanup.enter_context(open(self._target.path, "ab"))  # noqa: SIM115
        if self._file.tell() != self._recovered_bytes:
            self._file.truncate(self._recovered_bytes)
        self._append(self._spool.result(self.num_written))

    def add(self, place: int, text: bytes) -> None:
        if place == self.num_written:
            self._append(text)
        else:
            super().add(place, text)

    def finish(self, manifest: Manifest, num_failed: int) -> None:
        os.fsync(self._file.fileno())

    def _append(self, text: bytes | None) -> None:
        """Write the next row, and the finished rows that waited behind it."""
        while text is not None:
            self._file.write(text)
            self.num_written += 1
            text = self._spool.result(self.num_written)
        self._file.flush()
        path = self._target.path
        if not os.path.exists(path) or not os.path.samestat(os.fstat(self._file.fileno()), os.stat(path)):
            raise ShardstepError(f"{self._target.name} was deleted or replaced while the job was writing it.")


class AtomicOutput(JobOutput):
    """A Parquet or remote file, which appears whole at the end. Until then the journal has every row."""

    def recover(self, manifest: Manifest) -> Iterator[dict[str, Any]]:
        if manifest.finished is None:
            return
        if (size := self._target.size()) != manifest.finished["bytes"]:
            raise self.changed(f"it had {manifest.finished['bytes']:,} bytes, and has {size or 0:,}")
        with self._target.reading() as file:
            for fields in read_outcomes(file) if is_parquet(self._target) else map(json.loads, file):
                self.num_written += 1
                yield fields

    def open(self, cleanup: ExitStack) -> None:
        cleanup.callback(self._journal.upload)
        if not self.num_written and self._target.size() is not None:
            self._target.remove()

    def finish(self, manifest: Manifest, num_failed: int) -> None:
        if manifest.finished is not None:
            return
        self._journal.upload()
        with self._target.replacing(self._journal.folder.extended("/output.partial")) as file:
            if is_parquet(self._target):
                write_parquet(self._spool.results, file)
            else:
                file.writelines(self._spool.results())
        manifest.finished = {"failed": num_failed, "bytes": self._target.size() or 0}
        manifest.write(self._journal.folder)


def is_parquet(target: Location) -> bool:
    return target.path.lower().endswith(".parquet")
