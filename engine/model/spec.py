"""A model as plain data. The driver makes it from the model's config, so that a rank never imports transformers."""

from dataclasses import dataclass
from typing import Literal

DType = Literal["bfloat16", "float16", "float32"]
Activation = Literal["identity", "silu", "gelu", "gelu_tanh", "relu"]


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]
    scale: float = 1.0


@dataclass(frozen=True)
class Names:
    """Where a checkpoint keeps each part, less `.weight` or `.bias`. Those from `attention_norm` on follow `layer`."""

    prefix: str
    """What a checkpoint may or may not put before all but `head`."""
    embedding: str
    position_embedding: str | None
    final_norm: str
    head: str
    layer: str
    attention_norm: str
    qkv: tuple[str, ...]
    """Three matrices, or one that holds all three."""
    attention_out: str
    mlp_norm: str
    mlp_in: tuple[str, ...]
    """A gate and the matrix it gates, or one matrix."""
    mlp_out: str
    is_transposed: bool = False
    """Whether a layer's matrices are stored as [input, output]."""


@dataclass(frozen=True)
class ModelSpec:
    names: Names
    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    max_positions: int
    attention_scales: tuple[float, ...]
    """What each layer multiplies its scores by."""
    activation: Activation
    norm: Literal["rms", "layer"]
    norm_epsilon: float
    rotary: Rotary | None
    has_attention_bias: bool
    has_mlp_bias: bool
    has_tied_head: bool


def dtype_bytes(dtype: DType) -> int:
    return 4 if dtype == "float32" else 2
