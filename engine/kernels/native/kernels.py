"""The kernel interface over the compiled library: packing weights, and binding ops."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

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
from shardstep.engine.kernels.native.library import Library, NativeOp, StructArray
from shardstep.engine.kernels.native.quantized_strips import QuantizedStrips
from shardstep.engine.kernels.quantized import Quantized
from shardstep.engine.spec.layers import Rotary
from shardstep.engine.spec.model import IDENTITY, Activation, DType
from shardstep.engine.spec.pages import CacheDType
from shardstep.engine.system.device import CPU
from shardstep.engine.system.host import reserve

PackedMatrix = dict[str, object]
"""The fields of abi.h's Matrix."""

_ARENA_BYTES = 256 << 20
_PACKED_AT_ONCE = 4096  # Columns are packed this many at a time, which bounds the temporary copies.


class NativeKernels:
    def __init__(self, library: Library, dtype: DType, cache_dtype: CacheDType = "auto") -> None:
        self.device, self.operand_dtype = CPU, torch.float32
        self.weight_bytes = 0
        self.page_size = max(library.strip_width() // 4, 8)  # A page holds at least one SIMD vector of keys.
        self._library = library
        self._dtype: torch.dtype = getattr(torch, dtype)
        self._is_bf16 = dtype == "bfloat16"
        self._has_int8_cache = cache_dtype == "int8"
        self._per_word = 2 if self._is_bf16 else 1
        self._arena = torch.empty(0, dtype=torch.uint8)

    def pack(self, weight: Tensor | Quantized, bias: Tensor | None = None, is_gated: bool = False) -> PackedMatrix:
        """Rearrange a [width, depth] matrix into the strips that abi.h describes."""
        strip = self._library.strip_width()
        if is_gated and bias is not None:
            bias = _interleave(bias[:, None], strip // 4)[:, 0]
        fields = {
            "bias": None if bias is None else functional.pad(bias, (0, -len(bias) % strip)),
            "width": len(weight) // (2 if is_gated else 1),
            "is_bf16": self._is_bf16,
            "is_gated": is_gated,
        }
        if isinstance(weight, Quantized):
            return fields | self._pack_quantized(weight, is_gated)
        weight = _interleave(weight, strip // 4) if is_gated else weight
        words = self._allocate(4 * self._count_words(*weight.shape))
        self._pack_floats(weight, words)
        return fields | {"words": words, "depth": weight.shape[1]}

    def blank(self, width: int, depth: int) -> PackedMatrix:
        words = torch.zeros(self._count_words(width, depth), dtype=torch.int32)
        return {"words": words, "width": width, "depth": depth, "is_bf16": self._is_bf16}

    def repack(self, matrix: PackedMatrix, weight: Tensor) -> None:
        self._pack_floats(weight, cast(Tensor, matrix["words"]))

    def page_bytes(self, head_size: int, page_size: int, is_latent: bool = False) -> int:
        return 4 * sum(self._count_page_words(head_size, page_size, is_latent))

    def linear(
        self,
        x: Tensor,
        matrix: PackedMatrix,
        out: Tensor,
        norm: Norm | None = None,
        activation: Activation = IDENTITY,
        accumulate: bool = False,
        addend: Tensor | None = None,
    ) -> Op:
        fields = self._linear(x, out, norm, activation) | {"addend": None if addend is None else _rows(addend)}
        return self._bind("linear", matrix=matrix, accumulate=accumulate, **fields)

    def route(self, scores: Tensor, router: Router, routes: Routes) -> Op:
        experts = router.experts
        return self._bind(
            "route",
            scores=_rows(scores),
            routes=_routes(routes),
            bias=router.bias,
            scales=router.scales,
            num_experts=experts.count,
            normalises=experts.normalises,
            uses_sigmoid=experts.uses_sigmoid,
            num_groups=experts.num_groups,
            groups_per_token=experts.groups_per_token,
            scale=experts.scale,
        )

    def expert_linear(
        self,
        x: Tensor,
        matrices: Sequence[PackedMatrix],
        routes: Routes,
        out: Tensor,
        norm: Norm | None = None,
        activation: Activation = IDENTITY,
    ) -> Op:
        return self._bind(
            "expert_linear",
            base=self._linear(x, out, norm, activation),
            matrices=StructArray("Matrix", matrices),
            routes=_routes(routes),
            num_experts=len(matrices),
            shares_input=x.dim() == 2,
        )

    def mix_routes(self, x: Tensor, routes: Routes, out: Tensor) -> Op:
        return self._bind("mix_routes", x=_rows(x), out=_rows(out), routes=_routes(routes), width=out.shape[1])

    def add_normalised(self, x: Tensor, norm: Norm, columns: range, out: Tensor) -> Op:
        run = {"width": x.shape[1], "first": columns.start, "count": len(columns)}
        return self._bind("add_normalised", x=_rows(x), out=_rows(out), norm=vars(norm), **run)

    def multiply(
        self,
        x: Tensor,
        out: Tensor,
        factor: float = 1.0,
        gate: Tensor | None = None,
        activation: Activation = IDENTITY,
        accumulate: bool = False,
    ) -> Op:
        return self._bind(
            "multiply",
            x={"data": x, "stride": x.stride(0)},
            out={"data": out, "stride": out.stride(0)},
            gate=None if gate is None else _rows(gate),
            num_heads=x.shape[1] if x.dim() == 3 else 1,
            x_head_stride=x.stride(-2),
            out_head_stride=out.stride(-2),
            width=x.shape[-1],
            has_one_gate=gate is not None and gate.shape[1] == 1,
            accumulate=accumulate,
            factor=factor,
            activation=self._activation(activation),
        )

    def sum_squares(self, x: Tensor, out: Tensor) -> Op:
        count = out.shape[1]
        return self._bind("sum_squares", x=_rows(x), out=_rows(out), num_heads=count, head_size=x.shape[1] // count)

    def normalise_share(self, x: Tensor, squares: Tensor, columns: Tensor, width: int, norm: Norm) -> Op:
        sizes = {"num_columns": len(columns), "own_width": x.shape[1], "width": width}
        return self._bind(
            "normalise_share", x=_rows(x), squares=_rows(squares), columns=columns, norm=vars(norm), **sizes
        )

    def lookup(
        self, table: PackedMatrix, ids: Tensor, first_id: int, out: Tensor, scale: float = 1.0, accumulate: bool = False
    ) -> Op:
        return self._bind(
            "lookup", ids=ids, out=_rows(out), matrix=table, first_id=first_id, scale=scale, accumulate=accumulate
        )

    def take_rows(self, x: Tensor, indices: Tensor, out: Tensor) -> Op:
        return self._bind("take_rows", indices=indices, x=_rows(x), out=_rows(out), width=x.shape[1])

    def rotary(self, positions: Tensor, rotary: Rotary, out: Tensor, is_long: Tensor | None = None) -> Op:
        return self._bind(
            "rotary",
            positions=positions,
            is_long=is_long,
            frequencies=torch.tensor(rotary.frequencies + (rotary.long_frequencies or rotary.frequencies)),
            out=_rows(out),
            count=len(rotary.frequencies),
            scale=rotary.scale,
        )

    def attention(self, qkv: Tensor, layer: AttentionLayer, cache: CacheView, out: Tensor) -> Op:
        query_norm, key_norm = map(vars, layer.query_key_norms) if layer.query_key_norms else (None, None)
        key_words, value_words = self._count_page_words(layer.head_size, cache.page_size, layer.latent is not None)
        value_norm = layer.latent.norm if layer.latent else layer.value_norm
        return self._bind(
            "attention",
            qkv=_rows(qkv),
            out=_rows(out),
            rotation=None if layer.rotation is None else _rows(layer.rotation),
            num_frequencies=0 if layer.rotation is None else layer.rotation.shape[1] // 2,
            cache=cache.pages,
            positions=cache.positions,
            table_starts=cache.table_starts,
            page_tables=cache.page_tables,
            query_norm=query_norm,
            key_norm=key_norm,
            value_norm=vars(value_norm) if value_norm else None,
            latent=_rows(layer.latent.inputs) if layer.latent else None,
            value_size=layer.value_size,
            writes_cache=layer.writes_cache,
            sinks=layer.sinks,
            num_heads=layer.num_heads,
            num_kv_heads=layer.num_kv_heads,
            head_size=layer.head_size,
            page_size=cache.page_size,
            page_words=cache.pages.stride(0) // 4,
            key_words=key_words,
            value_words=value_words,
            is_int8=self._has_int8_cache,
            is_bf16=self._is_bf16,
            window=layer.window,
            scale=layer.scale,
            soft_cap=layer.soft_cap,
        )

    def delta_net(self, inputs: Tensor, rates: Tensor, layer: DeltaLayer, state: StateView, out: Tensor) -> Op:
        return self._bind(
            "delta_net",
            inputs=_rows(inputs),
            rates=_rows(rates),
            out=_rows(out),
            states=_rows(state.states),
            positions=state.positions,
            sources=state.sources,
            targets=state.targets,
            starts=state.sequences.starts,
            num_sequences=state.sequences.count,
            convolution=_rows(layer.convolution),
            decay_scales=layer.decay_scales,
            decay_biases=layer.decay_biases,
            norm=vars(layer.norm),
            **vars(layer.shape),
        )

    def sample(self, buffers: SamplerBuffers, rank: int) -> Op:
        return self._bind(
            "sample",
            logits=_rows(buffers.logits),
            adjusted=_rows(buffers.adjusted),
            draws=buffers.draws,
            sampling_ranks=buffers.sampling_ranks,
            picks=buffers.picks,
            picks_stride=buffers.picks.stride(0) // 2,
            vocabulary=buffers.logits.shape[1],
            rank=rank,
        )

    def _count_words(self, width: int, depth: int) -> int:
        half_strip: int = self._library.strip_width() // 2
        return (width + -width % half_strip) * -(-depth // self._per_word)

    def _pack_floats(self, weight: Tensor, packed: Tensor) -> None:
        strip, per_word, depth = self._library.strip_width(), self._per_word, weight.shape[1]
        num_words = -(-depth // per_word)
        for start in range(0, len(weight), _PACKED_AT_ONCE):
            part = weight[start : start + _PACKED_AT_ONCE].to(self._dtype)
            part = functional.pad(part, (0, -depth % per_word, 0, -len(part) % (strip // 2))).contiguous()
            words, num_whole = part.view(torch.int32), len(part) - len(part) % strip
            whole, half = packed[start * num_words :][: words.numel()].tensor_split([num_whole * num_words])
            whole.view(-1, num_words, strip).copy_(words[:num_whole].view(-1, strip, num_words).mT)
            half.copy_(words[num_whole:].T.flatten())

    def _pack_quantized(self, weight: Quantized, is_gated: bool) -> PackedMatrix:
        strip, columns = self._library.strip_width(), torch.arange(len(weight))
        if is_gated:
            columns = _interleave(columns[:, None], strip // 4)[:, 0]
        # The padding repeats column 0, whose results are never stored there.
        columns = functional.pad(columns, (0, -len(columns) % strip))
        strips = QuantizedStrips(weight, self._library)
        packed = self._allocate(len(columns) // strip * strips.strip_bytes)
        strips.write(columns, packed)
        factors = None
        if weight.factors is not None:
            factors = self._allocate(4 * len(columns)).view(torch.float32).copy_(weight.factors[columns])
        return {"words": packed, "depth": weight.depth, "quantization": strips.describe() | {"factors": factors}}

    def _linear(self, x: Tensor, out: Tensor, norm: Norm | None, activation: Activation) -> dict[str, object]:
        fields = self._activation(activation)
        return {"x": _rows(x), "out": _rows(out), "norm": vars(norm) if norm else None, "activation": fields}

    def _activation(self, activation: Activation) -> dict[str, object]:
        return vars(activation) | {"kind": getattr(self._library, activation.kind.upper())}

    def _bind(self, function: str, **fields: object) -> Op:
        return NativeOp(self._library, function, **fields)

    def _count_page_words(self, head_size: int, page_size: int, is_latent: bool) -> tuple[int, int]:
        """The 32-bit words of one KV head's keys in a page, with any scales, and those of its values."""
        together = 2 if self._has_int8_cache else self._per_word
        keys, values = -(-head_size // together) * page_size, -(-page_size // together) * head_size
        if is_latent:
            return 0, values
        return (2 * page_size + -(-keys // 2), -(-values // 2)) if self._has_int8_cache else (keys, values)

    def _allocate(self, num_bytes: int) -> Tensor:
        """Returns zeroed 32-bit words. Matrices are adjacent in memory, because a step reads them all in order."""
        if len(self._arena) < max(num_bytes, 1):
            self._arena = torch.frombuffer(reserve(max(num_bytes, _ARENA_BYTES)), dtype=torch.uint8)
        taken, self._arena = self._arena[:num_bytes], self._arena[num_bytes:]
        self.weight_bytes += num_bytes
        return taken.view(torch.int32)


def _rows(tensor: Tensor) -> dict[str, object]:
    """abi.h's Rows. In a tensor of [token, route, column], each route of each token is a row."""
    return {"data": tensor, "stride": tensor.stride(-2)}


def _routes(routes: Routes) -> dict[str, object]:
    return vars(routes) | {"count": routes.experts.shape[1]}


def _interleave(halves: Tensor, run: int) -> Tensor:
    """Alternate runs of rows from the first half and the second, each padded to whole runs."""
    pair = halves.unflatten(0, (2, len(halves) // 2))
    pair = functional.pad(pair, (0, 0, 0, -pair.shape[1] % run))
    return torch.unflatten(pair, 1, (pair.shape[1] // run, run)).transpose(0, 1).flatten(0, 2)
