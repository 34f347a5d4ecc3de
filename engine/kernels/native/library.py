"""Calling the compiled library. `csrc/abi.h` is the one description of its interface."""

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, Self

from cffi import FFI
from torch import Tensor

from shardstep.engine.errors import GroupBroken
from shardstep.engine.kernels.interface import Op
from shardstep.engine.kernels.native.build import SOURCES
from shardstep.engine.kernels.program import Fusible
from shardstep.engine.system import progress

Library = Any
"""The functions and constants of abi.h."""

ffi = FFI()
ffi.cdef((SOURCES / "abi.h").read_text())


@cache
def load_library(path: Path) -> Library:
    # Never unloaded, since its threads run for as long as the process does.
    library: Library = ffi.dlopen(str(path), os.RTLD_NOW | os.RTLD_NODELETE)
    progress.include(library.progress)
    return library


class StructArray:
    """An argument that is an array of structs."""

    def __init__(self, struct: str, items: Sequence[object]) -> None:
        self._items = items  # Keeps the tensors alive.
        self.address = ffi.new(f"{struct}[]", [_with_addresses(item) for item in items])


class NativeOp(Fusible):
    """One function of the library, bound to its arguments. A tensor among them stands for its address."""

    def __init__(self, library: Library, function: str, **fields: object) -> None:
        self.library = library
        self._fields = fields  # Keeps the tensors alive.
        self.args = ffi.new(f"{function.title().replace('_', '')} *", _with_addresses(fields))
        self.call = (getattr(library, function), self.args)

    def __call__(self, rows: int) -> None:
        _check(self.library, self.call[0](self.args, rows))

    @classmethod
    def fuse(cls, ops: Sequence[Self]) -> Op:
        calls = ffi.new("Call[]", [op.call for op in ops])
        return lambda rows: _check(ops[0].library, ops[0].library.run_calls(calls, len(ops), rows))


def _check(library: Library, status: int) -> None:
    if status == library.STATUS_TIMED_OUT:
        raise GroupBroken("Timed out waiting for another rank.")
    if status == library.STATUS_ABANDONED:
        raise GroupBroken("Another rank has failed.")


def _with_addresses(value: object) -> object:
    if isinstance(value, dict):
        return {name: _with_addresses(field) for name, field in value.items() if field is not None}
    if isinstance(value, StructArray):
        return value.address
    return ffi.cast("void *", value.data_ptr()) if isinstance(value, Tensor) else value
