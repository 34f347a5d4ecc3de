"""What a kernel backend provides.

A kernel is bound to its buffers once, which gives an `Op`; each step then calls the op with a number of rows. So the
cost of choosing shapes and checking arguments is paid at load, and a backend can replay a whole pass without Python.
Activations are fp32 whatever the dtype, which is that of the matrices and the cache.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from torch import Tensor

from shardstep.engine.model.spec import Activation, Rotary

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
class Batch:
    """A step's inputs, as int32 buffers. All but `page_tables` have an entry a token."""

    token_ids: Tensor
    positions: Tensor
    table_starts: Tensor
    """Where the token's page table begins. A sequence's tokens are adjacent and in order, and share this value."""
    page_tables: Tensor


@dataclass(frozen=True)
class HeadLayout:
    """One layer's attention on one rank."""

    num_heads: int
    num_kv_heads: int
    head_size: int
    page_size: int
    scale: float


class Draw(NamedTuple):
    """One row of the sampler's float64 input. The token is where `uniform` falls among the kept tokens, by id."""

    temperature: float
    top_k: float
    top_p: float
    min_p: float
    uniform: float
    num_alternatives: float


class Kernels(Protocol[Matrix]):
    weight_bytes: int
    """The size of all that `pack` has made."""

    def pack(self, weight: Tensor, bias: Tensor | None = None, is_gated: bool = False) -> Matrix:
        """Copy a [width, depth] matrix. If it is gated, the first half of its rows gates the second."""

    def page_bytes(self, head_size: int, page_size: int) -> int:
        """The size of one KV head's page."""

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        out: Tensor,
        norm: Norm | None = None,
        activation: Activation = "identity",
        accumulate: bool = False,
    ) -> Op:
        """Set `out` to, or add to it, activation(norm(x) @ matrix + bias)."""

    def lookup(self, table: Matrix, ids: Tensor, first_id: int, out: Tensor, accumulate: bool = False) -> Op:
        """Embed the ids that `table` holds, which are those from `first_id` on. Other rows of `out` are untouched."""

    def take_rows(self, x: Tensor, indices: Tensor, out: Tensor) -> Op: ...

    def rotary(self, positions: Tensor, rotary: Rotary, out: Tensor) -> Op:
        """Each position's cosines, then its sines."""

    def attention(
        self, qkv: Tensor, rotation: Tensor | None, cache: Tensor, batch: Batch, layout: HeadLayout, out: Tensor
    ) -> Op:
        """Rotate, write all the step's keys and values to `cache`, then attend causally. May overwrite `qkv`.

        `cache` is bytes, as [page, KV head, `page_bytes`], followed by a cache line that may be read.
        """

    def sample(self, logits: Tensor, draws: Tensor, picks: Tensor, first: int, step: int) -> Op:
        """Sample rows `first`, `first + step` and so on.

        A row of `picks` is int32 pairs of an id and the bits of its logprob: the token, then the alternatives.
        """
