"""The buffers of a forward pass, and the ways in which a rank's results reach the other ranks.

One decoder serves both styles of spec/sharding.py, and only this file knows which it has. They differ in `operand`, and
in how a projection reaches the residual stream. Either each rank adds to its own columns of the stream, which are then
gathered. Or the ranks put the whole update together, by an all-reduce or a gather, and each adds it to its own copy of
the stream. An update can travel in 16 bits, and the stream cannot.
"""

import math
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from shardstep.engine.collectives.distributed import Distributed
from shardstep.engine.collectives.interface import Collectives, Solo
from shardstep.engine.kernels.interface import Kernels, Matrix, Norm, Op, Routes
from shardstep.engine.model.adapters import Adapting
from shardstep.engine.spec.layers import Rotary
from shardstep.engine.spec.model import IDENTITY, Activation
from shardstep.engine.spec.sharding import Sharding, Split

Write = Callable[[Tensor, bool], list[Op]]
"""Gives the ops that put this rank's part of an update in a tensor or, given True, add it to what that holds."""


class Operand(NamedTuple):
    """The activation between a pair of matrices."""

    own: Tensor
    """Where this rank writes its columns."""
    gather: list[Op]
    read: Tensor
    """What the second matrix reads: all the columns or, if that matrix is split by rows, this rank's own."""


class Workspace(Generic[Matrix]):
    def __init__(
        self, sharding: Sharding, kernels: Kernels[Matrix], collectives: Collectives, rows: int, is_exact: bool
    ) -> None:
        self.sharding, self.spec, self.rank = sharding, sharding.spec, collectives.rank
        self.kernels, self.collectives, self.rows = kernels, collectives, rows
        # Exact results must round an update in the same way at every tp, and so also at tp=1.
        self._sends_updates = sharding.splits_rows or (is_exact and kernels.operand_dtype != torch.float32)
        self._buffers: dict[object, Tensor] = {}
        self.rotations: dict[Rotary, Tensor] = {}
        """Where the layers expect the output of each `rotary` op."""
        self.adapting: Adapting[Matrix] | None = None
        """Set while the ops of a forward pass with adapters are being bound."""

    def buffer(self, role: object, *shape: int, is_gathered: bool = False, is_operand: bool = False) -> Tensor:
        """A buffer of [token, *shape].

        All layers share one buffer for each role and shape. `is_operand` gives it the dtype in which the kernels take a
        matmul's inputs.
        """
        if (role, shape) not in self._buffers:
            allocate = (self.collectives if is_gathered else Solo(self.kernels.device)).allocate
            dtype = self.kernels.operand_dtype if is_operand else torch.float32
            self._buffers[role, shape] = allocate(self.rows, math.prod(shape), dtype).view(self.rows, *shape)
        return self._buffers[role, shape]

    def rotation(self, rotary: Rotary) -> Tensor:
        return self.rotations.setdefault(rotary, self.buffer(rotary, 2 * len(rotary.frequencies)))

    def operand(self, role: str, split: Split, *leading: int) -> Operand:
        if self.sharding.splits_rows:
            own = self.buffer(role, *leading, len(split[self.rank]), is_operand=True)
            return Operand(own, [], own)
        whole = self.buffer(role, *leading, split[-1].stop, is_gathered=True, is_operand=True)
        return Operand(*self.collectives.gather_columns(whole, split), whole)

    def partial_updates(self, role: str, count: int) -> Tensor:
        """Room for that many of this rank's parts of an update, for each token."""
        is_whole = self.sharding.splits_rows
        width = self.spec.hidden_size if is_whole else len(self.sharding.hidden[self.rank])
        return self.buffer(role, count, width, is_operand=is_whole)

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        out: Tensor,
        norm: Norm | None = None,
        activation: Activation = IDENTITY,
        accumulate: bool = False,
    ) -> list[Op]:
        """The kernels' `linear`, for a matrix that adapters may change."""
        kernels = self.kernels
        if not self.adapting or not (slots := self.adapting.slots.find(matrix)):
            return [kernels.linear(x, matrix, out, norm, activation, accumulate)]
        routes = Routes(self.adapting.rows, self.adapting.rows.view(torch.float32))  # A matmul reads no weights there.
        low, change = (
            self.buffer(role, 1, width, is_operand=True)
            for role, width in (("low", slots.rank), ("change", slots.width))
        )
        return [
            kernels.expert_linear(x, slots.down, routes, low, norm),
            kernels.expert_linear(low, slots.up, routes, change),
            kernels.linear(x, matrix, out, norm, activation, accumulate, change[:, 0]),
        ]

    def project(self, x: Tensor, matrix: Matrix) -> Write:
        scale = self.spec.update_scale
        activation = IDENTITY if scale == 1 else Activation("scaled", slope=scale)
        return lambda out, adds: self.linear(x, matrix, out, None, activation, adds)

    def add(self, write: Write, norm: Norm | None, hidden: Tensor) -> Iterator[Op]:
        """hidden += norm(update)"""
        if self._sends_updates or norm:
            update, ops = self.assemble("update", write)
            yield from [*ops, *self.add_whole(update, norm, hidden)]
        else:
            yield from [*write(self.updated_part(hidden), True), *self._gather(hidden)]

    def assemble(self, role: str, write: Write) -> tuple[Tensor, list[Op]]:
        """Returns a buffer, and the ops after which every rank has the whole update there."""
        collectives = self.collectives
        update = self.buffer(role, self.spec.hidden_size, is_gathered=True, is_operand=self._sends_updates)
        if self.sharding.splits_rows:
            assert isinstance(collectives, Distributed)
            return update, [*write(update, False), collectives.all_reduce(update)]
        own, gather = collectives.gather_columns(update, self.sharding.hidden)
        return update, [*write(own, False), *gather]

    def add_whole(self, update: Tensor, norm: Norm | None, hidden: Tensor) -> list[Op]:
        """hidden += norm(update), where every rank has all of the update."""
        columns, part = self._updated_columns(), self.updated_part(hidden)
        if norm:
            return [self.kernels.add_normalised(update, norm, columns, part), *self._gather(hidden)]
        return [self.kernels.multiply(self.updated_part(update), part, accumulate=True), *self._gather(hidden)]

    def scale(self, hidden: Tensor, factor: Tensor) -> list[Op]:
        part = self.updated_part(hidden)
        return [self.kernels.multiply(part, part, gate=factor.expand(self.rows, 1)), *self._gather(hidden)]

    def clear(self, out: Tensor) -> Op:
        return self.kernels.multiply(out.new_zeros(out.shape[1]).expand(out.shape), out)

    def updated_part(self, hidden: Tensor) -> Tensor:
        """The columns of the residual stream that this rank adds to."""
        columns = self._updated_columns()
        return hidden[:, columns.start : columns.stop]

    def _updated_columns(self) -> range:
        return range(self.spec.hidden_size) if self._sends_updates else self.sharding.hidden[self.rank]

    def _gather(self, hidden: Tensor) -> list[Op]:
        if self._sends_updates:
            return []
        return self.collectives.gather_columns(hidden, self.sharding.hidden, self.updated_part(hidden)).ops
