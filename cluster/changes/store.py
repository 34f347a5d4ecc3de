"""The pool's own copy of its updated weights, on disk. The ranks read it, and so does any rank that replaces one."""

import fcntl
import os
import shutil
import socket
import tempfile
import threading
from collections.abc import Collection
from contextlib import suppress
from itertools import count
from pathlib import Path

from shardstep.cluster.api.change import WeightSource
from shardstep.cluster.api.errors import InvalidRequest, ShardstepError, Unavailable, brief, engine_errors_as
from shardstep.cluster.changes.tensor_files import TensorFiles, name_tensors
from shardstep.cluster.models.layout import read_layout, refuse_adapter, refuse_two_checkpoints
from shardstep.engine.system.stamps import read_stamp, unchanged
from shardstep.worker.changes import NewWeights


class WeightStore:
    """Its folder is made at the first update. One thread at a time may add and remove files, and any may close it."""

    def __init__(self, parent: str | None) -> None:
        self._parent = Path(parent or tempfile.gettempdir()).expanduser().absolute()
        self._folder: Path | None = None
        self._numbers = count()
        self._lock, self._is_closed = threading.Lock(), False

    def add(self, source: WeightSource) -> NewWeights:
        """A folder is copied too, because a trainer soon overwrites or removes it."""
        if isinstance(source, str | os.PathLike):
            return self._add_folder(os.fspath(source))
        files = TensorFiles(lambda: self._new_path("tensors.safetensors"))
        with files:
            for name, tensor in name_tensors(source):
                files.write(name, tensor)
        return NewWeights(files.paths, {})

    def keep_only(self, paths: Collection[str]) -> None:
        with self._lock, suppress(OSError):
            for path in list(self._folder.iterdir()) if self._folder else ():
                if str(path) not in paths:
                    path.unlink()

    def close(self) -> None:
        with self._lock:
            folder, self._folder, self._is_closed = self._folder, None, True
            if folder:
                shutil.rmtree(folder, ignore_errors=True)
                os.close(self._claim)

    def _add_folder(self, name: str) -> NewWeights:
        if not os.path.isdir(os.path.expanduser(name)):
            raise InvalidRequest(f"There is no folder {brief(name, 200)} on the pool's machine.", "source")
        folder = Path(name).expanduser()
        try:
            names = [path.name for path in folder.iterdir()]
            refuse_adapter(name, names)
            layout = read_layout(folder, names, with_code=False)
            refuse_two_checkpoints(folder, layout, names)
        except (ShardstepError, OSError) as error:
            raise InvalidRequest(str(error), "source") from None
        for file in layout.weights:
            if not (file.endswith(".safetensors") and os.path.isfile(folder / file)):
                raise InvalidRequest(f"{name} has no safetensors file {file}. No other format is read.", "source")
        sources = [str(folder / file) for file in layout.weights]
        copies = [self._new_path(os.path.basename(source)) for source in sources]
        with engine_errors_as(InvalidRequest), unchanged({source: read_stamp(source) for source in sources}):
            for source, copy in zip(sources, copies, strict=True):
                try:
                    shutil.copyfile(source, copy)
                except OSError as error:
                    raise ShardstepError(f"Cannot copy {source} to {self._parent}: {error.strerror}.") from None
        return NewWeights(copies, layout.index)

    def _new_path(self, name: str) -> str:
        with self._lock:
            if self._is_closed:
                raise Unavailable("The pool is closed.")
            try:
                self._folder = self._folder or self._make_folder()
            except OSError as error:
                raise ShardstepError(f"Cannot write in {self._parent} (update_dir): {error.strerror}.") from None
            return str(self._folder / f"{next(self._numbers)}-{name}")

    def _make_folder(self) -> Path:
        """It is locked while the pool lives. So one of this host's that has files and no lock is a killed pool's."""
        prefix = f"shardstep-weights-{socket.gethostname()}@"
        self._parent.mkdir(parents=True, exist_ok=True)
        for other in self._parent.iterdir():
            with suppress(OSError):
                if other.name.startswith(prefix) and any(other.iterdir()):
                    os.close(_claim(other))
                    shutil.rmtree(other)
        folder = Path(tempfile.mkdtemp(prefix=prefix, dir=self._parent))
        self._claim = os.open(folder, os.O_RDONLY)
        with suppress(OSError):  # Where a file system cannot lock folders, no other pool can claim this one either.
            fcntl.flock(self._claim, fcntl.LOCK_EX)
        return folder


def _claim(folder: Path) -> int:
    """Returns a descriptor that holds the folder's lock, or raises OSError."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
