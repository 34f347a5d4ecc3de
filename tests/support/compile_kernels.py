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
from shardstep.engine.kernels.interface import (
    AttentionLayer,
    CacheView,
    DeltaLayer,
    Latent,
    Norm,
    Router,
    Routes,
    SamplerBuffers,
    Sequences,
    StateView,
)
from shardstep.engine.kernels.quantized import NIBBLE_VALUES, Quantized
from shardstep.engine.kernels.triton.kernels import TritonKernels
from shardstep.engine.kernels.triton.tiles import Gpu
from shardstep.engine.spec.layers import DeltaNet, Experts, Rotary
from shardstep.engine.spec.model import Activation

TARGETS = {
    "sm80": (GPUTarget("cuda", 80, 32), Gpu(163 << 10, 108)),
    "sm90": (GPUTarget("cuda", 90, 32), Gpu(227 << 10, 132, has_fp8=True)),
    "sm100": (GPUTarget("cuda", 100, 32), Gpu(227 << 10, 148, has_fp8=True)),
    "gfx942": (GPUTarget("hip", "gfx942", 64), Gpu(64 << 10, 304, is_amd=True)),
}
ROWS, WIDE, DEPTH, SILU = 2048, 1 << 15, 512, Activation("silu")
PLAIN = AttentionLayer(8, 2, 128, 0.1, rotation=torch.empty(ROWS, 128))
HEAD_NORMS = (Norm(torch.empty(256), None, 1e-6, False),) * 2
FANCY = replace(PLAIN, head_size=256, window=99, soft_cap=50.0, sinks=torch.empty(8), query_key_norms=HEAD_NORMS)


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


def floats(*shape):
    return torch.empty(shape)


def ints(*shape):
    return torch.empty(shape, dtype=torch.int32)


