"""Choosing each token's experts."""

import torch
from torch import Tensor

from shardstep.engine.kernels.interface import Router


def choose_experts(scores: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    """Returns each row's experts, best first, and their weights."""
    experts = router.experts
    shares = scores.sigmoid() if experts.uses_sigmoid else scores.softmax(1)
    merits = shares if experts.uses_sigmoid else scores
    merits = merits if router.bias is None else merits + router.bias
    if experts.groups_per_token < experts.num_groups:
        grouped = torch.unflatten(merits, 1, (experts.num_groups, -1))
        left_out = _best_first(grouped.topk(2).values.sum(2))[:, experts.groups_per_token :]
        merits = grouped.scatter(1, left_out[:, :, None].expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)
    chosen = _best_first(merits)[:, : experts.per_token]
    weights = shares.gather(1, chosen)
    if experts.normalises:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    weights = weights * experts.scale
    return chosen, weights if router.scales is None else weights * router.scales[chosen]


def _best_first(merits: Tensor) -> Tensor:
    return merits.argsort(dim=1, descending=True, stable=True)
