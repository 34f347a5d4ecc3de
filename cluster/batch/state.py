"""What is stored for resuming, in the folder OUTPUT.resume. docs/batch.md has the format."""

import json
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from hashlib import blake2b
from typing import Any

from shardstep.cluster.api.errors import ShardstepError, brief
from shardstep.cluster.batch.locations import Location
from shardstep.cluster.batch.migration import upgrade_manifest

FORMAT = 2
_MAX_UPLOAD_BYTES = 8 << 20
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
    knows_tools: bool = False
    """False for a job that began before rows could have tools, and lines had reasoning and tool calls."""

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
        with folder.extended("/job.json").replacing(folder.extended("/job.partial")) as file:
            file.write(json.dumps({"format": FORMAT, **asdict(self)}, indent=1).encode())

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
    """Finished rows that had to wait for the output. Each local run, or each upload to a store, writes a new file."""

    def __init__(self, folder: Location, check_lock: Callable[[], None]) -> None:
        self.folder, self._check_lock = folder, check_lock
        self._local_path, self._unsent = self._new_path(), bytearray()
        self._began = self._last_upload = time.monotonic()

    def files(self) -> list[Location]:
        return self.folder.children("rows-")

    def replay(self) -> Iterator[tuple[int, bytes, dict[str, Any]]]:
        """Each row's place, line and fields. A torn line is passed over."""
        for location in self.files():
            with location.reading() as file:
                for place, _, text in (line.partition(b" ") for line in file if line.endswith(b"\n")):
                    with suppress(ValueError):
                        yield int(place), text, json.loads(text)

    def add(self, place: int, text: bytes) -> None:
        line = b"%d %b" % (place, text)
        if self.folder.is_local:
            with open(self._local_path, "ab") as file:
                file.write(line)
        else:
            self._unsent += line

    def upload_if_due(self) -> None:
        """The interval grows with the job's age, so that a long job makes few objects."""
        now = time.monotonic()
        interval = min(max((now - self._began) / 100, _MIN_UPLOAD_SECONDS), _MAX_UPLOAD_SECONDS)
        if now - self._last_upload > interval or len(self._unsent) > _MAX_UPLOAD_BYTES:
            self.upload()

    def upload(self) -> None:
        if self._unsent:
            self._check_lock()
            self.folder.fs.pipe_file(self._new_path(), bytes(self._unsent))
            self._unsent, self._last_upload = bytearray(), time.monotonic()

    def clear(self) -> None:
        for location in self.files():
            location.remove()

    def _new_path(self) -> str:
        return f"{self.folder.path}/rows-{secrets.token_hex(8)}"
