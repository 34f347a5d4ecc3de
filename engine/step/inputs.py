"""A step's inputs. They lie in one buffer, so that one copy takes them to the device."""

from __future__ import annotations

import math
from array import array
from typing import Any, NamedTuple

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardstep.engine.core.limits import CacheShape, Limits
from shardstep.engine.core.messages import Segment
from shardstep.engine.kernels.interface import Batch, Draw, Sequences
from shardstep.engine.system.device import Copier, host_buffer, upload

_ALIGNMENT = 16
_NOBODY = -1


class LogitsBatch(NamedTuple):
    """Rows whose logits are computed and sampled together."""

    rows: list[int]
    draws: list[Draw]
    owners: list[int]


class Inputs:
    """There are two host buffers: a step is staged in one while the step before may still be copied from the other."""

    def __init__(
        self, limits: Limits, shape: CacheShape, max_positions: int, max_turn: int, device: torch.device
    ) -> None:
        max_tokens, num_groups = limits.max_batch_tokens, len(shape.windows)
        self.max_sequences = min(limits.max_batch_requests, max_tokens)
        self.max_length = shape.max_length(max_positions)
        self._spare_page = shape.num_pages
        self._shapes = {
            "indices": (max_turn,),
            "owners": (max_turn,),
            "draws": (max_turn, 2 * len(Draw._fields)),
            "token_ids": (max_tokens,),
            "positions": (max_tokens,),
            "wants_logits": (max_tokens,),
            "table_starts": (num_groups, _aligned(max_tokens)),
            "sequence_starts": (self.max_sequences + 1,),
            "num_sequences": (1,),
            # Last, so that the copy can stop where the step's tables do.
            "page_tables": (num_groups * self.max_sequences * shape.pages_for(self.max_length) + max_tokens,),
        }
        self._offsets, size = {}, 0
        for name, dimensions in self._shapes.items():
            self._offsets[name], size = size, size + _aligned(math.prod(dimensions))
        self._buffer = torch.empty(size, dtype=torch.int32, device=device)
        self._parts: dict[str, Tensor] = self._cut(self._buffer)
        hosts = [host_buffer(device, size) for _ in range(2)]
        self._hosts = [(Copier(host, self._buffer), self._cut(host.numpy())) for host in hosts]
        self.token_ids, self.indices, self.owners = (self._parts[name] for name in ("token_ids", "indices", "owners"))
        self.draws = self._parts["draws"].view(torch.float64)

    def batch(self, is_decode: bool) -> Batch:
        parts = self._parts
        sequences = Sequences(parts["sequence_starts"], parts["num_sequences"], self.max_length, is_decode)
        names = ("token_ids", "positions", "table_starts", "wants_logits", "page_tables")
        return Batch(**{name: parts[name] for name in names}, sequences=sequences)

    def stage(self, segments: list[Segment], num_rows: int, turns: list[LogitsBatch]) -> None:
        """The segments and the first turn. Each further row is a token 0 that is alone on the spare page."""
        self._hosts.reverse()
        copy, parts = self._hosts[0]
        token_ids, positions, tables, starts = array("i"), array("i"), array("i"), array("i")
        table_starts = [array("i") for _ in range(len(parts["table_starts"]))]
        for segment in segments:
            starts.append(len(token_ids))
            token_ids += segment.token_ids
            positions.extend(range(segment.start, segment.start + len(segment.token_ids)))
            for of_group, table in zip(table_starts, segment.tables, strict=True):
                of_group.extend([len(tables)] * len(segment.token_ids))
                tables += table
        end = len(token_ids)
        parts["token_ids"][:end], parts["positions"][:end] = token_ids, positions
        for group, of_group in enumerate(table_starts):
            parts["table_starts"][group, :end] = of_group
        if num_rows > end:
            parts["token_ids"][end:num_rows] = parts["positions"][end:num_rows] = 0
            parts["table_starts"][:, end:num_rows] = numpy.arange(len(tables), len(tables) + num_rows - end)
            tables.extend([self._spare_page] * (num_rows - end))
        parts["page_tables"][: len(tables)] = tables
        parts["sequence_starts"][: len(starts)], parts["sequence_starts"][len(starts) :] = starts, end
        parts["num_sequences"][0] = len(starts)
        parts["wants_logits"][:num_rows] = 0
        for turn in turns:
            parts["wants_logits"][turn.rows] = 1
        _write_turn(parts, turns[0] if turns else LogitsBatch([], [], []))
        copy(self._offsets["page_tables"] + len(tables))

    def stage_turn(self, turn: LogitsBatch) -> None:
        """A turn after the first."""
        values = numpy.zeros(self._offsets["token_ids"], numpy.int32)
        _write_turn(self._cut(values), turn)
        self._buffer[: len(values)] = upload(values, self._buffer.device)

    def _cut(self, buffer: Any) -> dict[str, Any]:
        return {
            name: buffer[start : start + math.prod(self._shapes[name])].reshape(self._shapes[name])
            for name, start in self._offsets.items()
            if start < len(buffer)
        }


def _write_turn(parts: dict[str, NDArray[numpy.int32]], turn: LogitsBatch) -> None:
    count = len(turn.rows)
    parts["indices"][count:], parts["owners"][count:] = 0, _NOBODY
    if count:
        parts["indices"][:count], parts["owners"][:count] = turn.rows, turn.owners
        parts["draws"].view(numpy.float64)[:count] = turn.draws


def _aligned(count: int) -> int:
    return count + -count % _ALIGNMENT
