"""A model as plain data. The driver makes it from the model's config, so that a rank need not import transformers."""

from dataclasses import dataclass
from typing import Any, Literal

from shardstep.engine.spec.layers import Attention, DeltaNet, LayerSpec, count_heads, has_pages
from shardstep.engine.spec.names import WeightNames
from shardstep.engine.spec.quantization import Quantization, Scheme

DType = Literal["bfloat16", "float16", "float32"]
IntegerCode = Literal["int8", "int4"]
ActivationKind = Literal[
    "identity", "silu", "gelu", "gelu_tanh", "relu", "sigmoid", "scaled", "soft_cap", "clamped_silu"
]


@dataclass(frozen=True)
class Activation:
    """`scaled` is slope * x, and `soft_cap` is limit * tanh(x / limit).

    `clamped_silu` is g * sigmoid(slope * g) for g = min(x, limit), and it gates 1 + the other half clamped to ±limit.
    """

    kind: ActivationKind = "identity"
    limit: float = 0.0
    slope: float = 0.0


IDENTITY = Activation()
LAYER_EMBEDDING = "embed_tokens_per_layer"


@dataclass(frozen=True)
class Mtp:
    """The layer for multi-token prediction that a family's checkpoints may have. The strings are names of tensors."""

    spec: LayerSpec
    layer: str
    embedding_norm: str
    hidden_norm: str
    projection: str
    """From the normalised embedding and the main model's normalised output, in that order, to the layer's input."""
    final_norm: str


@dataclass(frozen=True)
class ModelSpec:
    names: WeightNames
    vocab_size: int
    max_positions: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    activation: Activation
    norm_epsilon: float
    has_tied_head: bool
    is_gated: bool = True
    has_layer_norms: bool = False
    """If false, the norms are RMS norms."""
    norm_offset: float = 0.0
    """Added to every norm's weights."""
    normalises_across_heads: bool = False
    """Whether the norms of queries and keys take all heads as one vector."""
    embedding_scale: float = 1.0
    update_scale: float = 1.0
    """Multiplies what each mixer and MLP adds to the residual stream."""
    logit_scale: float = 1.0
    query_boost: tuple[float, int] | None = None
    """With (b, n), the query at position p is multiplied by 1 + b * log(1 + p // n)."""
    short_context: int | None = None
    """The length past which a sequence takes the rotaries' `long_frequencies`."""
    layer_embedding_size: int = 0
    """Gemma 4's further embedding of a token for each layer."""
    has_layer_scales: bool = False
    """Whether each layer ends by multiplying the residual stream by a number of its own."""
    has_expert_norms: bool = False
    """Whether the router and the experts have norms of their own, before and after, apart from the layer's MLP."""
    has_qkv_bias: bool = False
    has_attention_out_bias: bool = False
    has_mlp_bias: bool = False
    attention_soft_cap: float | None = None
    logit_soft_cap: float | None = None
    mtp: Mtp | None = None
    quantization: Quantization | None = None
    """None unless the checkpoint is quantised."""
    quantize: IntegerCode | None = None
    """The option of that name. precision.py sets it, with the next field."""
    sensitive_matrices: frozenset[tuple[str, int]] = frozenset()
    """The role and the layer of each matrix that is in int8 although `quantize` is int4."""
    mlp_unit: int = 1
    """The size of a group of quantised inputs. A split by rows puts the edges of the MLP's shares between groups."""

    @property
    def paged_layers(self) -> list[int]:
        """The layers that have pages of their own."""
        return [index for index, layer in enumerate(self.layers) if has_pages(layer.mixer)]

    @property
    def windows(self) -> tuple[int | None, ...]:
        """The window of each of `paged_layers`."""
        mixers = (self.layers[index].mixer for index in self.paged_layers)
        return tuple(mixer.window if isinstance(mixer, Attention) else None for mixer in mixers)

    @property
    def max_tp(self) -> int:
        return min(count_heads(layer.mixer)[0] for layer in self.layers)

    @property
    def reorders_inputs(self) -> bool:
        """A group's inputs then lie all along a matrix's depth, so the matrix cannot be split by rows."""
        return self.quantization is not None and any(scheme.is_reordered for scheme in self.quantization.schemes)

    def find_scheme(self, name: str) -> Scheme | None:
        """How that matrix is stored, if it is quantised."""
        is_embedding = name in (self.names.embedding, self.names.position_embedding, LAYER_EMBEDDING)
        return self.quantization.find(self.names.spell_out(name), is_embedding) if self.quantization else None

    def checked(self) -> "ModelSpec":
        """Raises ValueError, in the words of a config, unless the conditions hold on which the kernels rely."""
        for layer in self.layers:
            mixer, experts, (num_heads, num_kv_heads) = layer.mixer, layer.experts, count_heads(layer.mixer)
            if num_heads % num_kv_heads and isinstance(mixer, DeltaNet):
                raise ValueError("Its linear_num_value_heads is not a multiple of its linear_num_key_heads.")
            if num_heads % num_kv_heads:
                raise ValueError("Its num_attention_heads is not a multiple of its num_key_value_heads.")
            if isinstance(mixer, Attention) and mixer.window is not None and mixer.window < 1:
                raise ValueError(f"Its sliding_window is {mixer.window}; it must be at least 1.")
            if not experts:
                continue
            group_size, spare = divmod(experts.count, experts.num_groups)
            if spare or (experts.num_groups > 1 and group_size < 2):
                raise ValueError(f"Its n_group must divide its {experts.count} experts into groups of two or more.")
            most = group_size * min(experts.groups_per_token, experts.num_groups)
            if not 0 < experts.per_token <= most:
                raise ValueError(f"Its num_experts_per_tok must be from 1 to its {most} experts.")
        return self


@dataclass(frozen=True)
class FallbackSpec:
    """A decoder that runs on transformers' own modules, at tp=1."""

    folder: str
    trust_remote_code: bool
    vocab_size: int
    max_positions: int
    num_parameters: int
    rope_parameters: dict[str, Any] | None = None
    """Replaces the config's own, where the driver reads those differently from transformers."""
    config_overrides: dict[str, Any] | None = None


def name_quantization(spec: ModelSpec | FallbackSpec) -> str:
    """What users are shown, such as `gptq int4`. It is empty if the weights are floats."""
    if isinstance(spec, FallbackSpec):
        return ""
    return spec.quantization.name if spec.quantization else spec.quantize or ""


def dtype_bytes(dtype: DType) -> int:
    return 4 if dtype == "float32" else 2
