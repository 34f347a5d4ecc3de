"""Running a list of ops."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Self, cast

from shardstep.engine.kernels.interface import Op
from shardstep.engine.system import progress


class Fusible(ABC):
    """An op that can run together with its neighbours, without Python between them."""

    @classmethod
    @abstractmethod
    def fuse(cls, ops: Sequence[Self]) -> Op: ...


class Program:
    def __init__(self, ops: Iterable[Op]) -> None:
        self._ops: list[Op] = []
        for kind, neighbours in groupby(ops, type):
            run = list(neighbours)
            self._ops += [kind.fuse(cast(list[Fusible], run))] if issubclass(kind, Fusible) else run

    def __call__(self, rows: int) -> None:
        for op in self._ops:
            op(rows)
            progress.tick()
