"""The kernel interface over the compiled library: packing weights, and binding ops."""

import mmap
from contextlib import suppress
from dataclasses import asdict

import torch
from torch import Tensor
from torch.nn import functional

from shardstep.engine.host import reserve
from shardstep.engine.kernels.interface import Batch, HeadLayout, Norm, Op
from shardstep.engine.kernels.native.library import Library, NativeOp
from shardstep.engine.model.spec import Activation, DType, Rotary

PackedMatrix = dict[str, object]
"""The fields of abi.h's Matrix."""

_ARENA_BYTES = 256 << 20
_PACKED_AT_ONCE = 4096  # Columns: bounds the copies that packing makes.


class NativeKernels:
    def __init__(self, library: Library, dtype: DType) -> None:
        self.weight_bytes = 0
        self._library = library
        self._dtype: torch.dtype = getattr(torch, dtype)
        self._is_bf16 = dtype == "bfloat16"
        self._per_word = 2 if self._is_bf16 else 1
        self._arena = torch.empty(0, dtype=torch.uint8)

    def pack(self, weight: Tensor, bias: Tensor | None = None, is_gated: bool = False) -> PackedMatrix:
        panel, per_word = self._library.panel_width(), self._per_word
        width, depth = len(weight) // (2 if is_gated else 1), weight.shape[1]
        if is_gated:
            weight = _interleave(weight, panel // 2)
            bias = None if bias is None else _interleave(bias[:, None], panel // 2)[:, 0]
        num_panels, num_words = -(-len(weight) // (2 * panel)) * 2, -(-depth // per_word)
        packed = self._allocate(num_panels * num_words * panel * 4).view(num_panels, num_words, panel)
        for start in range(0, len(weight), _PACKED_AT_ONCE):
            part = weight[start : start + _PACKED_AT_ONCE].to(self._dtype)
            part = functional.pad(part, (0, -depth % per_word, 0, -len(part) % panel)).contiguous()
            panels = part.view(torch.int32).unflatten(0, (-1, panel)).mT
            packed[start // panel : start // panel + len(panels)] = panels
        return {
            "words": packed,
            "bias": None if bias is None else functional.pad(bias, (0, num_panels * panel - len(bias))),
            "width": width,
            "depth": depth,
            "is_bf16": self._is_bf16,
            "is_gated": is_gated,
        }

    def page_bytes(self, head_size: int, page_size: int) -> int:
        return 4 * (self._block_words(head_size, page_size) + self._block_words(page_size, head_size))

    def linear(
        self,
        x: Tensor,
        matrix: PackedMatrix,
        out: Tensor,
        norm: Norm | None = None,
        activation: Activation = "identity",
        accumulate: bool = False,
    ) -> Op:
        return self._bind(
            "linear",
            x=_rows(x),
            out=_rows(out),
            matrix=matrix,
            norm=vars(norm) if norm else None,
            activation=getattr(self._library, activation.upper()),
            accumulate=accumulate,
        )

    def lookup(self, table: PackedMatrix, ids: Tensor, first_id: int, out: Tensor, accumulate: bool = False) -> Op:
        return self._bind("lookup", ids=ids, out=_rows(out), matrix=table, first_id=first_id, accumulate=accumulate)

    def take_rows(self, x: Tensor, indices: Tensor, out: Tensor) -> Op:
        return self._bind("take_rows", indices=indices, x=_rows(x), out=_rows(out), width=x.shape[1])

    def rotary(self, positions: Tensor, rotary: Rotary, out: Tensor) -> Op:
        return self._bind(
            "rotary",
            positions=positions,
            frequencies=torch.tensor(rotary.frequencies),
            out=_rows(out),
            count=len(rotary.frequencies),
            scale=rotary.scale,
        )

    def attention(
        self, qkv: Tensor, rotation: Tensor | None, cache: Tensor, batch: Batch, layout: HeadLayout, out: Tensor
    ) -> Op:
        return self._bind(
            "attention",
            qkv=_rows(qkv),
            out=_rows(out),
            rotation=None if rotation is None else _rows(rotation),
            cache=cache,
            positions=batch.positions,
            table_starts=batch.table_starts,
            page_tables=batch.page_tables,
            key_words=self._block_words(layout.head_size, layout.page_size),
            value_words=self._block_words(layout.page_size, layout.head_size),
            is_bf16=self._is_bf16,
            **asdict(layout),
        )

    def sample(self, logits: Tensor, draws: Tensor, picks: Tensor, first: int, step: int) -> Op:
        return self._bind(
            "sample",
            logits=_rows(logits),
            draws=draws,
            picks=picks,
            picks_stride=picks.stride(0) // 2,
            vocabulary=logits.shape[1],
            first=first,
            step=step,
        )

    def _bind(self, function: str, **fields: object) -> Op:
        return NativeOp(self._library, function, **fields)

    def _block_words(self, outer: int, inner: int) -> int:
        return -(-outer // self._per_word) * inner

    def _allocate(self, num_bytes: int) -> Tensor:
        """Zeroed words. Matrices lie one after another in huge pages, since a decode step streams through them all."""
        if len(self._arena) < max(num_bytes, 1):
            memory = reserve(max(num_bytes, _ARENA_BYTES))
            with suppress(OSError):  # Not every kernel has them.
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._arena = torch.frombuffer(memory, dtype=torch.uint8)
        taken, self._arena = self._arena[:num_bytes], self._arena[num_bytes:]
        self.weight_bytes += num_bytes
        return taken.view(torch.int32)


def _rows(tensor: Tensor) -> dict[str, object]:
    return {"data": tensor, "stride": tensor.stride(0)}


def _interleave(halves: Tensor, run: int) -> Tensor:
    """Alternate runs of rows from the first half and the second, each padded to whole runs."""
    pair = halves.unflatten(0, (2, len(halves) // 2))
    pair = functional.pad(pair, (0, 0, 0, -pair.shape[1] % run))
    return pair.unflatten(1, (pair.shape[1] // run, run)).transpose(0, 1).flatten(0, 2)
