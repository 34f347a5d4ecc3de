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
from shardstep.engine.spec.model import IDENTITY, Activation, Rotary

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
    """Whether to pick from the adjusted logits. Logprobs are always those of the model's own."""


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

    def page_bytes(self, head_size: int, page_size: int) -> int:
        """The size of one KV head's page."""

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        out: Tensor,
        norm: Norm | None = None,
        activation: Activation = IDENTITY,
        accumulate: bool = False,
    ) -> Op:
        """Set `out` to, or add to it, activation(norm(x) @ matrix + bias)."""

    def route(self, scores: Tensor, routes: Routes, normalises: bool) -> Op:
        """Take each row's best experts, weighted by the softmax of all scores or, if it normalises, of theirs."""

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

    def lookup(
        self, table: Matrix, ids: Tensor, first_id: int, out: Tensor, scale: float = 1.0, accumulate: bool = False
    ) -> Op:
        """Embed the ids that `table` holds, which are those from `first_id` on. Other rows of `out` are untouched."""

    def take_rows(self, x: Tensor, indices: Tensor, out: Tensor) -> Op: ...

    def rotary(self, positions: Tensor, rotary: Rotary, out: Tensor) -> Op:
        """Fill each row of `out` with its position's cosines, then its sines."""

    def attention(self, qkv: Tensor, layer: AttentionLayer, cache: CacheView, out: Tensor) -> Op:
        """Normalise and rotate, write all the step's keys and values, then attend causally. May overwrite `qkv`."""

    def sample(self, buffers: SamplerBuffers, rank: int) -> Op:
        """Fill the picks of the rows that `rank` samples."""
