"""The part of a layer that takes each token by itself: a dense MLP, routed experts, or both."""

from collections.abc import Iterator

import torch
from torch import Tensor

from shardstep.engine.kernels.interface import Matrix, Op, Routes
from shardstep.engine.model.layer_weights import ExpertWeights, LayerWeights
from shardstep.engine.model.workspace import Workspace, Write
from shardstep.engine.spec.model import Activation


def feed_forward(space: Workspace[Matrix], index: int, weights: LayerWeights[Matrix], hidden: Tensor) -> Iterator[Op]:
    kernels, spec, mlp, experts = space.kernels, space.spec, weights.mlp, weights.experts
    writes, shared_gate = [], None
    if experts:
        count = experts.router.experts.count
        scores = space.buffer("scores", count + bool(spec.names.shared_expert_gate))
        shared_gate = scores[:, count:] if spec.names.shared_expert_gate else None
        yield from space.linear(hidden, experts.scorer, scores, experts.router_norm)
    if mlp:
        intermediate = space.operand("intermediate", space.sharding.intermediate(spec.layers[index].mlp_size, index))
        yield from space.linear(hidden, mlp.up, intermediate.own, weights.mlp_norm, spec.activation)
        if shared_gate is not None:
            yield kernels.multiply(intermediate.own, intermediate.own, 1.0, shared_gate, Activation("sigmoid"))
        yield from intermediate.gather
        writes.append(space.project(intermediate.read, mlp.down))
    if experts:
        ops, write = _run_experts(space, index, experts, scores[:, :count], hidden)
        yield from ops
        writes.append(write)
    if not (mlp and mlp.after_norm and experts and experts.after_norm):

        def write_all(out: Tensor, adds: bool) -> list[Op]:
            return [op for nth, write in enumerate(writes) for op in write(out, adds or nth > 0)]

        yield from space.add(write_all, weights.after_mlp_norm, hidden)
        return
    total = space.buffer("total", spec.hidden_size)
    yield space.clear(total)
    for role, write, norm in zip(("update", "routed"), writes, (mlp.after_norm, experts.after_norm), strict=True):
        update, ops = space.assemble(role, write)
        yield from [*ops, kernels.add_normalised(update, norm, range(spec.hidden_size), total)]
    yield from space.add_whole(total, weights.after_mlp_norm, hidden)


def _run_experts(
    space: Workspace[Matrix], index: int, weights: ExpertWeights[Matrix], scores: Tensor, hidden: Tensor
) -> tuple[list[Op], Write]:
    """Every rank has a share of every expert, so the load is even whichever experts a batch favours."""
    kernels, experts, count = space.kernels, weights.router.experts, weights.router.experts.per_token
    routes = Routes(space.buffer("experts", count).view(torch.int32), space.buffer("weights", count))
    intermediate = space.operand("intermediate", space.sharding.intermediate(experts.size, index), count)
    outputs = space.partial_updates("expert_out", count)
    ops = [
        kernels.route(scores, weights.router, routes),
        kernels.expert_linear(hidden, weights.up, routes, intermediate.own, weights.norm, space.spec.activation),
        *intermediate.gather,
        kernels.expert_linear(intermediate.read, weights.down, routes, outputs),
    ]
    return ops, lambda out, adds: [*([] if adds else [space.clear(out)]), kernels.mix_routes(outputs, routes, out)]
