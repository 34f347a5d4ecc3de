"""Executing a plan: move pages, fill the input buffers, run the model, sample."""

from array import array
from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch import Tensor

from shardstep.engine.cache import PagedCache
from shardstep.engine.collectives.interface import Collectives
from shardstep.engine.core.limits import Limits
from shardstep.engine.core.messages import Plan, Sample, Segment
from shardstep.engine.kernels.interface import AttentionLayer, Batch, Kernels, Op
from shardstep.engine.kernels.native.library import Program
from shardstep.engine.model.spec import ForeignSpec, ModelSpec
from shardstep.engine.sampler import Query, Sampler

_MAX_LOGIT_ROWS = 96  # More rows than this are sampled in turns, which bounds the memory for logits.


class Model(Protocol):
    layers: list[AttentionLayer]

    def body(self, batch: Batch, cache: PagedCache) -> Iterable[Op]:
        """Called with the number of tokens."""

    def head(self, indices: Tensor, logits: Tensor) -> Iterable[Op]:
        """Called with the number of the batch's tokens, listed in `indices`, whose logits are wanted."""


class Runner:
    def __init__(
        self,
        model: Model,
        spec: ModelSpec | ForeignSpec,
        cache: PagedCache,
        kernels: Kernels[Any],
        group: Collectives,
        limits: Limits,
    ) -> None:
        max_tokens, shape = limits.max_batch_tokens, cache.shape
        max_entries = min(limits.max_batch_requests, max_tokens) * shape.pages_for(shape.max_length(spec.max_positions))
        per_token = torch.empty(4, max_tokens, dtype=torch.int32)
        page_tables = torch.empty(len(shape.windows), max_entries, dtype=torch.int32)
        indices = torch.empty(min(max_tokens, _MAX_LOGIT_ROWS), dtype=torch.int32)
        self.logits = group.allocate(len(indices), spec.vocab_size)
        batch = Batch(per_token[0], per_token[1], per_token[2], per_token[3], page_tables)
        self._body = Program(model.body(batch, cache))
        self._head = Program(model.head(indices, self.logits))
        self._sampler = Sampler(self.logits, kernels, group)
        self._cache = cache
        self._inputs = [*per_token[:3].numpy(), *page_tables.numpy()]
        self._wants_logits = batch.wants_logits.numpy()
        self._indices = indices.numpy()
        self._last_samples: list[Sample] = []

    def execute(self, plan: Plan) -> list[Sample]:
        """Run one step. Each segment gives a sample for each scored position, then its new token."""
        self._cache.swap_out(plan.swaps_out)
        self._cache.swap_in(plan.swaps_in)
        rows, queries = _list_queries(plan.segments)
        if plan.segments:
            self._wants_logits[:] = 0
            self._wants_logits[rows] = 1
            self._body(self._stage(plan.segments))
        self._last_samples = self._sample(rows, queries)
        self._cache.copy(plan.copies)
        return self._last_samples

    def _stage(self, segments: list[Segment]) -> int:
        token_ids, positions, table_starts, *page_tables = inputs = [array("i") for _ in self._inputs]
        for segment in segments:
            count = len(segment.token_ids)
            token_ids += segment.token_ids
            if token_ids[-1] < 0:
                # A sequence that sampled no token is about to end; any id will do for its last, unused row.
                token_ids[-1] = max(self._last_samples[~token_ids[-1]].token_id, 0)
            positions.extend(range(segment.start, segment.start + count))
            table_starts.extend([len(page_tables[0])] * count)
            for entries, table in zip(page_tables, segment.tables, strict=True):
                entries.extend(table)
        for buffer, values in zip(self._inputs, inputs, strict=True):
            buffer[: len(values)] = values
        return len(token_ids)

    def _sample(self, rows: list[int], queries: list[Query]) -> list[Sample]:
        samples: list[Sample] = []
        for start in range(0, len(rows), len(self._indices)):
            turn = slice(start, start + len(self._indices))
            count = len(rows[turn])
            self._indices[:count] = rows[turn]
            self._head(count)
            samples += self._sampler.sample(queries[turn])
        return samples


def _list_queries(segments: list[Segment]) -> tuple[list[int], list[Query]]:
    """The tokens of the batch whose logits are wanted, and what for."""
    rows, queries, end = [], [], 0
    for segment in segments:
        for position in segment.scored:
            rows.append(end + position - segment.start)
            queries.append(Query(segment, segment.history.token_ids[position + 1]))
        end += len(segment.token_ids)
        if segment.samples:
            rows.append(end - 1)
            queries.append(Query(segment, None))
    return rows, queries
