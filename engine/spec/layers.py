"""A model's layers as plain data. Each has a mixer, which carries information between tokens, and an MLP."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]
    """One frequency for each rotated pair of a head's dimensions. Any further dimensions are not rotated."""
    scale: float = 1.0
    long_frequencies: tuple[float, ...] = ()
    """With `longrope`, those of every token of a sequence that is longer than the model's `short_context`."""


@dataclass(frozen=True)
class Attention:
    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float
    rotary: Rotary | None
    window: int | None = None
    has_output_gate: bool = False
    """Whether the query projection has a gate after each head's query, whose sigmoid scales that head's output."""
    values_are_keys: bool = False
    """Whether the key projection gives the values too, before the keys are normalised and rotated."""
    normalises_values: bool = False
    cache_layer: int | None = None
    """An earlier layer whose keys and values this one reads, having none of its own."""


@dataclass(frozen=True)
class LatentAttention:
    """DeepSeek's attention. All heads' keys and values are linear in one short vector, which the cache holds."""

    num_heads: int
    query_rank: int | None
    """If set, the queries come from a vector of this size, as the keys and values do from the latent."""
    latent_size: int
    key_size: int
    """The part of a head's key that comes from the latent. All heads share the rest, which is rotated."""
    value_size: int
    scale: float
    rotary: Rotary
    is_interleaved: bool
    """Whether the checkpoint pairs neighbouring dimensions for rotation, and not the two halves."""

    @property
    def rotary_size(self) -> int:
        return 2 * len(self.rotary.frequencies)


@dataclass(frozen=True)
class DeltaNet:
    """Gated DeltaNet. In place of pages, each value head keeps a matrix that every token updates."""

    num_value_heads: int
    num_key_heads: int
    key_size: int
    value_size: int
    convolution_width: int

    @property
    def head_state_bytes(self) -> int:
        """The matrix, and the inputs of the short convolution over the head's query, key and value. Both are fp32."""
        return 4 * (self.key_size * self.value_size + self.convolution_width * (2 * self.key_size + self.value_size))


Mixer = Attention | LatentAttention | DeltaNet


def count_heads(mixer: Mixer) -> tuple[int, int]:
    """The heads that give outputs, and the KV heads or key heads among which those are divided."""
    if isinstance(mixer, DeltaNet):
        return mixer.num_value_heads, mixer.num_key_heads
    return mixer.num_heads, mixer.num_kv_heads if isinstance(mixer, Attention) else 1


def has_pages(mixer: Mixer) -> bool:
    return isinstance(mixer, LatentAttention) or (isinstance(mixer, Attention) and mixer.cache_layer is None)


@dataclass(frozen=True)
class Experts:
    count: int
    per_token: int
    size: int
    """The intermediate size of one expert."""
    normalises: bool
    """Whether the weights of a token's experts are scaled to sum to one."""
    uses_sigmoid: bool = False
    """Whether an expert's weight is the sigmoid of its score, and not its share of the softmax."""
    num_groups: int = 1
    groups_per_token: int = 1
    """A token takes experts only from this many groups: those whose two best experts are best together."""
    scale: float = 1.0
    """Multiplies the weights, last."""


@dataclass(frozen=True)
class LayerSpec:
    mixer: Mixer
    mlp_size: int
    """The intermediate size of the MLP that every token takes. Beside experts it is their shared one, or 0."""
    experts: Experts | None = None
