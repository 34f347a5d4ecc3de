"""A LoRA adapter as plain data, and which of a model's matrices one can change."""

from typing import NamedTuple

from shardstep.engine.spec.layers import Attention, DeltaNet
from shardstep.engine.spec.matrices import MatrixShare, RankMatrices
from shardstep.engine.spec.model import ModelSpec
from shardstep.engine.spec.precision import split_values


class LowRank(NamedTuple):
    """A module's output gains scale * B @ A @ x. A is [rank, input] and B is [output, rank]."""

    a_name: str
    b_name: str
    rank: int
    scale: float


class Adapter(NamedTuple):
    number: int
    """Above 0, and never used again in the pool, since cached prefixes go by it."""
    modules: dict[str, LowRank]
    """By the name of each module, as the model's family spells it."""
    weights: bytes
    """A whole safetensors file."""


def list_adaptable(spec: ModelSpec, matrices: RankMatrices, layer: int) -> list[MatrixShare]:
    """Those of a layer's matrices that every token goes through as a plain matmul."""
    mixer, experts = spec.layers[layer].mixer, spec.layers[layer].experts
    if isinstance(mixer, Attention):
        shares = split_values(spec, matrices.qkv(layer, mixer))
    elif isinstance(mixer, DeltaNet):
        shares = [*matrices.delta_inputs(layer, mixer)]
    else:
        shares = [*matrices.latent_inputs(layer, mixer)]
    shares.append(matrices.mixer_out(layer))
    shares += matrices.mlp(layer) if spec.layers[layer].mlp_size else ()
    shares += [matrices.router(layer, experts.count)] if experts else []
    return [*shares, *(matrices.layer_embedding_mlp(layer) if spec.layer_embedding_size else ())]
