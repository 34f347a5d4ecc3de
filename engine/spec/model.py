"""A model as plain data. The driver makes it from the model's config, so that a rank need not import transformers."""

from dataclasses import dataclass
from typing import Any, Literal

from shardstep.engine.spec.quantization import Quantization, Scheme

DType = Literal["bfloat16", "float16", "float32"]
IntegerCode = Literal["int8", "int4"]
ActivationKind = Literal["identity", "silu", "gelu", "gelu_tanh", "relu", "soft_cap", "clamped_silu"]


@dataclass(frozen=True)
class Activation:
    """`soft_cap` is limit * tanh(x / limit).

    `clamped_silu` is g * sigmoid(slope * g) for g = min(x, limit), and it gates 1 + the other half clamped to ±limit.
    """

    kind: ActivationKind = "identity"
    limit: float = 0.0
    slope: float = 0.0


IDENTITY = Activation()


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]
    """One frequency for each rotated pair of a head's dimensions. Any further dimensions are not rotated."""
    scale: float = 1.0


@dataclass(frozen=True)
class Experts:
    count: int
    per_token: int
    normalises: bool
    """Whether the weights of a token's experts are scaled to sum to one."""


@dataclass(frozen=True)
class LayerSpec:
    window: int | None
    rotary: Rotary | None
    attention_scale: float
    mlp_size: int
    """The MLP's intermediate size. In a layer with experts, it is that of one expert."""
    experts: Experts | None = None


@dataclass(frozen=True)
class WeightNames:
    """The names of a checkpoint's tensors, without `.weight` or `.bias`. The defaults are Llama's.

    None means that the model has no such tensor. The names after `layer` are relative to a layer.
    """

    prefixes: tuple[str, ...] = ("model.",)
    """Prefixes that some checkpoints put before each name, and others leave out."""
    embedding: str = "embed_tokens"
    position_embedding: str | None = None
    final_norm: str = "norm"
    head: str = "lm_head"
    layer: str = "layers.{}."
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    """Three matrices, or one that holds all three."""
    query_key_norms: tuple[str, str] | None = None
    sinks: str | None = None
    attention_out: str = "self_attn.o_proj"
    after_attention_norm: str | None = None
    mlp_norm: str = "post_attention_layernorm"
    mlp_in: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    """The gate and up projections, or one matrix that holds both, or the up projection of an MLP without a gate."""
    mlp_out: str = "mlp.down_proj"
    after_mlp_norm: str | None = None
    router: str = "mlp.gate"
    expert_in: tuple[str, ...] = ("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj")
    expert_out: str = "mlp.experts.{}.down_proj"
    """If the name has no `{}`, one tensor holds all experts as [expert, input, output], the gate's
    columns alternate with the up projection's, and the bias's name ends in `_bias`."""
    is_transposed: bool = False
    """Whether a layer's matrices are stored as [input, output]."""

    def spell_out(self, name: str) -> list[str]:
        """The whole names by which a config may know a module."""
        return [name] if name == self.head else [prefix + name for prefix in self.prefixes]


@dataclass(frozen=True)
class ModelSpec:
    names: WeightNames
    vocab_size: int
    max_positions: int
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    layers: tuple[LayerSpec, ...]
    activation: Activation
    norm_epsilon: float
    has_tied_head: bool
    is_gated: bool = True
    has_layer_norms: bool = False
    """If false, the norms are RMS norms."""
    norm_offset: float = 0.0
    """Added to every norm's weights."""
    embedding_scale: float = 1.0
    has_qkv_bias: bool = False
    has_attention_out_bias: bool = False
    has_mlp_bias: bool = False
    attention_soft_cap: float | None = None
    logit_soft_cap: float | None = None
    quantization: Quantization | None = None
    """None unless the checkpoint is quantised."""
    quantize: IntegerCode | None = None
    """The option of that name. precision.py sets it, with the next field."""
    sensitive_matrices: frozenset[tuple[str, int]] = frozenset()
    """The role and the layer of each matrix that is in int8 although `quantize` is int4."""
    mlp_unit: int = 1
    """The size of a group of quantised inputs. A split by rows puts the edges of the MLP's shares between groups."""

    @property
    def windows(self) -> tuple[int | None, ...]:
        return tuple(layer.window for layer in self.layers)

    @property
    def reorders_inputs(self) -> bool:
        """A group's inputs then lie all along a matrix's depth, so the matrix cannot be split by rows."""
        return self.quantization is not None and any(scheme.is_reordered for scheme in self.quantization.schemes)

    def find_scheme(self, name: str) -> Scheme | None:
        """How that matrix is stored, if it is quantised."""
        is_embedding = name in (self.names.embedding, self.names.position_embedding)
        return self.quantization.find(self.names.spell_out(name), is_embedding) if self.quantization else None

    def checked(self) -> "ModelSpec":
        """Raises ValueError, in the words of a config, unless the conditions hold on which the kernels rely."""
        if self.num_heads % self.num_kv_heads:
            raise ValueError("Its num_attention_heads is not a multiple of its num_key_value_heads.")
        for layer in self.layers:
            if layer.experts and not 0 < layer.experts.per_token <= layer.experts.count:
                raise ValueError(f"Its num_experts_per_tok must be from 1 to its {layer.experts.count} experts.")
            if layer.window is not None and layer.window < 1:
                raise ValueError(f"Its sliding_window is {layer.window}; it must be at least 1.")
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
