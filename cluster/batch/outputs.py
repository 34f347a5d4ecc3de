"""The output file. Local JSON Lines grow as rows finish; the rest are written whole at the end."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

from shardstep.cluster.api.errors import ShardstepError
from shardstep.cluster.batch.locations import Location
from shardstep.cluster.batch.parquet_output import read_outcomes, write_parquet
from shardstep.cluster.batch.spool import Spool
from shardstep.cluster.batch.state import Journal, Manifest


class JobOutput(ABC):
    def __init__(self, target: Location, spool: Spool, journal: Journal) -> None:
        self.num_written = 0
        self._target, self._folder, self._spool, self._journal = target, journal.folder, spool, journal

    @abstractmethod
    def recover(self, manifest: Manifest) -> Iterator[dict[str, Any]]:
        """The fields of each row that an earlier run wrote, which `num_written` counts. Nothing is changed."""

    @abstractmethod
    def open(self) -> None: ...

    def add(self, place: int, text: bytes) -> None:
        """Keep a finished row until it can go into the file."""
        self._journal.add(place, text)
        self._spool.add_result(place, text)

    @abstractmethod
    def finish(self, manifest: Manifest, num_failed: int) -> None: ...

    def close(self) -> None:
        self._journal.flush()

    def changed(self, how: str) -> ShardstepError:
        return ShardstepError(
            f"{self._target.name} was changed after the job wrote it: {how}. Add --overwrite to start again."
        )


class AppendedOutput(JobOutput):
    """A local JSON Lines file, which grows in input order. Only rows that finish early go to the journal."""

    _file: IO[bytes] | None = None
    _whole_bytes = 0

    def recover(self, manifest: Manifest) -> Iterator[dict[str, Any]]:
        for text, fields, is_last in self._read_lines():
            if fields is None and is_last and text.lstrip()[:1] in b"{\0":
                break  # A kill tore the last line.
            self.num_written += 1
            self._whole_bytes += len(text)
            yield fields or {}

    def open(self) -> None:
        self._file = open(self._target.path, "ab")  # noqa: SIM115
        if self._file.tell() != self._whole_bytes:
            self._file.truncate(self._whole_bytes)
        self._write(self._spool.result(self.num_written))

    def add(self, place: int, text: bytes) -> None:
        if place == self.num_written:
            self._write(text)
        else:
            super().add(place, text)

    def finish(self, manifest: Manifest, num_failed: int) -> None:
        self._journal.flush()
        self._drop(self._journal.spent(self.num_written))

    def close(self) -> None:
        try:
            super().close()
        finally:
            if self._file:
                self._file.close()

    def _write(self, text: bytes | None) -> None:
        """Append the next row, and the finished rows that waited behind it."""
        assert self._file
        while text is not None:
            self._file.write(text)
            self.num_written += 1
            text = self._spool.result(self.num_written)
        self._file.flush()
        if self._target.size() is None or not os.path.samestat(
            os.fstat(self._file.fileno()), os.stat(self._target.path)
        ):
            raise ShardstepError(f"{self._target.name} was deleted or replaced while the job was writing it.")
        if spent := self._journal.spent(self.num_written):
            self._drop(spent)

    def _drop(self, segments: list[str]) -> None:
        assert self._file
        os.fsync(self._file.fileno())
        self._journal.remove(segments)

    def _read_lines(self) -> Iterator[tuple[bytes, dict[str, Any] | None, bool]]:
        with suppress(FileNotFoundError), open(self._target.path, "rb") as file:
            for text in file:
                fields = None
                with suppress(ValueError, RecursionError):
                    fields = json.loads(text) if text.endswith(b"\n") else None
                yield text, fields if isinstance(fields, dict) else None, not file.peek(1)


class AtomicOutput(JobOutput):
    """A Parquet or remote file, which appears whole at the end. Until then the journal has every row."""

    def recover(self, manifest: Manifest) -> Iterator[dict[str, Any]]:
        if manifest.finished is None:
            return
        if (size := self._target.size()) != manifest.finished["bytes"]:
            raise self.changed(f"it had {manifest.finished['bytes']:,} bytes, and has {size or 0:,}")
        with self._target.fs.open(self._target.path, "rb") as file:
            for fields in read_outcomes(file) if is_parquet(self._target) else map(json.loads, file):
                self.num_written += 1
                yield fields

    def open(self) -> None:
        """There is nothing to open."""

    def finish(self, manifest: Manifest, num_failed: int) -> None:
        self._journal.flush()
        if manifest.finished is None:
            draft = self._folder.extended("/output.partial")
            with draft.fs.open(draft.path, "wb") as file:
                self._write(file)
                if draft.is_local:
                    file.flush()
                    os.fsync(file.fileno())
            size = draft.size() or 0
            if draft.is_local:
                os.replace(draft.path, self._target.path)
            else:  # fsspec's mv and rm would take brackets in a name for a glob.
                draft.fs.cp_file(draft.path, self._target.path)
                draft.fs.rm_file(draft.path)
            manifest.finished = {"failed": num_failed, "bytes": size}
            manifest.write(self._folder)
        self._journal.remove()

    def _write(self, file: IO[bytes]) -> None:
        if is_parquet(self._target):
            write_parquet(self._spool.results, file)
        else:
            for text in self._spool.results():
                file.write(text)


def is_parquet(target: Location) -> bool:
    return target.path.lower().endswith(".parquet")
