"""What is stored for resuming, in the folder OUTPUT.resume. docs/batch.md has the format."""

import json
import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from hashlib import blake2b
from typing import IO, Any

from shardstep.cluster.api.errors import ShardstepError, brief
from shardstep.cluster.batch.locations import Location
from shardstep.cluster.batch.migration import upgrade_manifest

FORMAT = 2
_SEGMENT_BYTES = 8 << 20
_MIN_UPLOAD_SECONDS, _MAX_UPLOAD_SECONDS = 1.0, 30.0


@dataclass
class Manifest:
    input: str
    rows: str | None
    """A digest of the rows as they were read. None until a job of format 1 has been checked."""
    settings: dict[str, Any]
    """The flags and options that decide the results, except the model. Those at their defaults are left out."""
    model: Any = None
    """What `JobModel` records, which only it can compare."""
    seed: int = field(default_factory=lambda: secrets.randbits(53))
    created: int = field(default_factory=lambda: int(time.time()))
    finished: dict[str, int] | None = None
    """The failed rows and the bytes of an output that is written at the end, once it has been."""
    began_in_format: int = FORMAT

    @classmethod
    def read(cls, folder: Location) -> "Manifest | None":
        try:
            stored = json.loads(folder.fs.cat_file(f"{folder.path}/job.json"))
            if (version := stored.pop("format")) not in (1, FORMAT):
                raise ShardstepError(
                    f"{folder.name} has the format {brief(version)}, and this release reads 1 and {FORMAT}. Upgrade "
                    "Shardstep, or add --overwrite to start again."
                )
            return cls(**(upgrade_manifest(stored) if version == 1 else stored))
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise ShardstepError(f"{folder.name}/job.json is damaged. Add --overwrite to start again.") from None

    def write(self, folder: Location) -> None:
        text = json.dumps({"format": FORMAT, **asdict(self)}, indent=1).encode()
        if not folder.is_local:
            folder.fs.pipe_file(f"{folder.path}/job.json", text)
            return
        with open(f"{folder.path}/job.partial", "wb") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, f"{folder.path}/job.json")

    def differences(self, new: "Manifest") -> list[str]:
        def show(value: Any) -> str:
            return "unset" if value is None else brief(value)

        changes = []
        if new.input != self.input:
            hint = "" if self.rows else ", or this release finds other files in its folder or glob than the last did"
            changes.append(f"the input has changed{hint}")
        for name in sorted({*self.settings, *new.settings}):
            if (was := self.settings.get(name)) != (now := new.settings.get(name)):
                changes.append(f"{name} was {show(was)} and is {show(now)}")
        if not changes and self.rows not in (None, new.rows):
            changes.append(
                "the input has the same bytes but gives other rows, as when a file's ending or folder changes"
            )
        return changes

    def seed_of(self, place: int) -> int:
        """The seed of the row at that place. It has 53 bits, which JSON readers keep exactly."""
        return int.from_bytes(blake2b(f"{self.seed} {place}".encode(), digest_size=8).digest()) >> 11


class Journal:
    """Finished rows that are not yet in the output. On an object store, each upload is a new segment."""

    def __init__(self, folder: Location, check_lock: Callable[[], None]) -> None:
        self.folder, self._check_lock = folder, check_lock
        self._last_places = {segment.path: -1 for segment in folder.children("rows-")}
        self._file: IO[bytes] | None = None
        self._unsent = bytearray()
        self._began = self._last_upload = time.monotonic()

    @property
    def is_empty(self) -> bool:
        return not self._last_places

    def replay(self) -> Iterator[tuple[int, bytes, dict[str, Any]]]:
        """Each row's place, line and fields. A torn line is passed over."""
        for path in self._last_places:
            for line in self.folder.fs.cat_file(path).split(b"\n")[:-1]:
                number, _, text = line.partition(b" ")
                with suppress(ValueError):
                    place, fields = int(number), json.loads(text)
                    self._last_places[path] = max(self._last_places[path], place)
                    yield place, text + b"\n", fields

    def add(self, place: int, text: bytes) -> None:
        line = b"%d %b" % (place, text)
        if not self.folder.is_local:
            self._unsent += line
            return
        if self._file is None or self._file.tell() > _SEGMENT_BYTES:
            self.flush()
            self._file = open(self._new_path(), "wb")  # noqa: SIM115
        self._last_places[self._file.name] = max(self._last_places.get(self._file.name, 0), place)
        self._file.write(line)
        self._file.flush()

    def tick(self) -> None:
        """Upload the waiting rows if it is time. The interval grows with the job's age, to make few objects."""
        now = time.monotonic()
        interval = min(max((now - self._began) / 100, _MIN_UPLOAD_SECONDS), _MAX_UPLOAD_SECONDS)
        if self._unsent and (now - self._last_upload > interval or len(self._unsent) > _SEGMENT_BYTES):
            self.flush()

    def flush(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()
        if self._unsent:
            self._check_lock()
            path = self._new_path()
            self.folder.fs.pipe_file(path, bytes(self._unsent))
            self._last_places[path], self._last_upload = 0, time.monotonic()
            self._unsent.clear()

    def spent(self, num_written: int) -> list[str]:
        """The local segments that are closed, and whose rows are all among the first `num_written`."""
        current = self._file and self._file.name
        return [path for path, last in self._last_places.items() if last < num_written and path != current]

    def remove(self, paths: list[str] | None = None) -> None:
        """Delete those segments, or by default all of them."""
        for path in list(self._last_places) if paths is None else paths:
            del self._last_places[path]
            self.folder.fs.rm_file(path)

    def _new_path(self) -> str:
        return f"{self.folder.path}/rows-{secrets.token_hex(8)}"
