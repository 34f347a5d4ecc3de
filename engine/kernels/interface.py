"""What a kernel backend provides.

A kernel is bound to its buffers once, which gives an `Op`; each step then calls the op with a number of rows. So the
cost of choosing shapes and checking arguments is paid at load, and a backend can replay a whole pass without Python.
The dtype is that of the matrices and the cache. The residual stream and the logits are always fp32.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from shardstep.engine.kernels.quantized import Quantized
from shardstep.engine.spec.layers import DeltaNet, Experts, Rotary
from shardstep.engine.spec.model import IDENTITY, Activation

Op = Callable[[int], None]
Matrix = TypeVar("Matrix")
"""A backend's own form of a weight matrix and its bias."""


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    bias: Tensor | None
    epsilon: float
    is_centred: bool
    """Layer norm if so, else RMS norm."""


@dataclass(frozen=True)
class Sequences:
    """How a step's rows divide into sequences. Rows after the last are padding, whose outputs may be anything."""

    starts: Tensor
    """Each sequence's first row. All further entries are the end of the last sequence."""
    count: Tensor
    max_length: int
    is_decode: bool
    """Whether the ops are bound for steps in which each sequence has one token."""


@dataclass(frozen=True)
class Batch:
    """A step's inputs, as int32 buffers. The first four have one entry for each token."""

    token_ids: Tensor
    positions: Tensor
    table_starts: Tensor
    """For each layer group, where the token's page table begins. A sequence's tokens are adjacent and share it."""
    wants_logits: Tensor
    page_tables: Tensor
    """All the tables, one after another."""
    sequences: Sequences
    state_slots: Tensor | None = None
    """[source | target][token], in a model with recurrent layers. See `StateView`."""
    is_long: Tensor | None = None
    """Whether each token takes the long context's frequencies, in a model that has such."""


@dataclass(frozen=True)
class CacheView:
    """One layer's part of the cache and of the batch."""

    pages: Tensor
    """The layout is [page][KV head][`Kernels.page_bytes`]. On a CPU, up to 256 bytes past the end may be read."""
    page_size: int
    positions: Tensor
    table_starts: Tensor
    page_tables: Tensor
    sequences: Sequences


@dataclass(frozen=True)
class StateView:
    """One recurrent layer's part of the cache and of the batch."""

    states: Tensor
    """fp32 [slot][value head][matrix | recent inputs].

    The matrix is [key dimension][value dimension]. The inputs are [position % convolution width][query | key | value].
    """
    positions: Tensor
    sources: Tensor
    """At a sequence's first row, the slot with its state so far. If that is negative, the state is all zeros."""
    targets: Tensor
    """The slot for the state after each row, or negative. A sequence's last row has one. It may be the source."""
    sequences: Sequences


@dataclass(frozen=True)
class Latent:
    """What latent attention caches for a token: one key for all heads, whose first part is also the value."""

    inputs: Tensor
    """[token][dimension]. The part that is the value is normalised, and the rest is rotated, as it is in a query."""
    norm: Norm

    @property
    def size(self) -> int:
        return len(self.norm.weight)


@dataclass(frozen=True)
class AttentionLayer:
    """One layer's attention on one rank."""

    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float
    window: int | None = None
    soft_cap: float | None = None
    sinks: Tensor | None = None
    """Attention sinks: one logit for each head, which takes its share of the softmax and adds no value."""
    query_key_norms: tuple[Norm, Norm] | None = None
    rotation: Tensor | None = None
    """The output of `rotary`."""
    value_norm: Norm | None = None
    writes_cache: bool = True
    """If not, it reads the pages that another layer has written, and its input has only queries."""
    latent: Latent | None = None
    """If set, the input has only queries, there is one KV head, and the output's heads have the latent's size."""

    @property
    def value_size(self) -> int:
        return self.latent.size if self.latent else self.head_size


@dataclass(frozen=True)
class DeltaLayer:
    """One Gated DeltaNet on one rank."""

    shape: DeltaNet
    """With this rank's counts of heads."""
    convolution: Tensor
    """[tap][queries | keys | values]. The last tap weighs the token itself."""
    decay_scales: Tensor
    decay_biases: Tensor
    """A head's matrix decays by exp(-scale * softplus(its decay rate + bias)) with each token."""
    norm: Norm

    @property
    def state_bytes(self) -> int:
        return self.shape.num_value_heads * self.shape.head_state_bytes


@dataclass(frozen=True)
class Router:
    experts: Experts
    bias: Tensor | None = None
    """Added to each expert's weight when the experts are chosen, and not afterwards."""
    scales: Tensor | None = None
    """Multiplies each expert's weight, last."""


@dataclass(frozen=True)
class Routes:
    """Each token's experts, best first, and their weights."""

    experts: Tensor
    weights: Tensor


