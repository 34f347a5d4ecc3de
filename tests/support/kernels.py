"""Every kernel backend that this machine can run."""

from contextlib import suppress
from dataclasses import replace

import pytest

from shardstep.engine.errors import EngineError
from shardstep.engine.kernels.flash.kernels import FlashKernels
from shardstep.engine.kernels.flash.versions import FASTEST_FIRST
from shardstep.engine.kernels.native.build import VARIANTS, build, runnable_variants
from shardstep.engine.kernels.plain.kernels import PlainKernels
from shardstep.engine.kernels.triton.kernels import TritonKernels
from shardstep.worker.backend import describe_gpu
from support.flash import STAND_INS
from support.gpu import DEVICE

_RUNNABLE = runnable_variants()
# Each of these differs from the variant after it only in one instruction, which only quantised matmuls use.
_BYTE_DOT_VARIANTS = ("avx512_vnni", "avx_vnni", "arm_dotprod")
# A variant that the CPU lacks still runs: built without its instructions, it keeps its vector width, its tiles, its
# packing and its bf16 dot products, which the compiler then spells out.
NATIVE = {
    variant.name if variant in _RUNNABLE else f"{variant.name}_emulated": (
        variant if variant in _RUNNABLE else replace(variant, features=_RUNNABLE[0].features)
    )
    for variant in VARIANTS
    if variant.name not in _BYTE_DOT_VARIANTS
}
NATIVE_FOR_QUANTIZED = NATIVE | {variant.name: variant for variant in _RUNNABLE}
FLASH = {version.name: version for version in FASTEST_FIRST}
GPU_PATH = ["triton", "triton_exact", *FLASH]
BACKENDS = [*NATIVE, "sdpa", "eager", "triton"]


def marked(backend, *rest):
    return pytest.param(backend, *rest, marks=[pytest.mark.gpu] if backend in GPU_PATH else [])


def make_kernels(backend, dtype, num_threads=2, cache_dtype="auto"):
    if backend in FLASH:
        return FlashKernels(FLASH[backend], flash_package(FLASH[backend]), dtype, DEVICE)
    if backend in GPU_PATH:
        return TritonKernels(dtype, DEVICE, is_exact=backend == "triton_exact", cache_dtype=cache_dtype)
    if backend not in NATIVE_FOR_QUANTIZED:
        return PlainKernels(dtype, use_sdpa=backend == "sdpa", cache_dtype=cache_dtype)
    from shardstep.engine.kernels.native.kernels import NativeKernels  # The GPU tests must run without cffi.
    from shardstep.engine.kernels.native.library import load_library

    library = load_library(build(NATIVE_FOR_QUANTIZED[backend]))
    library.set_num_threads(num_threads)
    return NativeKernels(library, dtype, cache_dtype)


def flash_package(version):
    """The real one where it can run."""
    with suppress(EngineError):
        return version.load(*describe_gpu(DEVICE))
    return STAND_INS[version.module]
