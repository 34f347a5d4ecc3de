"""Tile sizes. They were tuned on an H200, and shrink to fit a GPU with less shared memory."""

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
    is_interpreter: bool = False
    """Triton's interpreter takes the same time for a program of any size, so it gets large tiles."""

    @classmethod
    def of(cls, device: torch.device) -> "Gpu":
        if device.type == "cpu":
            return cls(1 << 20, 2, is_interpreter=True)
        facts = triton.runtime.driver.active.utils.get_device_properties(device.index)
        return cls(facts["max_shared_mem"], facts["multiprocessor_count"], torch.version.hip is not None)


class MatmulTile(NamedTuple):
    rows: int
    columns: int
    """Columns of the weights. A gated matrix gives half as many outputs."""
    depth: int
    warps: int
    stages: int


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
_FLOAT32_TILE = MatmulTile(32, 64, 32, 4, 2)  # fp32 does not use tensor cores, which would round the inputs.
_BUSY_SHARE = 0.7


def matmul_tile(gpu: Gpu, rows: int, columns: int, itemsize: int) -> MatmulTile:
    if itemsize == 4 and not gpu.is_interpreter:
        return _FLOAT32_TILE
    for tile in next(tiles for limit, tiles in _MATMUL_TILES.items() if limit is None or rows <= limit):
        if -(-rows // tile.rows) * -(-columns // tile.columns) >= _BUSY_SHARE * gpu.num_cores:
            break
    if gpu.is_amd:
        tile = tile._replace(stages=2)
    while tile.stages * (tile.rows + tile.columns) * tile.depth * itemsize > gpu.shared_bytes:
        tile = tile._replace(stages=tile.stages - 1) if tile.stages > 3 else tile._replace(depth=tile.depth // 2)
    return tile


def attention_tile(gpu: Gpu, gqa_ratio: int, dimensions: int, itemsize: int, is_small: bool) -> AttentionTile:
    """A tile holds at least all the query heads of one KV head. A small tile is for a single token."""
    tile = AttentionTile(16, 64, 4, 3) if is_small else AttentionTile(64, 64, 4, 3)
    if itemsize == 4 and not gpu.is_interpreter:
        tile = AttentionTile(16, 32, 4, 2)
    tile = tile._replace(queries=max(tile.queries, triton.next_power_of_2(gqa_ratio)))
    if gpu.is_amd:
        tile = tile._replace(stages=1)
    while tile.keys > 16 and (tile.queries + 2 * tile.stages * tile.keys) * dimensions * itemsize > gpu.shared_bytes:
        tile = tile._replace(keys=tile.keys // 2)
    return tile