class Draw(NamedTuple):
    """How to sample one row of logits.

    The token is where `uniform` falls in the cumulative probabilities of the kept tokens, in order of id. Every field
    is a float, because kernels read a draw as a row of float64.
    """

    temperature: float = 0
    top_k: float = 0
    top_p: float = 1
    min_p: float = 0
    uniform: float = 0
    num_alternatives: float = -1
    given_id: float = -1
    """If not negative, this token is scored and none is sampled."""
    is_adjusted: float = False
    """Whether to pick from the adjusted logits."""
    is_processed: float = False
    """Whether logprobs are those of this draw, if it has a temperature, and not those of the model's own logits.

    An alternative that the draw does not keep then has minus infinity.
    """


@dataclass(frozen=True)
class SamplerBuffers:
    logits: Tensor
    adjusted: Tensor
    draws: Tensor
    """A `Draw` a row, in float64."""
    sampling_ranks: Tensor
    """The rank that samples each row."""
    picks: Tensor
    """A row is int32 pairs of an id and the bits of its logprob: the token, then the alternatives."""


class Kernels(Protocol[Matrix]):
    device: torch.device
    operand_dtype: torch.dtype
    """The dtype of the activations that only a matmul or attention reads."""
    weight_bytes: int
    """The total size of the matrices that `pack` has made."""
    page_size: int
    """The smallest page size at which these kernels are fast. Smaller pages let requests share more of a prefix."""

    def pack(self, weight: Tensor | Quantized, bias: Tensor | None = None, is_gated: bool = False) -> Matrix:
        """Copy a [width, depth] matrix. If it is gated, the first half of its rows gates the second.

        The matrix may be on any device, and any view. One that is quantised stays so, and keeps its values.
        """

    def blank(self, width: int, depth: int) -> Matrix:
        """A matrix of zeros. It does not count in `weight_bytes`, and its memory is freed with it."""

    def repack(self, matrix: Matrix, weight: Tensor) -> None:
        """Give new values to a matrix that `blank` has made. Ops that are bound to it see them."""

    def page_bytes(self, head_size: int, page_size: int, is_latent: bool = False) -> int:
        """The size of one KV head's page."""

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        out: Tensor,
        norm: Norm | None = None,
        activation: Activation = IDENTITY,
        accumulate: bool = False,
        addend: Tensor | None = None,
    ) -> Op:
        """Set `out` to, or add to it, activation(norm(x) @ matrix + bias + addend)."""

    def route(self, scores: Tensor, router: Router, routes: Routes) -> Op:
        """Choose and weigh each row's experts. Among equals, the first expert and the first group win."""

    def expert_linear(
        self,
        x: Tensor,
        matrices: Sequence[Matrix],
        routes: Routes,
        out: Tensor,
        norm: Norm | None = None,
        activation: Activation = IDENTITY,
    ) -> Op:
        """`linear` for each route, with its expert's matrix. `out` is [token, route, column], and `x` may be too."""

    def mix_routes(self, x: Tensor, routes: Routes, out: Tensor) -> Op:
        """Add to `out` the weighted sum of each token's routes."""

    def add_normalised(self, x: Tensor, norm: Norm, columns: range, out: Tensor) -> Op:
        """Add to `out` those columns of norm(x)."""

    def multiply(
        self,
        x: Tensor,
        out: Tensor,
        factor: float = 1.0,
        gate: Tensor | None = None,
        activation: Activation = IDENTITY,
        accumulate: bool = False,
    ) -> Op:
        """Set `out` to, or add to it, x * factor * activation(gate). All are [token, column], and `x` may be `out`.

        `gate` may have just one column. Without it, the others may also be [token, head, column].
        """

    def sum_squares(self, x: Tensor, out: Tensor) -> Op:
        """Divide each row of `x` into as many heads as `out` has columns, and sum the squares of each."""

    def normalise_share(self, x: Tensor, squares: Tensor, columns: Tensor, width: int, norm: Norm) -> Op:
        """RMS-normalise `x` in place, as a part of rows of that width whose squares are in `squares[:, columns]`."""

    def lookup(
        self, table: Matrix, ids: Tensor, first_id: int, out: Tensor, scale: float = 1.0, accumulate: bool = False
    ) -> Op:
        """Embed the ids that `table` holds, which are those from `first_id` on. Other rows of `out` are untouched."""

    def take_rows(self, x: Tensor, indices: Tensor, out: Tensor) -> Op: ...

    def rotary(self, positions: Tensor, rotary: Rotary, out: Tensor, is_long: Tensor | None = None) -> Op:
        """Fill each row of `out` with its position's cosines, then its sines."""

    def attention(self, qkv: Tensor, layer: AttentionLayer, cache: CacheView, out: Tensor) -> Op:
        """Normalise and rotate, write all the step's keys and values, then attend causally.

        It may overwrite `qkv`, and the inputs of a latent.
        """

    def delta_net(self, inputs: Tensor, rates: Tensor, layer: DeltaLayer, state: StateView, out: Tensor) -> Op:
        """Convolve, update and read each sequence's state one token at a time, then normalise and gate the outputs.

        `inputs` is [token][queries | keys | values | output gates], and `rates` is [token][strengths | decay rates].
        """

    def sample(self, buffers: SamplerBuffers, rank: int) -> Op:
        """Fill the picks of the rows that `rank` samples."""
