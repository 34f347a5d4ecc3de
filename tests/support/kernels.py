"""Every kernel backend that this machine can run."""

from dataclasses import replace

from shardstep.engine.kernels.native.build import VARIANTS, build, runnable_variants
from shardstep.engine.kernels.native.kernels import NativeKernels
from shardstep.engine.kernels.native.library import load_library
from shardstep.engine.kernels.plain.kernels import PlainKernels

_RUNNABLE = runnable_variants()
# A variant that the CPU lacks still runs: built without its instructions, it keeps its vector width, its tiles, its
# packing and its bf16 dot products, which the compiler then spells out.
NATIVE = {
    variant.name if variant in _RUNNABLE else f"{variant.name}_emulated": (
        variant if variant in _RUNNABLE else replace(variant, features=_RUNNABLE[0].features)
    )
    for variant in VARIANTS
}
BACKENDS = [*NATIVE, "sdpa", "eager"]


def library_of(backend):
    return load_library(build(NATIVE[backend]))


def make_kernels(backend, dtype, num_threads=2):
    if backend not in NATIVE:
        return PlainKernels(dtype, use_sdpa=backend == "sdpa")
    library_of(backend).set_num_threads(num_threads)
    return NativeKernels(library_of(backend), dtype)
