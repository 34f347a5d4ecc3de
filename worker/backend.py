"""Choosing a rank's kernels."""

from dataclasses import dataclass
from typing import Any

import torch

from shardstep.engine.errors import EngineError
from shardstep.engine.kernels.interface import Kernels
from shardstep.engine.kernels.native.build import BuildError, build, runnable_variants
from shardstep.engine.kernels.native.kernels import NativeKernels
from shardstep.engine.kernels.native.library import Library, load_library
from shardstep.engine.kernels.plain.kernels import PlainKernels
from shardstep.engine.model.spec import DType
from shardstep.worker.config import Attention


@dataclass(frozen=True)
class Backend:
    name: str
    kernels: Kernels[Any]
    library: Library | None
    """Plain kernels still use it, where it can be built, for the barrier in shared memory."""
    warning: str | None = None


def choose_backend(attention: Attention, dtype: DType, num_threads: int, is_foreign: bool) -> Backend:
    library, obstacle = None, None
    for variant in runnable_variants():  # An old compiler may lack the newest instructions.
        try:
            library, obstacle = load_library(build(variant)), None
            break
        except (BuildError, OSError) as error:
            obstacle = str(error)
    if dtype == "float16":
        obstacle = "they have no float16 (use bfloat16 or float32)"
    if attention in ("auto", "native") and library and not obstacle:
        # Only one of the two may have threads: the other's would spin beside them.
        torch.set_num_threads(num_threads if is_foreign else 1)
        library.set_num_threads(1 if is_foreign else num_threads)
        return Backend(f"native ({variant.name})", NativeKernels(library, dtype), library)
    if attention == "native":
        raise EngineError(f"The native kernels cannot be used: {obstacle}.")
    torch.set_num_threads(num_threads)
    if attention != "auto":
        return Backend(attention, PlainKernels(dtype, use_sdpa=attention == "sdpa"), library)
    warning = (
        f"The native kernels cannot be used: {obstacle}. Plain torch stands in, which is several times slower and "
        "does not give the same bits in every batch."
    )
    return Backend("sdpa", PlainKernels(dtype), library, warning)
