"""Keeping plain data in the user's cache folder. An entry is a checksum, a newline and JSON, so it can hold no code."""

import json
import logging
import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path
from xxhash import xxh3_128_hexdigest

logger = logging.getLogger(__name__)

_MAX_ENTRIES, _MAX_BYTES = 256, 512 << 20
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, frozenset)}


class SummaryCache:
    """One entry. Those of `types` that are dataclasses may be in it. A cache that fails costs only time."""

    def __init__(self, key: str, types: Iterable[Any]) -> None:
        self._key, self._path = key, user_cache_path("shardstep") / "models" / key
        self._types = {each.__name__: each for each in types if isinstance(each, type) and is_dataclass(each)}

    def read(self) -> Any:
        """None if the entry is missing or broken, or if another user could have written it."""
        try:
            with self._path.open("rb") as file:
                status = os.fstat(file.fileno())
                if status.st_uid != os.geteuid() or status.st_mode & 0o022:
                    return None
                checksum, _, text = file.read().partition(b"\n")
            value = self._decode(json.loads(text)) if checksum == self._sum(text) else None
        except (OSError, ValueError, TypeError, KeyError):
            return None
        with suppress(OSError):
            self._path.touch()  # The entry that was used longest ago is the first to be removed.
        return value

    def write(self, value: Any) -> None:
        try:
            text = json.dumps(self._encode(value)).encode()
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            descriptor, partial = tempfile.mkstemp(dir=self._path.parent)
            with open(descriptor, "wb") as file:
                file.write(self._sum(text) + b"\n" + text)
            os.replace(partial, self._path)
            _remove_oldest(self._path.parent)
        except (OSError, TypeError) as error:
            logger.debug("The model's summary was not saved: %s", error)

    def _sum(self, text: bytes) -> bytes:
        return xxh3_128_hexdigest(self._key.encode() + text).encode()

    def _encode(self, value: Any) -> Any:
        """JSON's scalars stand for themselves, and all else is a list that begins with the name of its type."""
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        if kind is dict:
            items = list(value.items())
        elif kind in _SEQUENCES.values():
            items = value
        elif kind in self._types.values():
            items = [(field.name, getattr(value, field.name)) for field in fields(value)]
        else:
            raise TypeError(f"it holds a {kind.__name__}")
        return [kind.__name__, *map(self._encode, items)]

    def _decode(self, data: Any) -> Any:
        if not isinstance(data, list):
            return data
        name, items = data[0], map(self._decode, data[1:])
        if name in _SEQUENCES:
            return _SEQUENCES[name](items)
        return dict(items) if name == "dict" else self._types[name](**dict(items))


def _remove_oldest(folder: Path) -> None:
    entries = sorted(((path.stat(), path) for path in folder.iterdir()), key=lambda entry: -entry[0].st_mtime_ns)
    num_bytes = 0
    for count, (status, path) in enumerate(entries):
        num_bytes += status.st_size
        if count >= _MAX_ENTRIES or (count and num_bytes > _MAX_BYTES):
            path.unlink(missing_ok=True)
