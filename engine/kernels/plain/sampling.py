"""Sampling one row of logits, by sorting."""

import torch
from torch import Tensor

from shardstep.engine.core.messages import NO_TOKEN
from shardstep.engine.kernels.interface import Draw


def sample_row(logits: Tensor, scores: Tensor, draw: Draw, picks: Tensor) -> None:
    if not (logits.max().isfinite() and scores.max().isfinite()):
        picks[0] = NO_TOKEN
        return
    if draw.given_id >= 0 or draw.temperature == 0:
        ids = [int(draw.given_id if draw.given_id >= 0 else scores.argmax())]
    else:
        weights = _weigh(scores, draw)
        mass = weights.cumsum(0)
        ids = [int(torch.searchsorted(mass, draw.uniform * mass[-1], right=True))]
        if draw.is_processed:
            logits = ((scores - scores.max()) / draw.temperature).masked_fill(weights == 0, -torch.inf)
    if draw.num_alternatives > 0:
        ids += logits.argsort(descending=True, stable=True)[: int(draw.num_alternatives)].tolist()
    picks[0 : 2 * len(ids) : 2] = torch.tensor(ids, device=picks.device)
    picks[1 : 2 * len(ids) : 2] = logits.log_softmax(0)[ids].view(torch.int32)


def _weigh(scores: Tensor, draw: Draw) -> Tensor:
    weights = ((scores.double() - scores.max()) / draw.temperature).exp()
    if 0 < draw.top_k < len(scores):
        weights[scores < scores.topk(int(draw.top_k)).values[-1]] = 0
    if draw.top_p < 1:
        ordered = weights.sort(descending=True).values
        mass = ordered.cumsum(0)
        weights[weights < ordered[torch.searchsorted(mass, draw.top_p * mass[-1])]] = 0
    weights[weights < draw.min_p] = 0
    return weights
