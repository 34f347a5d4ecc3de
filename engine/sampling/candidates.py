"""Sampling from logits that stay split between the ranks.

Each rank sends only its best few logits, and the total weight of its part of the vocabulary. A greedy or top-k row is
then sampled among those candidates. For a row without filters, the weights tell whose part of the vocabulary the draw
falls in, and that rank samples from its own logits. Either way the token is the one that whole logits would give, but
for the rounding of sums. So this is not for exact results.
"""

from typing import Any

import torch
from torch import Tensor

from shardstep.engine.collectives.interface import Collectives
from shardstep.engine.core.messages import NO_TOKEN
from shardstep.engine.kernels.interface import Draw, Kernels, SamplerBuffers
from shardstep.engine.kernels.program import Program
from shardstep.engine.spec.sharding import Split

_MAX_CANDIDATES = 64  # This covers the top_k that models recommend, and the most alternatives.
_NO_RANK = -1
_BELOW_ONE = 1 - 2**-53
_TEMPERATURE, _TOP_K, _UNIFORM, _NUM_ALTERNATIVES, _GIVEN_ID = map(
    Draw._fields.index, ("temperature", "top_k", "uniform", "num_alternatives", "given_id")
)


class CandidateSampler:
    """An op that fills `buffers.picks` on every rank. `buffers.logits` holds only this rank's part."""

    def __init__(
        self, buffers: SamplerBuffers, vocabulary: Split, kernels: Kernels[Any], collectives: Collectives
    ) -> None:
        self._buffers, self._rank, self._size = buffers, collectives.rank, collectives.size
        self._first_id, self._vocab_size = vocabulary[self._rank].start, vocabulary[-1].stop
        self._first_ids = torch.tensor([share.start for share in vocabulary], device=buffers.logits.device)
        self._count = count = min(_MAX_CANDIDATES, *map(len, vocabulary))
        # For each row and rank: the candidates' logits, their ids, and two total weights.
        num_rows, width = len(buffers.logits), 2 * count + 2
        self._summaries = collectives.allocate(num_rows, self._size * width)
        split = [range(rank * width, (rank + 1) * width) for rank in range(self._size)]
        self._own_summary, gather_ops = collectives.gather_columns(self._summaries, split)
        self._gather_summaries = Program(gather_ops)
        self._among_candidates = _similar(buffers, buffers.logits.new_empty(num_rows, self._size * count))
        self._among_own = _similar(buffers, buffers.logits)
        self._sample = Program(kernels.sample(each, self._rank) for each in (self._among_candidates, self._among_own))
        own_range = range(self._rank, self._rank + 1)
        self._gather_picks = Program(
            collectives.gather_rows(buffers.picks, self._among_candidates.sampling_ranks, own_range)
        )

    def can_sample(self, draw: Draw) -> bool:
        """top_p and min_p without top_k may keep any number of tokens, and adjusted logits are made whole."""
        is_filtered = 0 < draw.top_k < self._vocab_size or draw.top_p < 1 or draw.min_p > 0
        has_enough = not (draw.temperature and is_filtered) or 0 < draw.top_k <= self._count
        return has_enough and draw.num_alternatives <= self._count and not (draw.is_adjusted or draw.is_processed)

    def __call__(self, rows: int) -> None:
        temperature = self._buffers.draws[:rows, _TEMPERATURE, None].float()
        temperature = torch.where(temperature > 0, temperature, 1.0)
        self._summarise(rows, temperature)
        self._gather_summaries(rows)
        summaries = self._summaries[:rows].view(rows, self._size, -1)
        logits, ids, weights, plain_weights = summaries.split([self._count, self._count, 1, 1], dim=2)
        self._among_candidates.logits[:rows] = logits.flatten(1)
        peaks = logits.amax(2)
        peak = peaks.amax(1, keepdim=True)
        is_own = self._divide_rows(rows, weights[..., 0] * ((peaks - peak) / temperature).exp())
        self._sample(rows)
        log_total = peak + (plain_weights[..., 0] * (peaks - peak).exp()).sum(1, keepdim=True).log()
        self._write_picks(rows, ids.flatten(1), is_own, log_total)
        self._gather_picks(rows)

    def _summarise(self, rows: int, temperature: Tensor) -> None:
        """The weights are relative to this rank's highest logit: at the row's temperature, and at 1 for logprobs."""
        logits = self._buffers.logits[:rows]
        ids = logits.topk(self._count, sorted=False).indices.sort().values  # A draw walks the tokens in order of id.
        best = logits.gather(1, ids)
        below_peak = logits - best.amax(1, keepdim=True)
        weights = [each.exp().sum(1, keepdim=True) for each in (below_peak / temperature, below_peak)]
        self._own_summary[:rows] = torch.cat([best, (ids + self._first_id).float(), *weights], dim=1)

    def _divide_rows(self, rows: int, weights: Tensor) -> Tensor:
        """Sets both samplers' draws and ranks. Returns which rows take their token from one rank's own logits."""
        draws, ranks = self._buffers.draws[:rows], self._buffers.sampling_ranks[:rows]
        top_k, given_id = draws[:, _TOP_K], draws[:, _GIVEN_ID]
        is_given, is_unfiltered = given_id >= 0, (draws[:, _TEMPERATURE] > 0) & ((top_k < 1) | (top_k > self._count))
        is_own = (is_given | is_unfiltered) & (ranks != _NO_RANK)
        ends = weights.double().cumsum(1)
        point = draws[:, _UNIFORM] * ends[:, -1]
        drawn_rank = (ends[:, :-1] <= point[:, None]).sum(1)
        holder = torch.where(is_given, (self._first_ids[1:] <= given_id[:, None]).sum(1), drawn_rank)
        own, candidates = self._among_own, self._among_candidates
        own.sampling_ranks[:rows] = torch.where(is_own, holder, _NO_RANK)
        own.draws[:rows] = candidates.draws[:rows] = draws
        within = 1 - (ends[:, self._rank] - point) / weights[:, self._rank]
        own.draws[:rows, _UNIFORM] = within.nan_to_num().clamp(0, _BELOW_ONE)
        own.draws[:rows, _GIVEN_ID] = torch.where(is_given, given_id - self._first_id, -1)
        own.draws[:rows, _NUM_ALTERNATIVES].fill_(-1)
        # The same rank finds such a row's alternatives among the candidates.
        candidates.sampling_ranks[:rows] = torch.where(is_own, holder, ranks)
        candidates.draws[:rows, _GIVEN_ID].fill_(-1)
        return is_own

    def _write_picks(self, rows: int, candidate_ids: Tensor, is_own: Tensor, log_total: Tensor) -> None:
        """A row that this rank did not sample holds stale indices. They are clamped, and the gather replaces them."""
        own, candidates, picks = self._among_own, self._among_candidates, self._buffers.picks[:rows]
        places = candidates.picks[:rows, 0::2].long().clamp(0, candidate_ids.shape[1] - 1)
        ids, logits = candidate_ids.gather(1, places).long(), candidates.logits[:rows].gather(1, places)
        own_place = own.picks[:rows, :1].long().clamp(0, own.logits.shape[1] - 1)
        token_ids = torch.where(is_own[:, None], own_place + self._first_id, ids[:, :1])
        ids[:, :1] = torch.where(log_total.isfinite(), token_ids, NO_TOKEN)
        logits[:, :1] = torch.where(is_own[:, None], own.logits[:rows].gather(1, own_place), logits[:, :1])
        picks[:, 0::2], picks[:, 1::2] = ids, (logits - log_total).view(torch.int32)


def _similar(buffers: SamplerBuffers, logits: Tensor) -> SamplerBuffers:
    """Buffers for sampling from other logits, which are never adjusted."""
    return SamplerBuffers(
        logits, logits, *map(torch.zeros_like, (buffers.draws, buffers.sampling_ranks, buffers.picks))
    )