def quantized(code, width, group_size, has_zeros=False, has_factors=False):
    codes = torch.empty(width, DEPTH // 2 if code in NIBBLE_VALUES else DEPTH, dtype=torch.uint8)
    scales = torch.empty(width, triton.cdiv(DEPTH, group_size))
    zeros = torch.empty_like(scales, dtype=torch.int8) if has_zeros else None
    return Quantized(code, codes, DEPTH, group_size, scales, zeros, floats(width) if has_factors else None)


class Launches:
    def __init__(self, gpu, dtype):
        self.dtype = getattr(torch, dtype)
        self.fast, self.exact, self.int8 = (
            TritonKernels(dtype, torch.device("cpu"), **options)
            for options in ({}, {"is_exact": True}, {"cache_dtype": "int8"})
        )
        self.fast.gpu = self.exact.gpu = self.int8.gpu = gpu
        self.hidden, self.routes = floats(ROWS, DEPTH), Routes(ints(ROWS, 2), floats(ROWS, 2))
        self.norm = Norm(floats(DEPTH), floats(DEPTH), 1e-5, True)

    def operands(self, *shape):
        return torch.empty(shape, dtype=self.dtype)

    def gated(self, kernels, weight, rows):
        out = self.operands(ROWS, len(weight) // 2)
        kernels.linear(self.hidden, kernels.pack(weight, is_gated=True), out, self.norm, SILU)(rows)

    def experts(self, weight, rows):
        matrices = [self.fast.pack(weight, floats(len(weight)), is_gated=True) for _ in range(2)]
        out = self.operands(ROWS, 2, len(weight) // 2)
        self.fast.expert_linear(self.hidden, matrices, self.routes, out, self.norm, SILU)(rows)

    def attention(self, kernels, layer, is_decode=False):
        pages = torch.empty(2, 2 * kernels.page_bytes(layer.head_size, 16), dtype=torch.uint8)
        cache = CacheView(pages, 16, ints(ROWS), ints(ROWS), ints(9), Sequences(ints(9), ints(1), 999, is_decode))
        qkv, out = (self.operands(ROWS, heads * layer.head_size) for heads in (12, 8))
        kernels.attention(qkv, layer, cache, out)(9)
        return cache

    def every_kernel(self):
        kernels, hidden, routes, update = self.fast, self.hidden, self.routes, self.operands(ROWS, DEPTH)
        narrow = kernels.pack(self.operands(DEPTH, DEPTH), floats(DEPTH))
        for rows in (1, 129):
            kernels.linear(self.operands(ROWS, DEPTH), narrow, hidden, accumulate=True)(rows)
        kernels.add_normalised(update, self.norm, range(DEPTH), hidden)(1)
        kernels.route(floats(ROWS, 8), Router(Experts(8, 2, 1, True)), routes)(1)
        self.experts(self.operands(WIDE, DEPTH), ROWS)
        kernels.mix_routes(self.operands(ROWS, 2, DEPTH), routes, update)(1)
        kernels.lookup(narrow, ints(ROWS), 0, hidden)(1)
        kernels.rotary(ints(ROWS), Rotary((1.0,) * 64), floats(ROWS, 128))(1)
        logits, draws = floats(1, 128256), torch.empty(1, 8, dtype=torch.float64)
        kernels.sample(SamplerBuffers(logits, logits, draws, ints(1), ints(1, 42)), 0)(1)
        _locate_keys(self.attention(kernels, PLAIN), 8)

    def every_mixer(self):
        """In the shapes of DeepSeek-V3 at tp=8, of Gemma 4's full layers, and of Qwen3.5."""
        kernels, hidden, sequences = self.fast, self.hidden, Sequences(ints(9), ints(1), 999, False)
        grouped = Router(Experts(256, 8, 1, True, True, 8, 4, 2.5), floats(256), floats(256))
        kernels.route(floats(ROWS, 256), grouped, Routes(ints(ROWS, 8), floats(ROWS, 8)))(1)
        kernels.multiply(hidden, hidden, 0.5, hidden, Activation("sigmoid"), accumulate=True)(1)
        kernels.sum_squares(hidden, floats(ROWS, 8))(1)
        kernels.normalise_share(hidden, floats(ROWS, 8), ints(8), DEPTH, self.norm)(1)
        latent = Latent(floats(ROWS, 576), Norm(floats(512), None, 1e-6, False))
        layer = AttentionLayer(16, 1, 576, 0.1, rotation=floats(ROWS, 64), latent=latent)
        cache = CacheView(torch.empty(2, 16 * 1152, dtype=torch.uint8), 16, ints(ROWS), ints(ROWS), ints(9), sequences)
        kernels.attention(self.operands(ROWS, 16 * 576), layer, cache, self.operands(ROWS, 16 * 512))(9)
        self.attention(kernels, AttentionLayer(8, 2, 512, 1.0, value_norm=latent.norm), is_decode=True)
        delta = DeltaLayer(DeltaNet(4, 2, 128, 128, 4), floats(4, 1024), floats(4), floats(4), latent.norm)
        state = StateView(floats(2, delta.state_bytes // 4), ints(ROWS), ints(ROWS), ints(ROWS), sequences)
        kernels.delta_net(self.operands(ROWS, 1536), floats(ROWS, 8), delta, state, self.operands(ROWS, 512))(9)

    def every_tile_and_format(self):
        # The widest tile of each kind is the one that needs the most shared memory.
        for rows in (1, 64, 256, ROWS):
            self.gated(self.exact, self.operands(WIDE, DEPTH), rows)
        self.gated(self.fast, self.operands(DEPTH, DEPTH), 64)
        self.gated(self.fast, quantized("e4m3", WIDE, 128), ROWS)
        self.gated(self.fast, quantized("e4m3", DEPTH, DEPTH), 1)
        self.gated(self.fast, quantized("int4", DEPTH, 32, has_zeros=True), 1)
        self.gated(self.exact, quantized("int8", WIDE, 1, has_zeros=True), ROWS)
        self.experts(quantized("e2m1", DEPTH, 16, has_factors=True), 1)
        self.fast.lookup(self.fast.pack(quantized("int4", 9, 32)), ints(ROWS), 0, self.hidden)(1)
        self.attention(self.exact, FANCY)
        self.attention(self.fast, FANCY, is_decode=True)
        self.attention(self.int8, PLAIN)


if __name__ == "__main__":
    target, gpu = TARGETS[sys.argv[1]]
    shared = compile_only(target)
    for dtype in ("bfloat16", "float16"):
        Launches(gpu, dtype).every_kernel()
    Launches(gpu, "bfloat16").every_tile_and_format()  # Both 16-bit types take the same tiles.
    Launches(gpu, "bfloat16").every_mixer()
    print(json.dumps({"limit": gpu.shared_bytes, "shared": shared}))
