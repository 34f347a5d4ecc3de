"""Gated DeltaNet, one sequence and one token at a time."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from shardstep.engine.kernels.interface import DeltaLayer, StateView
from shardstep.engine.kernels.plain.layers import normalise
from shardstep.engine.spec.layers import DeltaNet
from shardstep.engine.system import progress


def run_delta_net(inputs: Tensor, rates: Tensor, layer: DeltaLayer, state: StateView, out: Tensor) -> None:
    shape, count = layer.shape, layer.shape.num_value_heads
    width, sizes = shape.convolution_width, [shape.key_size, shape.key_size, shape.value_size]
    channels, gates = _by_value_head(inputs, shape), inputs[:, -count * shape.value_size :].unflatten(1, (count, -1))
    taps = _by_value_head(layer.convolution, shape).transpose(0, 1)
    strengths, decay_rates = rates.chunk(2, dim=1)
    strengths = strengths.sigmoid()
    decays = (-layer.decay_scales * functional.softplus(decay_rates + layer.decay_biases)).exp()
    slots = state.states[:, : layer.state_bytes // 4].unflatten(1, (count, -1))
    for first, end in pairwise(state.sequences.starts[: int(state.sequences.count) + 1].tolist()):
        source, position = int(state.sources[first]), int(state.positions[first])
        own = slots[source].clone() if source >= 0 else torch.zeros_like(slots[0])
        matrix = own[:, : shape.key_size * shape.value_size].unflatten(1, (shape.key_size, -1))
        recent = own[:, shape.key_size * shape.value_size :].unflatten(1, (width, -1))
        for row, target in enumerate(state.targets[first:end].tolist(), first):
            place = (position + row - first) % width
            recent[:, place] = channels[row]
            q, k, v = functional.silu((recent * taps.roll(place + 1, 1)).sum(1)).split(sizes, dim=1)
            q, k = _unit(q)[:, None] * shape.key_size**-0.5, _unit(k)[:, None]
            matrix *= decays[row, :, None, None]
            matrix += k.mT * ((v[:, None] - k @ matrix) * strengths[row, :, None, None])
            out[row] = (normalise((q @ matrix)[:, 0], layer.norm) * functional.silu(gates[row])).flatten()
            if target >= 0:
                slots[target] = own
        progress.tick()


def _by_value_head(x: Tensor, shape: DeltaNet) -> Tensor:
    """From rows that begin [queries | keys | values] to [row][value head][query | key | value]."""
    keys, ratio = shape.num_key_heads * shape.key_size, shape.num_value_heads // shape.num_key_heads
    q, k, v = x[:, : 2 * keys + shape.num_value_heads * shape.value_size].tensor_split([keys, 2 * keys], dim=1)
    q, k = (torch.unflatten(part, 1, (-1, shape.key_size)).repeat_interleave(ratio, dim=1) for part in (q, k))
    return torch.cat([q, k, torch.unflatten(v, 1, (-1, shape.value_size))], dim=2)


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(1, keepdim=True) + 1e-6).rsqrt()
