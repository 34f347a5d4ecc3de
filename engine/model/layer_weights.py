"""One rank's weights, in the form its kernels want. spec/matrices.py says what the columns of each matrix are."""

from dataclasses import dataclass
from typing import Generic

from torch import Tensor

from shardstep.engine.kernels.interface import DeltaLayer, Matrix, Norm, Router
from shardstep.engine.spec.sharding import Sharding


@dataclass(frozen=True)
class AttentionWeights(Generic[Matrix]):
    qkv: list[tuple[int, Matrix]]
    """The width of each matrix, and the matrix. There is just one, unless the values have more bits."""
    query_key_norms: tuple[Norm, Norm] | None = None
    value_norm: Norm | None = None
    sinks: Tensor | None = None


@dataclass(frozen=True)
class LatentWeights(Generic[Matrix]):
    down: Matrix
    query_norm: Norm | None
    latent_norm: Norm
    queries: Matrix
    absorb_keys: list[Matrix]
    """For each head, the transpose of its matrix from the latent to a key."""
    expand_values: list[Matrix]


@dataclass(frozen=True)
class DeltaWeights(Generic[Matrix]):
    inputs: Matrix
    rates: Matrix
    layer: DeltaLayer


@dataclass(frozen=True)
class MlpWeights(Generic[Matrix]):
    up: Matrix
    """With the gate fused in."""
    down: Matrix
    after_norm: Norm | None = None


@dataclass(frozen=True)
class ExpertWeights(Generic[Matrix]):
    scorer: Matrix
    router: Router
    up: list[Matrix]
    down: list[Matrix]
    router_norm: Norm | None
    norm: Norm | None
    after_norm: Norm | None


@dataclass(frozen=True)
class LayerWeights(Generic[Matrix]):
    mixer_norm: Norm | None
    mixer: AttentionWeights[Matrix] | LatentWeights[Matrix] | DeltaWeights[Matrix]
    mixer_out: Matrix
    after_mixer_norm: Norm | None
    mlp_norm: Norm | None
    mlp: MlpWeights[Matrix] | None
    experts: ExpertWeights[Matrix] | None = None
    after_mlp_norm: Norm | None = None
    """It takes the sum of the MLP and the experts."""
    embedding_mlp: MlpWeights[Matrix] | None = None
    scale: Tensor | None = None


@dataclass(frozen=True)
class LayerEmbeddings(Generic[Matrix]):
    table: Matrix
    projection: Matrix
    norm: Norm


@dataclass(frozen=True)
class MtpInput(Generic[Matrix]):
    embedding_norm: Norm
    hidden_norm: Norm
    projection: Matrix


@dataclass(frozen=True)
class Weights(Generic[Matrix]):
    sharding: Sharding
    embedding: Matrix
    position_embedding: Matrix | None
    layers: list[LayerWeights[Matrix]]
    final_norm: Norm
    head: Matrix
    layer_embeddings: LayerEmbeddings[Matrix] | None = None
    mtp_input: MtpInput[Matrix] | None = None
    """Set if these are the weights of an MTP layer."""
