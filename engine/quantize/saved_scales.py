"""The scales that earlier starts have searched for, kept in the user's cache folder.

A model's folder holds zip archives, each with what one rank searched for in one start. An entry is a rectangle of one
matrix's scales, so ranks at any other tp can piece their own together. The archive's checksums find broken entries.
Nothing here can fail a load: what cannot be read is searched for again, and what cannot be written is left unsaved.
"""

import json
import os
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile, ZipFile

import torch
from torch import Tensor
from xxhash import xxh3_128_hexdigest

from shardstep.engine.quantize.rounding import METHOD_VERSION

_ABANDONED_SECONDS = 24 * 3600  # An unfinished archive this old is that of a rank that was killed.


class Rectangle(NamedTuple):
    """Some of a stored matrix's scales, which are [column, group]."""

    matrix: str
    columns: range
    groups: range

    def to_name(self) -> str:
        return json.dumps([self.matrix, *([run.start, run.stop, run.step] for run in (self.columns, self.groups))])

    @classmethod
    def from_name(cls, name: str) -> "Rectangle":
        matrix, columns, groups = json.loads(name)
        return cls(matrix, range(*columns), range(*groups))


class SavedScales:
    """With no folder, it finds nothing and saves nothing."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._entries: dict[str, list[tuple[Rectangle, ZipFile]]] = defaultdict(list)
        self._partial = folder and folder / f"{uuid.uuid4().hex}.partial"
        self._writer: ZipFile | None = None

    def find(self, wanted: Rectangle) -> tuple[Tensor, Tensor]:
        """Returns the scales, and a mask of those that were found."""
        scales = torch.zeros(len(wanted.columns), len(wanted.groups), dtype=torch.bfloat16)
        is_found = torch.zeros(scales.shape, dtype=torch.bool)
        for held, archive in self._entries[wanted.matrix]:
            columns, groups = _overlap(wanted.columns, held.columns), _overlap(wanted.groups, held.groups)
            if columns and groups and not is_found[columns[0], groups[0]].all():
                with suppress(Exception):  # zipfile raises many kinds of error for damaged bytes.
                    values = torch.frombuffer(bytearray(archive.read(held.to_name())), dtype=torch.bfloat16)
                    values = values.view(len(held.columns), len(held.groups))
                    scales[columns[0], groups[0]], is_found[columns[0], groups[0]] = values[columns[1], groups[1]], True
        return scales, is_found

    def add(self, rectangle: Rectangle, scales: Tensor) -> None:
        if self._partial is None:
            return
        try:
            if self._writer is None:
                self._partial.parent.mkdir(parents=True, exist_ok=True)
                self._writer = ZipFile(self._partial, "x")
            self._writer.writestr(rectangle.to_name(), scales.view(torch.uint8).numpy().tobytes())
        except OSError:
            self._discard()

    @contextmanager
    def opened(self) -> Iterator[None]:
        """What the block adds appears in the folder all at once, and only if the block raises nothing."""
        with ExitStack() as stack:
            stack.callback(self._discard)
            with suppress(OSError):
                for path in sorted(self._folder.iterdir()) if self._folder else ():
                    with suppress(OSError):
                        self._read_index(path, stack)
            yield
            if self._writer and self._partial:
                # Replicas that start together search for the same scales. Their archives get one name.
                name = xxh3_128_hexdigest("".join(self._writer.namelist()).encode())
                with suppress(OSError):
                    self._writer.close()
                    os.replace(self._partial, self._partial.with_name(f"{name}.zip"))

    def _read_index(self, path: Path, stack: ExitStack) -> None:
        if path.suffix == ".partial" and path.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
            path.unlink()
        elif path.suffix == ".zip":
            try:
                archive = stack.enter_context(ZipFile(path))
                for rectangle in map(Rectangle.from_name, archive.namelist()):
                    self._entries[rectangle.matrix].append((rectangle, archive))
            except (BadZipFile, NotImplementedError, TypeError, ValueError):
                path.unlink()

    def _discard(self) -> None:
        with suppress(OSError):
            if self._writer:
                self._writer.close()
        with suppress(OSError):
            if self._partial:
                self._partial.unlink()
        self._writer = self._partial = None


def find_folder(weights_digest: str) -> Path:
    from platformdirs import user_cache_path  # Imported late, so that the GPU checks run without the package.

    return user_cache_path("shardstep") / "scales" / f"v{METHOD_VERSION}-{weights_digest}"


def _overlap(one: range, other: range) -> tuple[slice, slice] | None:
    """Where the values that both ranges have lie in each of them."""
    first = max(one.start, other.start)
    if one.step != other.step or first not in one or first not in other:
        return None
    count = len(range(first, min(one.stop, other.stop), one.step))
    return slice(one.index(first), one.index(first) + count), slice(other.index(first), other.index(first) + count)
