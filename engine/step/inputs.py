"""A step's inputs. They lie in one buffer, so that one copy takes them to the device."""

from __future__ import annotations

import math
from array import array
from typing import Any

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardstep.engine.core.limits import CacheShape, Limits
from shardstep.engine.core.messages import NO_STATE, Segment
from shardstep.engine.kernels.interface import Batch, Draw, Sequences
from shardstep.engine.sampling.sampler import LogitsBatch, SamplerInputs
from shardstep.engine.system.device import Copier, host_buffer, upload

_ALIGNMENT = 16
_NO_RANK = -1


class StepInputs:
    """One int32 buffer on the device, whose fields are laid out as `_shapes` lists them.

    There are two host copies of it, so that a step can be staged in one while the step before is still being copied
    from the other.
    """

    def __init__(
        self, limits: Limits, shape: CacheShape, max_positions: int, max_logits_rows: int, device: torch.device
    ) -> None:
        max_tokens, num_layer_groups = limits.max_batch_tokens, len(shape.windows)
        self.max_sequences = min(limits.max_batch_requests, max_tokens)
        self.max_length = shape.max_length(max_positions)
        self._spare_page = shape.num_pages
        self._shapes = {
            "indices": (max_logits_rows,),
            "sampling_ranks": (max_logits_rows,),
            "draws": (max_logits_rows, 2 * len(Draw._fields)),
            "token_ids": (max_tokens,),
            "positions": (max_tokens,),
            "wants_logits": (max_tokens,),
            "table_starts": (num_layer_groups, _aligned(max_tokens)),
            **({"state_slots": (2, _aligned(max_tokens))} if shape.num_states else {}),
            **({"is_long": (max_tokens,)} if limits.short_context else {}),
            "sequence_starts": (self.max_sequences + 1,),
            "num_sequences": (1,),
            # This field is last, so that the copy can stop at the end of the step's tables.
            "page_tables": (num_layer_groups * self.max_sequences * shape.pages_for(self.max_length) + max_tokens,),
        }
        self._offsets, size = {}, 0
        for name, dimensions in self._shapes.items():
            self._offsets[name], size = size, size + _aligned(math.prod(dimensions))
        self._buffer = torch.empty(size, dtype=torch.int32, device=device)
        self._fields: dict[str, Tensor] = self._split_fields(self._buffer)
        hosts = [host_buffer(device, size) for _ in range(2)]
        self._hosts = [(Copier(host, self._buffer), self._split_fields(host.numpy())) for host in hosts]
        self.token_ids, self.indices = self._fields["token_ids"], self._fields["indices"]
        draws = self._fields["draws"].view(torch.float64)
        self.for_sampler = SamplerInputs(self.token_ids, self.indices, draws, self._fields["sampling_ranks"])

    def batch(self, is_decode: bool) -> Batch:
        fields = self._fields
        sequences = Sequences(fields["sequence_starts"], fields["num_sequences"], self.max_length, is_decode)
        names = ("token_ids", "positions", "table_starts", "wants_logits", "page_tables", "state_slots", "is_long")
        return Batch(**{name: fields[name] for name in names if name in fields}, sequences=sequences)

    def stage(self, segments: list[Segment], num_rows: int, logits_batches: list[LogitsBatch]) -> None:
        """Send the segments and the first batch of logits rows to the device.

        Rows from the last segment's end up to `num_rows` are padding: each is token 0 at position 0 of the spare page.
        """
        self._hosts.reverse()
        copy, fields = self._hosts[0]
        token_ids, positions, tables, starts = array("i"), array("i"), array("i"), array("i")
        table_starts = [array("i") for _ in range(len(fields["table_starts"]))]
        for segment in segments:
            starts.append(len(token_ids))
            token_ids += segment.token_ids
            positions.extend(range(segment.start, segment.start + len(segment.token_ids)))
            for starts_of_rows, table in zip(table_starts, segment.tables, strict=True):
                starts_of_rows.extend([len(tables)] * len(segment.token_ids))
                tables += table
        end = len(token_ids)
        fields["token_ids"][:end], fields["positions"][:end] = token_ids, positions
        for layer_group, starts_of_rows in enumerate(table_starts):
            fields["table_starts"][layer_group, :end] = starts_of_rows
        if num_rows > end:
            fields["token_ids"][end:num_rows] = fields["positions"][end:num_rows] = 0
            fields["table_starts"][:, end:num_rows] = numpy.arange(len(tables), len(tables) + num_rows - end)
            tables.extend([self._spare_page] * (num_rows - end))
        fields["page_tables"][: len(tables)] = tables
        fields["sequence_starts"][: len(starts)], fields["sequence_starts"][len(starts) :] = starts, end
        fields["num_sequences"][0] = len(starts)
        if "state_slots" in fields:
            _write_state_slots(fields["state_slots"][:, :end], segments, starts)
        if "is_long" in fields:
            lengths = [len(segment.token_ids) for segment in segments]
            fields["is_long"][:end] = numpy.repeat([segment.is_long for segment in segments], lengths)
            fields["is_long"][end:num_rows] = 0
        fields["wants_logits"][:num_rows] = 0
        for logits_batch in logits_batches:
            fields["wants_logits"][logits_batch.rows] = 1
        _write_logits_batch(fields, logits_batches[0] if logits_batches else LogitsBatch([], [], []))
        copy(self._offsets["page_tables"] + len(tables))

    def stage_logits_batch(self, logits_batch: LogitsBatch) -> None:
        """Send a further batch of logits rows. Its fields come first in the buffer, so the rest is left alone."""
        values = numpy.zeros(self._offsets["token_ids"], numpy.int32)
        _write_logits_batch(self._split_fields(values), logits_batch)
        self._buffer[: len(values)] = upload(values, self._buffer.device)

    def _split_fields(self, buffer: Any) -> dict[str, Any]:
        return {
            name: buffer[start : start + math.prod(self._shapes[name])].reshape(self._shapes[name])
            for name, start in self._offsets.items()
            if start < len(buffer)
        }


def _write_state_slots(slots: NDArray[numpy.int32], segments: list[Segment], starts: array[int]) -> None:
    slots[:] = NO_STATE
    for segment, start in zip(segments, starts, strict=True):
        assert segment.states
        slots[0, start] = segment.states.source
        for offset, target in segment.states.targets.items():
            if offset < len(segment.token_ids):  # There may be fewer drafts than there is room for.
                slots[1, start + offset] = target


def _write_logits_batch(fields: dict[str, NDArray[numpy.int32]], logits_batch: LogitsBatch) -> None:
    count = len(logits_batch.rows)
    fields["indices"][count:], fields["sampling_ranks"][count:] = 0, _NO_RANK
    if count:
        fields["indices"][:count], fields["sampling_ranks"][:count] = logits_batch.rows, logits_batch.sampling_ranks
        fields["draws"].view(numpy.float64)[:count] = logits_batch.draws


def _aligned(count: int) -> int:
    return count + -count % _ALIGNMENT
