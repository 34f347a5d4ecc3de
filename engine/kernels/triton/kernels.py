"""The kernel interface in Triton. No op reads a value on the host, so all of them can be captured in a graph."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardstep.engine.kernels.interface import AttentionLayer, CacheView, Norm, Op, Routes, SamplerBuffers
from shardstep.engine.kernels.plain.kernels import PlainKernels
from shardstep.engine.kernels.plain.layers import PlainMatrix
from shardstep.engine.kernels.triton import attention, experts, rows, sampling
from shardstep.engine.kernels.triton.cache_write import write_cache
from shardstep.engine.kernels.triton.matmul import Multiplier
from shardstep.engine.kernels.triton.stacking import stack_experts
from shardstep.engine.kernels.triton.tiles import Gpu
from shardstep.engine.spec.model import IDENTITY, Activation, DType, Rotary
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
    ) -> Op:
        if self._compiles and isinstance(matrix.weight, Tensor):  # torch.compile would expand a quantised matrix.
            return super().linear(x, matrix, out, norm, activation, accumulate)
        multiply = Multiplier(self.gpu, self._dtype, self._is_exact).multiply
        return lambda count: multiply(self._normalised(x[:count], norm), matrix, out[:count], activation, accumulate)

    def route(self, scores: Tensor, routes: Routes, normalises: bool) -> Op:
        return lambda count: experts.route(scores[:count], routes, normalises)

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

    def lookup(
        self, table: PlainMatrix, ids: Tensor, first_id: int, out: Tensor, scale: float = 1.0, accumulate: bool = False
    ) -> Op:
        return lambda count: rows.lookup(self.gpu, table.weight, ids, first_id, out[:count], scale, accumulate)

    def rotary(self, positions: Tensor, rotary: Rotary, out: Tensor) -> Op:
        frequencies = torch.tensor(rotary.frequencies, device=self.device)
        return lambda count: rows.rotary(positions, frequencies, rotary.scale, out[:count])

    def attention(self, qkv: Tensor, layer: AttentionLayer, cache: CacheView, out: Tensor) -> Op:
        def run(count: int) -> None:
            write_cache(self.gpu, qkv[:count], layer, cache, self._cache_dtype)
            attention.attend(self.gpu, qkv[:count], layer, cache, out, self._dtype, self._cache_dtype, self._is_exact)

        return run

    def sample(self, buffers: SamplerBuffers, rank: int) -> Op:
        return lambda count: sampling.sample(buffers, rank, count, self.gpu.is_amd)

    def _normalised(self, x: Tensor, norm: Norm | None) -> Tensor:
        if norm is None:
            return x
        normalised = torch.empty_like(x, dtype=self._dtype)
        rows.normalise(x, norm, normalised)
        return normalised
