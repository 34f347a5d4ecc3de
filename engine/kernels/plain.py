"""The kernels in plain torch: the oracle for the other backends, and the fallback where there is no compiler.

torch picks its order of summation by shape, so results here may change in their last bits with the batch.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from shardstep.engine.core.messages import NO_TOKEN
from shardstep.engine.kernels.interface import Batch, Draw, HeadLayout, Norm, Op
from shardstep.engine.model.spec import Activation, DType, Rotary

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}
_WIDENED_COLUMNS = 1024  # How much of a 16-bit matrix is turned into fp32 at a time.


class PlainMatrix(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    is_gated: bool


class PlainKernels:
    def __init__(self, dtype: DType, use_sdpa: bool = True) -> None:
        self.weight_bytes = 0
        self._dtype: torch.dtype = getattr(torch, dtype)
        self._attend = _attend_sdpa if use_sdpa else _attend_eager

    def pack(self, weight: Tensor, bias: Tensor | None = None, is_gated: bool = False) -> PlainMatrix:
        weight = weight.to(self._dtype, copy=True, memory_format=torch.contiguous_format)
        self.weight_bytes += weight.nbytes
        return PlainMatrix(weight, bias, is_gated)

    def page_bytes(self, head_size: int, page_size: int) -> int:
        return 2 * page_size * head_size * self._dtype.itemsize

    def linear(
        self,
        x: Tensor,
        matrix: PlainMatrix,
        out: Tensor,
        norm: Norm | None = None,
        activation: Activation = "identity",
        accumulate: bool = False,
    ) -> Op:
        def run(rows: int) -> None:
            inputs = _normalise(x[:rows], norm) if norm else x[:rows]
            y = torch.cat([inputs @ part.float().T for part in matrix.weight.split(_WIDENED_COLUMNS)], dim=1)
            if matrix.bias is not None:
                y += matrix.bias
            width = out.shape[1]
            y = _ACTIVATIONS[activation](y[:, :width]) * (y[:, width:] if matrix.is_gated else 1)
            out[:rows] = out[:rows] + y if accumulate else y

        return run

    def lookup(self, table: PlainMatrix, ids: Tensor, first_id: int, out: Tensor, accumulate: bool = False) -> Op:
        def run(rows: int) -> None:
            indices = ids[:rows] - first_id
            (held,) = torch.where((indices >= 0) & (indices < len(table.weight)))
            out[held] = table.weight[indices[held]].float() + (out[held] if accumulate else 0)

        return run

    def take_rows(self, x: Tensor, indices: Tensor, out: Tensor) -> Op:
        def run(rows: int) -> None:
            out[:rows] = x[indices[:rows]]

        return run

    def rotary(self, positions: Tensor, rotary: Rotary, out: Tensor) -> Op:
        frequencies = torch.tensor(rotary.frequencies)

        def run(rows: int) -> None:
            angles = positions[:rows, None] * frequencies
            out[:rows] = torch.cat([angles.cos(), angles.sin()], dim=1) * rotary.scale

        return run

    def attention(
        self, qkv: Tensor, rotation: Tensor | None, cache: Tensor, batch: Batch, layout: HeadLayout, out: Tensor
    ) -> Op:
        page_size, size = layout.page_size, layout.head_size
        # Each as [page, KV head, token, dimension].
        keys, values = cache.view(self._dtype).unflatten(2, (2, page_size, size)).unbind(2)

        def run(rows: int) -> None:
            heads = qkv[:rows].unflatten(1, (-1, size))
            q, k, v = heads.tensor_split([layout.num_heads, layout.num_heads + layout.num_kv_heads], dim=1)
            if rotation is not None:
                q, k = _rotate(q, rotation[:rows]), _rotate(k, rotation[:rows])
            positions, table_starts = batch.positions[:rows], batch.table_starts[:rows]
            pages, slots = batch.page_tables[table_starts + positions // page_size], positions % page_size
            keys[pages, :, slots], values[pages, :, slots] = k.to(self._dtype), v.to(self._dtype)
            for table_start in table_starts.unique().tolist():
                (own,) = torch.where(table_starts == table_start)
                seen = torch.arange(int(positions[own[-1]]) + 1)
                pages, slots = batch.page_tables[table_start + seen // page_size], seen % page_size
                history = [part[pages, :, slots].transpose(0, 1).float() for part in (keys, values)]
                visible = seen <= positions[own, None]
                attended = self._attend(q[own].transpose(0, 1), history[0], history[1], visible, layout.scale)
                out[own] = attended.transpose(0, 1).flatten(1)

        return run

    def sample(self, logits: Tensor, draws: Tensor, picks: Tensor, first: int, step: int) -> Op:
        def run(rows: int) -> None:
            for row in range(first, rows, step):
                if not logits[row].max().isfinite():
                    picks[row, 0] = NO_TOKEN
                    continue
                draw = Draw(*draws[row].tolist())
                ids = [_draw_token(logits[row], draw)]
                if draw.num_alternatives > 0:
                    ids += logits[row].argsort(descending=True, stable=True)[: int(draw.num_alternatives)].tolist()
                picks[row, 0 : 2 * len(ids) : 2] = torch.tensor(ids)
                picks[row, 1 : 2 * len(ids) : 2] = logits[row].log_softmax(0)[ids].view(torch.int32)

        return run


def _normalise(x: Tensor, norm: Norm) -> Tensor:
    if norm.is_centred:
        return functional.layer_norm(x, x.shape[1:], norm.weight, norm.bias, norm.epsilon)
    return functional.rms_norm(x, x.shape[1:], norm.weight, norm.epsilon)


def _rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    (a, b), (cos, sin) = heads.chunk(2, dim=2), rotation[:, None].chunk(2, dim=2)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=2)


def _attend_sdpa(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float) -> Tensor:
    return functional.scaled_dot_product_attention(q[None], k[None], v[None], visible, scale=scale, enable_gqa=True)[0]


def _attend_eager(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float) -> Tensor:
    scores = q.unflatten(0, (len(k), -1)) @ k[:, None].mT * scale
    return (scores.masked_fill(~visible, -torch.inf).softmax(-1) @ v[:, None]).flatten(0, 1)


def _draw_token(logits: Tensor, draw: Draw) -> int:
    if draw.temperature == 0:
        return int(logits.argmax())
    weights = ((logits.double() - logits.max()) / draw.temperature).exp()
    if 0 < draw.top_k < len(logits):
        weights[logits < logits.topk(int(draw.top_k)).values[-1]] = 0
    if draw.top_p < 1:
        ordered = weights.sort(descending=True).values
        mass = ordered.cumsum(0)
        weights[weights < ordered[torch.searchsorted(mass, draw.top_p * mass[-1])]] = 0
    weights[weights < draw.min_p] = 0
    mass = weights.cumsum(0)
    return int(torch.searchsorted(mass, draw.uniform * mass[-1], right=True))
