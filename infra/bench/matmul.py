"""Time the native matmuls of one layer of SmolLM2-1.7B's shape in each weight format, beside bf16 in the same run.

Several layers of random weights take turns, so that they come from memory and not from the CPU's caches.
"""

import argparse
import os
import statistics
import time

import torch

from shardstep.engine.kernels.interface import Norm, Op
from shardstep.engine.kernels.native.build import build, runnable_variants
from shardstep.engine.kernels.native.kernels import NativeKernels
from shardstep.engine.kernels.native.library import Library, NativeOp, load_library
from shardstep.engine.kernels.quantized import NIBBLE_VALUES, Code, Quantized
from shardstep.engine.spec.model import IDENTITY, Activation

HIDDEN, MLP = 2048, 8192
MATMULS = ((3 * HIDDEN, HIDDEN), (HIDDEN, HIDDEN), (2 * MLP, HIDDEN), (HIDDEN, MLP))
"""The width and depth of each matrix of a layer."""
FORMATS: dict[str, tuple[Code, int, bool]] = {
    "int8": ("int8", 128, False),
    "int4": ("int4", 32, False),
    "int4_zeros": ("int4", 32, True),
    "fp8": ("e4m3", 128, False),
    "mxfp4": ("e2m1", 32, False),
    "nvfp4": ("e2m1", 16, False),
}
"""Each one's code, its group size, and whether it has zeros."""


def random_weight(name: str, width: int, depth: int) -> torch.Tensor | Quantized:
    """Its columns repeat, which is quick to make and takes the kernels as long."""
    if name == "bf16":
        return torch.randn(64, depth).bfloat16().repeat(width // 64, 1)
    code, group_size, has_zeros = FORMATS[name]
    codes = torch.randint(127, (64, depth // 2 if code in NIBBLE_VALUES else depth), dtype=torch.uint8)
    scales = torch.full((width, depth // group_size), 0.01, dtype=torch.float16)
    zeros = torch.ones_like(scales, dtype=torch.int8) if has_zeros else None
    return Quantized(code, codes.repeat(width // 64, 1), depth, group_size, scales, zeros)


def bind_layers(library: Library, name: str, num_layers: int, max_rows: int) -> tuple[Op, int]:
    """The matmuls of all the layers as one op, and their bytes."""
    kernels, ops = NativeKernels(library, "bfloat16"), []
    weights = [random_weight(name, *shape) for shape in MATMULS]
    x, out, norm = torch.randn(max_rows, MLP), torch.zeros(max_rows, MLP), Norm(torch.ones(HIDDEN), None, 1e-5, False)
    for weight in weights * num_layers:
        is_gated, is_last = len(weight) == 2 * MLP, len(weight) == HIDDEN
        matrix, activation = kernels.pack(weight, is_gated=is_gated), Activation("silu") if is_gated else IDENTITY
        ops.append(kernels.linear(x, matrix, out, None if is_last else norm, activation, accumulate=is_last))
    return NativeOp.fuse(ops), kernels.weight_bytes


def seconds_of(op: Op, rows: int) -> float:
    began = time.perf_counter()
    op(rows)
    return time.perf_counter() - began


def main() -> None:
    variants = {variant.name: variant for variant in runnable_variants()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--variant", choices=variants, default=next(iter(variants)))
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 4, 8, 32, 64, 512])
    parser.add_argument("--layers", type=int, default=3)
    args = parser.parse_args()
    library = load_library(build(variants[args.variant]))
    library.set_num_threads(len(os.sched_getaffinity(0)))
    bound = {name: bind_layers(library, name, args.layers, max(args.rows)) for name in ("bf16", *args.formats)}
    print("ms a layer, and speed as a multiple of bf16's. The median of runs taken in turns.\n")
    print(f"| Rows | {' | '.join(bound)} |\n|{'---|' * (1 + len(bound))}")
    print(f"| MB a layer | {' | '.join(f'{size / args.layers / 1e6:.1f}' for _, size in bound.values())} |")
    for rows in args.rows:
        turns = [[seconds_of(op, rows) for op, _ in bound.values()] for _ in range(max(3, min(15, 320 // rows)))]
        times = [1000 * statistics.median(each) / args.layers for each in zip(*turns, strict=True)]
        print(f"| {rows} | {' | '.join(f'{each:.2f} ({times[0] / each:.2f})' for each in times)} |")


if __name__ == "__main__":
    main()
