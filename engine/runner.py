"""Executing a plan: fill the input buffers, run the decoder, sample."""

from array import array
from typing import Any

import torch
from torch import Tensor

from shardstep.engine.collectives.interface import Collectives
from shardstep.engine.core.messages import Plan, Sample
from shardstep.engine.core.scheduler import Limits
from shardstep.engine.kernels.interface import Batch, Kernels
from shardstep.engine.kernels.native.library import Program
from shardstep.engine.model.decoder import Decoder
from shardstep.engine.model.sharding import Sharding
from shardstep.engine.model.weights import Weights
from shardstep.engine.sampler import Sampler

_MAX_LOGIT_ROWS = 96  # More rows than this are sampled in turns, which bounds the memory for logits.


class Runner:
    def __init__(
        self,
        weights: Weights[Any],
        caches: list[Tensor],
        sharding: Sharding,
        kernels: Kernels[Any],
        group: Collectives,
        limits: Limits,
    ) -> None:
        max_pages = min(len(caches[0]), -(-sharding.spec.max_positions // limits.page_size))
        max_segments = min(limits.max_batch_requests, limits.max_batch_tokens)
        lengths = [limits.max_batch_tokens] * 3 + [max_segments * max_pages]
        inputs = [torch.empty(length, dtype=torch.int32) for length in lengths]
        indices = torch.empty(min(max_segments, _MAX_LOGIT_ROWS), dtype=torch.int32)
        logits = group.allocate(len(indices), sharding.spec.vocab_size)
        decoder = Decoder(weights, sharding, kernels, group, Batch(*inputs))
        self._sampler = Sampler(group, len(indices))
        self._body = Program(decoder.body(caches, limits.page_size))
        self._head = Program([*decoder.head(indices, logits), *self._sampler.ops(kernels, logits)])
        self._inputs = [buffer.numpy() for buffer in inputs]
        self._indices = indices.numpy()
        self._last_samples: list[Sample] = []

    def execute(self, plan: Plan) -> list[Sample]:
        """Run one step. Returns a sample for each segment that has a rule."""
        if plan:
            self._body(self._stage(plan))
        self._last_samples = self._sample(plan)
        return self._last_samples

    def _stage(self, plan: Plan) -> int:
        token_ids, positions, table_starts, page_tables = inputs = [array("i") for _ in self._inputs]
        for segment in plan:
            count = len(segment.token_ids)
            token_ids += segment.token_ids
            if token_ids[-1] < 0:
                # A sequence that sampled no token is about to end; any id will do for its last, unused row.
                token_ids[-1] = max(self._last_samples[~token_ids[-1]].token_id, 0)
            positions.extend(range(segment.start, segment.start + count))
            table_starts.extend([len(page_tables)] * count)
            page_tables += segment.pages
        for buffer, values in zip(self._inputs, inputs, strict=True):
            buffer[: len(values)] = values
        return len(token_ids)

    def _sample(self, plan: Plan) -> list[Sample]:
        rows, rules, positions, end = [], [], [], 0
        for segment in plan:
            end += len(segment.token_ids)
            if segment.rule is not None:
                rows.append(end - 1)
                rules.append(segment.rule)
                positions.append(segment.start + len(segment.token_ids))
        samples: list[Sample] = []
        for start in range(0, len(rows), len(self._indices)):
            turn = slice(start, start + len(self._indices))
            count = len(rows[turn])
            self._indices[:count] = rows[turn]
            self._sampler.stage(rules[turn], positions[turn])
            self._head(count)
            samples += self._sampler.collect(rules[turn])
        return samples
