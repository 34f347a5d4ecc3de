"""The kernel interface in plain torch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardstep.engine.kernels.interface import (
    AttentionLayer,
    CacheView,
    DeltaLayer,
    Draw,
    Norm,
    Op,
    Router,
    Routes,
    SamplerBuffers,
    StateView,
)
from shardstep.engine.kernels.plain import int8_cache
from shardstep.engine.kernels.plain.attention import attend, attend_eager, attend_sdpa
from shardstep.engine.kernels.plain.compiled import compiled_linear
from shardstep.engine.kernels.plain.delta_net import run_delta_net
from shardstep.engine.kernels.plain.layers import PlainMatrix, activate, apply_linear, normalise
from shardstep.engine.kernels.plain.routing import choose_experts
from shardstep.engine.kernels.plain.sampling import sample_row
from shardstep.engine.kernels.quantized import Quantized
from shardstep.engine.spec.layers import Rotary
from shardstep.engine.spec.model import IDENTITY, Activation, DType
from shardstep.engine.spec.pages import CacheDType
from shardstep.engine.system.device import CPU


class PlainKernels:
    def __init__(
        self,
        dtype: DType,
        use_sdpa: bool = True,
        device: torch.device = CPU,
        compiles: bool = False,
        cache_dtype: CacheDType = "auto",
    ) -> None:
        self.device, self.operand_dtype = device, torch.float32
        self.weight_bytes = 0
        self.page_size = 16
        self._dtype: torch.dtype = getattr(torch, dtype)
        self._cache_dtype = torch.int8 if cache_dtype == "int8" else self._dtype
        self._attend = attend_sdpa if use_sdpa else attend_eager
        self._compiles = compiles

    def pack(self, weight: Tensor | Quantized, bias: Tensor | None = None, is_gated: bool = False) -> PlainMatrix:
        if isinstance(weight, Quantized):
            weight = weight.map(lambda each: each.to(self.device, copy=True, memory_format=torch.contiguous_format))
        else:
            weight = weight.to(self.device, self._dtype, copy=True, memory_format=torch.contiguous_format)
        self.weight_bytes += weight.nbytes
        return PlainMatrix(weight, None if bias is None else bias.to(self.device), is_gated)

    def blank(self, width: int, depth: int) -> PlainMatrix:
        return PlainMatrix(torch.zeros(width, depth, dtype=self._dtype, device=self.device), None, False)

    def repack(self, matrix: PlainMatrix, weight: Tensor) -> None:
        assert isinstance(matrix.weight, Tensor)
        matrix.weight.copy_(weight)

    def page_bytes(self, head_size: int, page_size: int, is_latent: bool = False) -> int:
        if self._cache_dtype == torch.int8:
            return int8_cache.page_bytes(head_size, page_size)
        return (1 if is_latent else 2) * page_size * head_size * self._dtype.itemsize

    def linear(
        self,
        x: Tensor,
        matrix: PlainMatrix,
        out: Tensor,
        norm: Norm | None = None,
        activation: Activation = IDENTITY,
        accumulate: bool = False,
        addend: Tensor | None = None,
    ) -> Op:
        if self._compiles and isinstance(matrix.weight, Tensor) and addend is None:
            compiled = compiled_linear()
            # The slices are detached, because the compiler would otherwise recompile for views of each buffer.
            return lambda rows: compiled(x[:rows].detach(), matrix, out[:rows].detach(), norm, activation, accumulate)

        def run(rows: int) -> None:
            y = apply_linear(x[:rows], matrix, norm, activation, None if addend is None else addend[:rows])
            out[:rows] = out[:rows] + y if accumulate else y

        return run

    def route(self, scores: Tensor, router: Router, routes: Routes) -> Op:
        def run(rows: int) -> None:
            routes.experts[:rows], routes.weights[:rows] = choose_experts(scores[:rows], router)

        return run

    def expert_linear(
        self,
        x: Tensor,
        matrices: Sequence[PlainMatrix],
        routes: Routes,
        out: Tensor,
        norm: Norm | None = None,
        activation: Activation = IDENTITY,
    ) -> Op:
        def run(rows: int) -> None:
            for expert in routes.experts[:rows].unique().tolist():
                chosen = torch.where(routes.experts[:rows] == expert)
                out[chosen] = apply_linear(x[chosen[: x.dim() - 1]], matrices[expert], norm, activation)

        return run

    def mix_routes(self, x: Tensor, routes: Routes, out: Tensor) -> Op:
        def run(rows: int) -> None:
            out[:rows] += (x[:rows] * routes.weights[:rows, :, None]).sum(1)

        return run

    def add_normalised(self, x: Tensor, norm: Norm, columns: range, out: Tensor) -> Op:
        def run(rows: int) -> None:
            out[:rows] += normalise(x[:rows], norm)[:, columns.start : columns.stop]

        return run

    def multiply(
        self,
        x: Tensor,
        out: Tensor,
        factor: float = 1.0,
        gate: Tensor | None = None,
        activation: Activation = IDENTITY,
        accumulate: bool = False,
    ) -> Op:
        def run(rows: int) -> None:
            y = x[:rows] * factor if gate is None else x[:rows] * factor * activate(gate[:rows], activation)
            out[:rows] = out[:rows] + y if accumulate else y

        return run

    def sum_squares(self, x: Tensor, out: Tensor) -> Op:
        def run(rows: int) -> None:
            out[:rows] = torch.unflatten(x[:rows], 1, (out.shape[1], -1)).square().sum(2)

        return run

    def normalise_share(self, x: Tensor, squares: Tensor, columns: Tensor, width: int, norm: Norm) -> Op:
        def run(rows: int) -> None:
            x[:rows] *= (squares[:rows, columns].sum(1, keepdim=True) / width + norm.epsilon).rsqrt() * norm.weight

        return run

    def lookup(
        self, table: PlainMatrix, ids: Tensor, first_id: int, out: Tensor, scale: float = 1.0, accumulate: bool = False
    ) -> Op:
        def run(rows: int) -> None:
            indices = ids[:rows] - first_id
            (held,) = torch.where((indices >= 0) & (indices < len(table.weight)))
            out[held] = table.widen(indices[held]) * scale + (out[held] if accumulate else 0)

        return run

    def take_rows(self, x: Tensor, indices: Tensor, out: Tensor) -> Op:
        def run(rows: int) -> None:
            out[:rows] = x[indices[:rows]]

        return run

    def rotary(self, positions: Tensor, rotary: Rotary, out: Tensor, is_long: Tensor | None = None) -> Op:
        table = torch.tensor([rotary.frequencies, rotary.long_frequencies or rotary.frequencies], device=self.device)

        def run(rows: int) -> None:
            angles = positions[:rows, None] * table[0 if is_long is None else is_long[:rows]]
            out[:rows] = torch.cat([angles.cos(), angles.sin()], dim=1) * rotary.scale

        return run

    def attention(self, qkv: Tensor, layer: AttentionLayer, cache: CacheView, out: Tensor) -> Op:
        def run(rows: int) -> None:
            out[:rows] = attend(qkv[:rows], layer, cache, self._cache_dtype, self._attend)

        return run

    def delta_net(self, inputs: Tensor, rates: Tensor, layer: DeltaLayer, state: StateView, out: Tensor) -> Op:
        return lambda rows: run_delta_net(inputs[:rows], rates[:rows], layer, state, out)

    def sample(self, buffers: SamplerBuffers, rank: int) -> Op:
        def run(rows: int) -> None:
            for row in torch.where(buffers.sampling_ranks[:rows] == rank)[0].tolist():
                draw = Draw(*buffers.draws[row].tolist())
                scores = (buffers.adjusted if draw.is_adjusted else buffers.logits)[row]
                sample_row(buffers.logits[row], scores, draw, buffers.picks[row])

        return run
