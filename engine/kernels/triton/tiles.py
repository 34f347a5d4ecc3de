"""Tile sizes, which shrink to fit a GPU's shared memory. Those for 16-bit weights were tuned on an H200."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton


@dataclass(frozen=True)
class Gpu:
    shared_bytes: int
    """The shared memory that one program may use."""
    num_cores: int
    is_amd: bool = False
    has_fp8: bool = False
    """Whether it can convert and multiply e4m3. The FP8 of AMD's gfx942 is another format."""
    is_interpreter: bool = False
    """Triton's interpreter takes the same time for a program of any size, so it gets large tiles."""

    @classmethod
    def of(cls, device: torch.device) -> "Gpu":
        if device.type == "cpu":
            return cls(1 << 20, 2, is_interpreter=True)
        facts = triton.runtime.driver.active.utils.get_device_properties(device.index)
        is_amd = torch.version.hip is not None
        has_fp8 = not is_amd and torch.cuda.get_device_capability(device) >= (8, 9)
        return cls(facts["max_shared_mem"], facts["multiprocessor_count"], is_amd, has_fp8)


class MatmulTile(NamedTuple):
    rows: int
    columns: int
    """Columns of the weights. A gated matrix gives half as many outputs."""
    depth: int
    warps: int
    stages: int
    parts: int = 1
    """How many programs share the depth of one tile of outputs."""


class AttentionTile(NamedTuple):
    queries: int
    """Pairs of a token and a head."""
    keys: int
    warps: int
    stages: int


# The tiles for up to that many rows, widest first. The first that gives enough programs to fill the GPU is used.
_MATMUL_TILES = {
    16: [MatmulTile(16, 64, 256, 4, 3), MatmulTile(16, 32, 512, 4, 4), MatmulTile(16, 16, 512, 2, 4)],
    64: [MatmulTile(64, 128, 128, 4, 4), MatmulTile(64, 64, 128, 4, 5), MatmulTile(64, 32, 256, 4, 4)],
    256: [
        MatmulTile(128, 256, 64, 8, 4),
        MatmulTile(128, 128, 64, 8, 6),
        MatmulTile(64, 128, 128, 4, 4),
        MatmulTile(64, 64, 128, 4, 5),
    ],
    None: [MatmulTile(128, 256, 64, 8, 3), MatmulTile(128, 128, 64, 4, 3), MatmulTile(64, 64, 128, 4, 5)],
}
# Quantised weights are the left operand, so 64 columns keep them on the widest tensor core instructions.
_QUANTIZED_TILES = {
    16: [MatmulTile(16, 64, 128, 4, 4)],
    64: [MatmulTile(64, 64, 128, 4, 4)],
    None: [MatmulTile(128, 128, 128, 8, 3), MatmulTile(64, 64, 128, 4, 4)],
}
_FLOAT32_TILE = MatmulTile(32, 64, 32, 4, 2)  # fp32 does not use tensor cores, which would round the inputs.
_BUSY_SHARE = 0.7
_UNPACKERS_PER_CORE = 3  # While one program unpacks its weights, the others on that core keep memory busy.
_GROUP_BYTES = 5
_MIN_PART_DEPTH = 256
_MAX_PARTS = 16
_WIDE_HEAD = 256


def matmul_tile(
    gpu: Gpu, rows: int, columns: int, itemsize: int, group_size: int | None = None, depth_to_split: int = 0
) -> MatmulTile:
    """The widest tile that fills the GPU or, if none does, the one that comes nearest by splitting the depth.

    `itemsize` is that of the inputs. Only quantised weights have a `group_size`.
    """
    table = _QUANTIZED_TILES if group_size else _MATMUL_TILES
    tiles = next(tiles for limit, tiles in table.items() if limit is None or rows <= limit)
    splits: list[tuple[int, MatmulTile]] = []
    for tile in [_FLOAT32_TILE] if itemsize == 4 and not gpu.is_interpreter else tiles:
        tile = _fit(gpu, tile, itemsize, group_size)
        per_core = min(gpu.shared_bytes // _shared_bytes(tile, itemsize, group_size), _UNPACKERS_PER_CORE)
        wanted = gpu.num_cores * (per_core if group_size else 1)
        programs = max(triton.cdiv(rows, tile.rows) * triton.cdiv(columns, tile.columns), 1)
        if programs >= _BUSY_SHARE * wanted:
            return tile
        steps = max(triton.cdiv(depth_to_split, tile.depth), 1)
        parts = max(min(wanted // programs, depth_to_split // _MIN_PART_DEPTH, _MAX_PARTS), 1)
        parts = triton.cdiv(steps, triton.cdiv(steps, parts))  # So that no part is empty.
        splits.append((programs * parts, tile._replace(parts=parts)))
    return max(reversed(splits), key=lambda split: split[0])[1]


def _fit(gpu: Gpu, tile: MatmulTile, itemsize: int, group_size: int | None) -> MatmulTile:
    if gpu.is_amd:
        tile = tile._replace(stages=2)
    if group_size and tile.rows * tile.columns * 4 >= gpu.shared_bytes:  # The sums are transposed in shared memory.
        tile = tile._replace(rows=tile.rows // 2)
    # FP8 inputs have a scale for each step, so a quantised tile gives up more stages to keep its depth.
    min_stages = 2 if group_size else 3
    while _shared_bytes(tile, itemsize, group_size) > gpu.shared_bytes:
        has_spare_stage = tile.stages > min_stages
        tile = tile._replace(stages=tile.stages - 1) if has_spare_stage else tile._replace(depth=tile.depth // 2)
    return tile


def _shared_bytes(tile: MatmulTile, itemsize: int, group_size: int | None) -> int:
    if not group_size:
        return tile.stages * (tile.rows + tile.columns) * tile.depth * itemsize
    # A stage holds inputs, codes, and a scale and a zero for each run. One more set may pass through, unpacked.
    groups = tile.columns * tile.depth // math.gcd(group_size, tile.depth) * _GROUP_BYTES
    stage = (tile.rows * itemsize + tile.columns) * tile.depth + groups
    return tile.stages * stage + tile.columns * tile.depth * itemsize + groups


def attention_tile(gpu: Gpu, gqa_ratio: int, dimensions: int, itemsize: int, is_small: bool) -> AttentionTile:
    """A tile holds at least all the query heads of one KV head. A small tile is for a single token."""
    tile = AttentionTile(16, 64, 4, 3) if is_small else AttentionTile(64, 64, 4, 3)
    if itemsize == 4 and not gpu.is_interpreter:
        tile = AttentionTile(16, 32, 4, 2)
    if dimensions > _WIDE_HEAD and not gpu.is_interpreter:
        # Every tp gets the same keys to a tile, whatever its share of the heads, as exact results need.
        return AttentionTile(max(16 if is_small else 32, triton.next_power_of_2(gqa_ratio)), 16, 8, 1 + (itemsize < 4))
    tile = tile._replace(queries=max(tile.queries, triton.next_power_of_2(gqa_ratio)))
    if gpu.is_amd:
        tile = tile._replace(stages=1)
    while tile.keys > 16 and (tile.queries + 2 * tile.stages * tile.keys) * dimensions * itemsize > gpu.shared_bytes:
        tile = tile._replace(keys=tile.keys // 2)
    return tile
