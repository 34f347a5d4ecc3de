"""Quantising one rank's share of a matrix, a small block of columns at a time."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from shardstep.engine.formats.regroup import take_inputs
from shardstep.engine.kernels.quantized import Quantized
from shardstep.engine.quantize.rounding import find_int8_scales, round_to_codes, search_int4_scales
from shardstep.engine.quantize.saved_scales import Rectangle, SavedScales
from shardstep.engine.spec.matrices import MatrixShare
from shardstep.engine.spec.model import IntegerCode
from shardstep.engine.spec.precision import choose_group_size
from shardstep.engine.spec.sharding import shifted
from shardstep.engine.system import progress
from shardstep.engine.system.device import CPU

_CPU_BLOCK_WEIGHTS = 1 << 18  # A block stays in the CPU's caches through all the tries of a search.
_GPU_BLOCK_WEIGHTS = 1 << 24
_BLOCKS_OF_A_READ = 32  # The floats of one read are in memory together, and a whole table of them would be large.
_MAX_THREADS = 16  # More would only wait for the interpreter's lock.


class Quantizer:
    def __init__(self, device: torch.device = CPU, num_threads: int = 1, saved: SavedScales | None = None) -> None:
        self._device = device
        self._saved = saved or SavedScales()
        self._block_weights = _CPU_BLOCK_WEIGHTS if device == CPU else _GPU_BLOCK_WEIGHTS
        # torch may have the rank's threads already.
        self._num_threads = min(max(num_threads // torch.get_num_threads(), 1), _MAX_THREADS) if device == CPU else 1

    def quantize(self, share: MatrixShare, code: IntegerCode, read: Callable[[MatrixShare], Tensor]) -> Quantized:
        """`read` gives any share's floats. Groups are those of the whole matrix, so one that is cut is read whole."""
        size = choose_group_size(code, share)
        groups = range(share.inputs.start // size, -(-share.inputs.stop // size))
        inputs = range(groups.start * size, min(groups.stop * size, share.depth))
        codes = torch.empty(share.width, len(inputs) if code == "int8" else -(-len(inputs) // 2), dtype=torch.uint8)
        scales = torch.empty(share.width, len(groups), dtype=torch.bfloat16)
        most = max(_BLOCKS_OF_A_READ * self._block_weights // share.depth, 1)
        parts = [piece for part in share.parts for piece in part.cut(most)]
        widths = [len(part.columns) for part in parts]
        for part, its_codes, its_scales in zip(parts, codes.split(widths), scales.split(widths), strict=True):
            rectangle = Rectangle(f"{part.name}[{share.stack[0]}]" if share.stack else part.name, part.columns, groups)
            weights = read(replace(share, parts=(part,), inputs=inputs))
            if weights.numel():
                its_scales.copy_(self._fill_codes(weights, code, size, rectangle, its_codes))
        return take_inputs(Quantized(code, codes, len(inputs), size, scales), shifted(share.inputs, -inputs.start))

    def _fill_codes(self, weights: Tensor, code: IntegerCode, size: int, rectangle: Rectangle, codes: Tensor) -> Tensor:
        """Returns the scales of the groups of that size. Only those of int4 take long enough to be worth saving."""
        num_columns = max(self._block_weights // weights.shape[1], 1)
        saved = self._saved if code == "int4" else SavedScales()
        find_scales = search_int4_scales if code == "int4" else find_int8_scales
        scales, is_found = saved.find(rectangle)

        def fill(start: int) -> None:
            columns = slice(start, start + num_columns)
            block = weights[columns].to(self._device).contiguous().float()
            padding = -block.shape[1] % size
            groups = (functional.pad(block, (0, padding)) if padding else block).reshape(-1, size)
            if not is_found[columns].all():
                scales[columns] = find_scales(groups).view(len(block), -1)
            rounded = round_to_codes(groups, scales[columns].flatten().to(self._device), code)
            codes[columns] = rounded.reshape(len(block), -1)[:, : codes.shape[1]]
            progress.tick()

        starts = range(0, len(weights), num_columns)
        with ThreadPoolExecutor(self._num_threads) as threads:
            list(threads.map(fill, starts) if min(self._num_threads, len(starts)) > 1 else map(fill, starts))
        if not is_found.all():
            saved.add(rectangle, scales)
        return scales
