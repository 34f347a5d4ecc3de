"""Checking a backend's matmul and mixers against plain torch, before a rank relies on them.

A kernel can compile for a GPU or a driver that it has never met, run without an error, and give wrong numbers. The
inputs here are small and random, but they have the model's dtype, heads and quantised formats, since those choose the
compiled variant.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardstep.engine.cache.paged import PagedCache, lay_out_page
from shardstep.engine.core.limits import CacheShape
from shardstep.engine.errors import EngineError
from shardstep.engine.kernels.interface import (
    AttentionLayer,
    Batch,
    DeltaLayer,
    Kernels,
    Latent,
    Norm,
    Routes,
    Sequences,
)
from shardstep.engine.kernels.plain.kernels import PlainKernels
from shardstep.engine.kernels.quantized import Quantized
from shardstep.engine.spec.layers import Attention, DeltaNet, LatentAttention
from shardstep.engine.spec.model import DType, ModelSpec
from shardstep.engine.spec.pages import CacheDType
from shardstep.engine.spec.sharding import Sharding
from shardstep.engine.step.random_matrices import MatrixForm, list_forms, random_matrix
from shardstep.engine.system.device import CPU

# The allowed error of a row, as a share of its length. Rounding the inputs gives about 0.01 in bfloat16 or int8, and
# 0.05 in FP8. A kernel that drops or misplaces values is wrong by far more.
_FLOAT32_TOLERANCE, _ROUNDED_TOLERANCE, _FP8_TOLERANCE = 1e-3, 0.05, 0.15
_WIDTH = 192
_NUM_EXPERTS, _EXPERTS_PER_TOKEN = 4, 2
_SOFT_CAP = 2.0  # A model's own cap is too high to change such small scores.

_Trial = Callable[[Kernels[Any]], Iterator[Tensor]]
"""Runs the same inputs through any backend, and yields each output."""


class _Sizes(NamedTuple):
    max_depth: int
    rows: tuple[int, ...]
    """The rows of each matmul. A GPU has different kernels for few rows and for many."""
    lengths: tuple[int, int]
    """Two prompts that are prefilled together, and then decode one token each."""
    max_window: int


_CPU_SIZES = _Sizes(256, (1, 13), (21, 3), 12)
_GPU_SIZES = _Sizes(8192, (1, 48, 320), (1100, 20), 200)  # Long enough that a decode's keys are split.


class KernelCheck:
    def __init__(self, kernels: Kernels[Any], spec: ModelSpec, dtype: DType) -> None:
        self._kernels = copy.copy(kernels)  # The matrices that are packed here must not count as the model's.
        self._device = kernels.device
        self._plain = PlainKernels("float32", use_sdpa=False, device=self._device)
        self._spec = spec
        self._tolerance = _FLOAT32_TOLERANCE if dtype == "float32" else _ROUNDED_TOLERANCE
        self._sizes = _CPU_SIZES if self._device == CPU else _GPU_SIZES
        self._depth = min(spec.hidden_size, self._sizes.max_depth)
        self._generator = torch.Generator(self._device).manual_seed(0)

    def run(self, tp: int, rank: int, page_size: int | None, cache_dtype: CacheDType) -> None:
        """Raises an EngineError that names the first kernel that is wrong."""
        for form in list_forms(self._spec, self._depth):
            kernel, tolerance = "matmul", self._tolerance
            if form:
                kernel, tolerance = f"{form.code} matmul", _FP8_TOLERANCE if form.code == "e4m3" else _ROUNDED_TOLERANCE
            self._compare(kernel, self._make_matmuls(form), tolerance)
            if any(layer.experts for layer in self._spec.layers):
                self._compare(f"{kernel} for experts", self._make_expert_matmuls(form), tolerance)
        for layer in self._list_mixers(Sharding(self._spec, tp), rank):
            if isinstance(layer, DeltaLayer):
                self._compare("DeltaNet", self._make_delta_net(layer), self._tolerance)
                continue
            trial = self._make_attention(layer, page_size or self._kernels.page_size)
            self._compare("attention", trial, _ROUNDED_TOLERANCE if cache_dtype == "int8" else self._tolerance)

    def _make_matmuls(self, form: MatrixForm | None) -> _Trial:
        """The two matrices of an MLP: one with a norm and an activation, and one that adds to its output."""
        spec, most = self._spec, max(self._sizes.rows)
        up, down = (random_matrix(form, _WIDTH * n, self._depth, self._generator) for n in (1 + spec.is_gated, 1))
        bias = self._random(len(up)) if spec.has_mlp_bias else None
        x, residual, norm = self._random(most, self._depth), self._random(most, _WIDTH), self._random_norm(self._depth)

        def multiply(kernels: Kernels[Any]) -> Iterator[Tensor]:
            activated, summed = torch.empty_like(residual, dtype=kernels.operand_dtype), torch.empty_like(residual)
            first = kernels.linear(x, self._pack(kernels, up, bias, spec.is_gated), activated, norm, spec.activation)
            second = kernels.linear(x.to(kernels.operand_dtype), self._pack(kernels, down), summed, accumulate=True)
            for rows in self._sizes.rows:
                activated.fill_(torch.nan)
                summed.copy_(residual)
                for op, out in ((first, activated), (second, summed)):
                    op(rows)
                    yield out[:rows]

        return multiply

    def _make_expert_matmuls(self, form: MatrixForm | None) -> _Trial:
        most = max(self._sizes.rows)
        weights = [random_matrix(form, _WIDTH, self._depth, self._generator) for _ in range(_NUM_EXPERTS)]
        shares, experts = self._random(most, _NUM_EXPERTS).topk(_EXPERTS_PER_TOKEN)
        x, routes = self._random(most, self._depth), Routes(experts.int(), shares)

        def multiply(kernels: Kernels[Any]) -> Iterator[Tensor]:
            matrices = [self._pack(kernels, weight) for weight in weights]
            out = x.new_empty(most, _EXPERTS_PER_TOKEN, _WIDTH, dtype=kernels.operand_dtype)
            op = kernels.expert_linear(x.to(kernels.operand_dtype), matrices, routes, out)
            for rows in self._sizes.rows:
                out.fill_(torch.nan)
                op(rows)
                yield out[:rows]

        return multiply

    def _pack(
        self, kernels: Kernels[Any], weight: Tensor | Quantized, bias: Tensor | None = None, is_gated: bool = False
    ) -> Any:
        """The reference multiplies by a quantised matrix's values as floats."""
        is_expanded = kernels is self._plain
        return kernels.pack(
            weight.expand() if is_expanded and isinstance(weight, Quantized) else weight, bias, is_gated
        )

    def _list_mixers(self, sharding: Sharding, rank: int) -> Iterator[AttentionLayer | DeltaLayer]:
        """One layer for each of this rank's kinds and shapes of mixer, with random weights."""
        kinds = {}
        for index, layer in enumerate(self._spec.layers):
            heads, mixer = sharding.heads(index)[rank], layer.mixer
            kind = replace(mixer, scale=1, rotary=None, cache_layer=None) if isinstance(mixer, Attention) else mixer
            kinds[len(heads.queries), len(heads.kv), kind] = mixer
        for (num_heads, num_kv_heads, _), mixer in kinds.items():
            if isinstance(mixer, DeltaNet):
                yield self._random_delta_net(replace(mixer, num_value_heads=num_heads, num_key_heads=num_kv_heads))
            else:
                yield self._random_attention(mixer, num_heads, num_kv_heads)

    def _random_attention(
        self, mixer: Attention | LatentAttention, num_heads: int, num_kv_heads: int
    ) -> AttentionLayer:
        spec, rows = self._spec, sum(self._sizes.lengths)
        angles = 3 * self._random(rows, len(mixer.rotary.frequencies) if mixer.rotary else 0)
        rotation = torch.cat([angles.cos(), angles.sin()], dim=1) if mixer.rotary else None
        if isinstance(mixer, LatentAttention):
            size = mixer.latent_size + mixer.rotary_size
            latent = Latent(self._random(rows, size), self._random_norm(mixer.latent_size))
            return AttentionLayer(num_heads, 1, size, size**-0.5, rotation=rotation, latent=latent)
        norms = self._random_norm(mixer.head_size), self._random_norm(mixer.head_size)
        return AttentionLayer(
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_size=mixer.head_size,
            scale=mixer.head_size**-0.5,
            window=mixer.window and min(mixer.window, self._sizes.max_window),
            soft_cap=spec.attention_soft_cap and _SOFT_CAP,
            sinks=self._random(num_heads) if spec.names.sinks else None,
            query_key_norms=norms if spec.names.query_key_norms and not spec.normalises_across_heads else None,
            rotation=rotation,
            value_norm=norms[0] if mixer.normalises_values else None,
        )

    def _random_delta_net(self, shape: DeltaNet) -> DeltaLayer:
        count = shape.num_value_heads
        taps = self._random(
            shape.convolution_width, 2 * shape.num_key_heads * shape.key_size + count * shape.value_size
        )
        return DeltaLayer(
            shape, taps, self._random(count).abs() / 4, self._random(count), self._random_norm(shape.value_size)
        )

    def _make_delta_net(self, layer: DeltaLayer) -> _Trial:
        """Two short prompts, and then a token for each: one updates its state in place, and one does not."""
        count, shape = layer.shape.num_value_heads, CacheShape(1, (1,), 2, num_states=3)
        width, inputs = count * layer.shape.value_size, []
        for step, slots in (
            ([range(7), range(2)], [[-1] * 9, [*[-1] * 6, 0, -1, 1]]),
            ([range(7, 8), range(2, 3)], [[0, 1], [0, 2]]),
        ):
            state_slots, rows = torch.tensor(slots, dtype=torch.int32, device=self._device), len(slots[0])
            batch = replace(self._describe_step(step, shape), state_slots=state_slots)
            inputs.append(
                (self._random(rows, layer.convolution.shape[1] + width), self._random(rows, 2 * count), batch)
            )

        def run(kernels: Kernels[Any]) -> Iterator[Tensor]:
            cache = PagedCache(lay_out_page([layer], kernels, 1), shape, self._device)
            for x, rates, batch in inputs:
                out = x.new_full((len(x), width), torch.nan, dtype=kernels.operand_dtype)
                kernels.delta_net(x.to(kernels.operand_dtype), rates, layer, cache.view_state(0, batch), out)(len(x))
                yield out

        return run

    def _make_attention(self, layer: AttentionLayer, page_size: int) -> _Trial:
        lengths, width = (
            self._sizes.lengths,
            (layer.num_heads + (0 if layer.latent else 2 * layer.num_kv_heads)) * layer.head_size,
        )
        shape = CacheShape(page_size, (layer.window,), 0)
        shape = replace(shape, num_pages=len(lengths) * shape.pages_for(max(lengths) + 1))
        steps = [[range(length) for length in lengths], [range(length, length + 1) for length in lengths]]
        inputs = [(self._random(sum(map(len, step)), width), self._describe_step(step, shape)) for step in steps]

        def attend(kernels: Kernels[Any]) -> Iterator[Tensor]:
            cache = PagedCache(lay_out_page([layer], kernels, page_size), shape, self._device)
            for qkv, batch in inputs:
                qkv = qkv.to(kernels.operand_dtype, copy=True)
                out = qkv.new_full((len(qkv), layer.num_heads * layer.value_size), torch.nan)
                latent = layer.latent and replace(layer.latent, inputs=layer.latent.inputs.clone())
                kernels.attention(qkv, replace(layer, latent=latent), cache.view(0, batch), out)(len(qkv))
                yield out

        return attend

    def _describe_step(self, step: list[range], shape: CacheShape) -> Batch:
        """`step` has the positions of two sequences. Each has half of the pages, in reverse order."""

        def on_device(values: object) -> Tensor:
            return torch.tensor(values, dtype=torch.int32, device=self._device)

        first, second = step
        positions, table_length = on_device([*first, *second]), shape.num_pages // 2
        starts, max_length = on_device([0, len(first), len(positions)]), table_length * shape.page_size
        return Batch(
            token_ids=torch.zeros_like(positions),
            positions=positions,
            table_starts=on_device([[0] * len(first) + [table_length] * len(second)]),
            wants_logits=torch.ones_like(positions),
            page_tables=on_device([*reversed(range(shape.num_pages))]),
            sequences=Sequences(starts, on_device([2]), max_length, is_decode=len(positions) == 2),
        )

    def _compare(self, kernel: str, trial: _Trial, tolerance: float) -> None:
        for own, plain in zip(trial(self._kernels), trial(self._plain), strict=True):
            lengths = plain.norm(dim=-1)  # With tiny heads, a row can be near zero by chance.
            error = float(((own - plain).norm(dim=-1) / lengths.clamp(min=lengths.mean() / 4)).max())
            if not error <= tolerance:
                how = f"by {error:.1%}" if error < torch.inf else "and is not finite"
                raise EngineError(f"its {kernel} differs from plain torch's {how}, in a test of {len(own)} rows")

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self._device)

    def _random_norm(self, width: int) -> Norm:
        is_centred = self._spec.has_layer_norms
        bias = 0.1 * self._random(width) if is_centred else None
        return Norm(1 + 0.1 * self._random(width), bias, self._spec.norm_epsilon, is_centred)
