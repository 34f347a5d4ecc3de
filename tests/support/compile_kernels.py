"""Compile every Triton kernel for a GPU that is not there: `compile_kernels.py TARGET`.

It launches each op as a model would, with a driver that only compiles, and prints the shared memory of each kernel.
"""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from shardstep.engine.kernels.flash.kernels import _locate_keys
from shardstep.engine.kernels.interface import AttentionLayer, CacheView, Norm, Routes, SamplerBuffers, Sequences
from shardstep.engine.kernels.triton.kernels import TritonKernels
from shardstep.engine.kernels.triton.tiles import Gpu
from shardstep.engine.spec.model import Activation, Rotary

TARGETS = {
    "sm80": (GPUTarget("cuda", 80, 32), Gpu(163 << 10, 108)),
    "sm90": (GPUTarget("cuda", 90, 32), Gpu(227 << 10, 132)),
    "gfx942": (GPUTarget("hip", "gfx942", 64), Gpu(64 << 10, 304, is_amd=True)),
}


def compile_only(target):
    """From now on a launch only compiles. Returns the most shared memory that each kernel has asked for."""
    driver = {"get_current_device": lambda: 0, "get_current_stream": lambda _: 0, "get_current_target": lambda: target}
    triton.runtime.driver.set_active(SimpleNamespace(**driver))
    shared, run = {}, JITFunction.run

    def compile_kernel(kernel, *args, warmup, **named):
        compiled = run(kernel, *args, warmup=True, **named)
        shared[kernel.__name__] = max(shared.get(kernel.__name__, 0), compiled.metadata.shared)

    JITFunction.run = compile_kernel
    return shared


def launch_all(gpu, dtype):
    def floats(*shape):
        return torch.empty(shape)

    def ints(*shape):
        return torch.empty(shape, dtype=torch.int32)

    def operands(*shape):
        return torch.empty(shape, dtype=getattr(torch, dtype))

    kernels, exact = (TritonKernels(dtype, torch.device("cpu"), is_exact) for is_exact in (False, True))
    kernels.gpu = exact.gpu = gpu
    rows, norm, silu = 2048, Norm(floats(512), floats(512), 1e-5, True), Activation("silu")
    hidden, routes = floats(rows, 512), Routes(ints(rows, 2), floats(rows, 2))
    wide, narrow = kernels.pack(operands(1 << 15, 512), is_gated=True), kernels.pack(operands(512, 512), floats(512))
    # The widest tile of each kind is the one that needs the most shared memory.
    for count in (1, 64, 256, rows):
        exact.linear(hidden, wide, operands(rows, 1 << 14), norm, silu)(count)
    for count in (1, 64, 129):
        kernels.linear(operands(rows, 512), narrow, hidden, accumulate=True)(count)
    kernels.route(floats(rows, 8), routes, True)(1)
    kernels.expert_linear(hidden, [wide] * 2, routes, operands(rows, 2, 1 << 14), norm, silu)(rows)
    kernels.mix_routes(floats(rows, 2, 512), routes, hidden)(1)
    kernels.lookup(narrow, ints(rows), 0, hidden)(1)
    kernels.rotary(ints(rows), Rotary((1.0,) * 64), floats(rows, 128))(1)
    logits = floats(1, 128256)
    kernels.sample(SamplerBuffers(logits, logits, torch.empty(1, 8, dtype=torch.float64), ints(1), ints(1, 42)), 0)(1)
    plain, head_norm = AttentionLayer(8, 2, 128, 0.1, rotation=floats(rows, 128)), Norm(floats(256), None, 1e-6, False)
    fancy = replace(plain, head_size=256, window=99, soft_cap=50.0, sinks=floats(8), query_key_norms=(head_norm,) * 2)
    for layer in (plain, fancy):
        pages = torch.empty(2, 2 * kernels.page_bytes(layer.head_size, 16), dtype=torch.uint8)
        cache = CacheView(pages, 16, ints(rows), ints(rows), ints(9), Sequences(ints(9), ints(1), 999, False))
        kernels.attention(operands(rows, 12 * layer.head_size), layer, cache, operands(rows, 8 * layer.head_size))(9)
    exact.attention(operands(rows, 12 * 256), fancy, cache, operands(rows, 8 * 256))(9)
    _locate_keys(cache, 8)


if __name__ == "__main__":
    target, gpu = TARGETS[sys.argv[1]]
    shared = compile_only(target)
    for dtype in ("bfloat16", "float16"):
        launch_all(gpu, dtype)
    print(json.dumps({"limit": gpu.shared_bytes, "shared": shared}))
