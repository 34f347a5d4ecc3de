"""The kernel interface in Triton. No op reads a value on the host, so all of them can be captured in a graph."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardstep.engine.kernels.interface import (
    AttentionLayer,
    CacheView,
    DeltaLayer,
    Norm,
    Op,
    Router,
    Routes,
    SamplerBuffers,
    StateView,
)
from shardstep.engine.kernels.plain.kernels import PlainKernels
from shardstep.engine.kernels.plain.layers import PlainMatrix
from shardstep.engine.kernels.triton import attention, experts, rows, sampling
from shardstep.engine.kernels.triton.cache_write import write_cache
from shardstep.engine.kernels.triton.delta_net import run_delta_net
from shardstep.engine.kernels.triton.matmul import Multiplier
from shardstep.engine.kernels.triton.stacking import stack_experts
from shardstep.engine.kernels.triton.tiles import Gpu
from shardstep.engine.spec.layers import Rotary
from shardstep.engine.spec.model import IDENTITY, Activation, DType
from shardstep.engine.spec.pages import CacheDType


class TritonKernels(PlainKernels):
    """Matrices and pages are laid out as for the plain kernels."""

    def __init__(
        self,
        dtype: DType,
        device: torch.device,
        is_exact: bool = False,
        compiles: bool = False,
        cache_dtype: CacheDType = "auto",
    ) -> None:
        super().__init__(dtype, device=device, compiles=compiles, cache_dtype=cache_dtype)
        self.operand_dtype = self._dtype
        self.gpu = Gpu.of(device)
        self._is_exact = is_exact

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
        # torch.compile would expand a quantised matrix.
        if self._compiles and isinstance(matrix.weight, Tensor) and addend is None:
            return super().linear(x, matrix, out, norm, activation, accumulate)
        multiply = Multiplier(self.gpu, self._dtype, self._is_exact).multiply
        return lambda count: multiply(
            self._normalised(x[:count], norm), matrix, out[:count], activation, accumulate, addend
        )

    def route(self, scores: Tensor, router: Router, routes: Routes) -> Op:
        return lambda count: experts.route(scores[:count], router, routes)

    def expert_linear(
        self,
        x: Tensor,
        matrices: Sequence[PlainMatrix],
        routes: Routes,
        out: Tensor,
        norm: Norm | None = None,
        activation: Activation = IDENTITY,
    ) -> Op:
        multiplier, stacks = Multiplier(self.gpu, self._dtype, self._is_exact), stack_experts(matrices, self.device)

        def run(count: int) -> None:
            inputs = self._normalised(x[:count], norm)
            for stack in stacks:
                multiplier.multiply_experts(inputs, stack, routes, out[:count], activation)

        return run

    def mix_routes(self, x: Tensor, routes: Routes, out: Tensor) -> Op:
        return lambda count: experts.mix_routes(x[:count], routes, out)

    def add_normalised(self, x: Tensor, norm: Norm, columns: range, out: Tensor) -> Op:
        return lambda count: rows.normalise(x[:count], norm, out, columns.start, accumulate=True)

    def multiply(
        self,
        x: Tensor,
        out: Tensor,
        factor: float = 1.0,
        gate: Tensor | None = None,
        activation: Activation = IDENTITY,
        accumulate: bool = False,
    ) -> Op:
        gates = None if gate is None else gate.expand(-1, x.shape[1])
        return lambda count: rows.multiply(x[:count], out, factor, gates, activation, accumulate)

    def sum_squares(self, x: Tensor, out: Tensor) -> Op:
        return lambda count: rows.sum_squares(x[:count], out)

    def normalise_share(self, x: Tensor, squares: Tensor, columns: Tensor, width: int, norm: Norm) -> Op:
        return lambda count: rows.normalise_share(x[:count], squares, columns, width, norm)

    def lookup(
        self, table: PlainMatrix, ids: Tensor, first_id: int, out: Tensor, scale: float = 1.0, accumulate: bool = False
    ) -> Op:
        return lambda count: rows.lookup(self.gpu, table.weight, ids, first_id, out[:count], scale, accumulate)

    def rotary(self, positions: Tensor, rotary: Rotary, out: Tensor, is_long: Tensor | None = None) -> Op:
        table = torch.tensor([rotary.frequencies, rotary.long_frequencies or rotary.frequencies], device=self.device)
        return lambda count: rows.rotary(positions, is_long, table, rotary.scale, out[:count])

    def attention(self, qkv: Tensor, layer: AttentionLayer, cache: CacheView, out: Tensor) -> Op:
        def run(count: int) -> None:
            write_cache(self.gpu, qkv[:count], layer, cache, self._cache_dtype)
            attention.attend(self.gpu, qkv[:count], layer, cache, out, self._dtype, self._cache_dtype, self._is_exact)

        return run

    def delta_net(self, inputs: Tensor, rates: Tensor, layer: DeltaLayer, state: StateView, out: Tensor) -> Op:
        return lambda count: run_delta_net(inputs[:count], rates, layer, state, out)

    def sample(self, buffers: SamplerBuffers, rank: int) -> Op:
        return lambda count: sampling.sample(buffers, rank, count, self.gpu.is_amd)

    def _normalised(self, x: Tensor, norm: Norm | None) -> Tensor:
        if norm is None:
            return x
        normalised = torch.empty_like(x, dtype=self._dtype)
        rows.normalise(x, norm, normalised)
        return normalised
