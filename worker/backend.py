"""Choosing a rank's kernels. A backend is imported only when it is tried, because its packages may be missing."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from shardstep.engine.errors import EngineError
from shardstep.engine.kernels.flash.versions import FASTEST_FIRST, FLASH_2, AttentionNeeds, FlashVersion
from shardstep.engine.kernels.interface import Kernels
from shardstep.engine.kernels.plain.kernels import PlainKernels
from shardstep.engine.spec.layers import DeltaNet, LatentAttention
from shardstep.engine.spec.model import ModelSpec
from shardstep.engine.step.kernel_check import KernelCheck
from shardstep.engine.system.device import CPU
from shardstep.worker.config import GroupConfig

_FLASH = {version.name: version for version in FASTEST_FIRST}
_FLASH_2_CONTEXT = 8192


@dataclass(frozen=True)
class Backend:
    name: str
    kernels: Kernels[Any]
    is_exact: bool = False
    can_be_captured: bool = False
    passed_over: tuple[str, ...] = ()
    """Why `attention=auto` did not take each faster backend, in the order of `list_candidates`."""


def load_native_library() -> tuple[Any, str]:
    """Returns the fastest variant that compiles, and its name.

    Every CPU backend needs it for the shared-memory barrier.
    """
    from shardstep.engine.kernels.native.build import BuildError, build, runnable_variants
    from shardstep.engine.kernels.native.library import load_library

    for variant in runnable_variants():  # An old compiler may lack the newest instructions.
        try:
            return load_library(build(variant)), variant.name
        except (BuildError, OSError) as error:
            obstacle = str(error)
    raise EngineError(obstacle)


def choose_backend(
    config: GroupConfig, device: torch.device, num_threads: int, rank: int = 0, passed_over: tuple[str, ...] = ()
) -> Backend:
    """Returns the backend that was asked for or, with `auto`, the fastest one that gives right results here.

    `passed_over` has a reason for each of the first candidates, which are then not tried.
    """
    for name in list_candidates(config, device)[len(passed_over) :]:
        torch.set_num_threads(num_threads)
        try:
            backend = _load(name, config, device, num_threads)
            _check(backend, config, rank)
            return replace(backend, passed_over=passed_over)
        except Exception as error:  # Compilers and GPU libraries raise all kinds.
            passed_over += (f"{name} cannot be used: {_explain(error)}.",)
    raise EngineError(" ".join(passed_over))


def list_candidates(config: GroupConfig, device: torch.device) -> list[str]:
    """The backends to try, fastest first."""
    if config.attention != "auto":
        return [config.attention]
    return ["native", "sdpa"] if device == CPU else [*_FLASH, "triton", "sdpa"]


def _check(backend: Backend, config: GroupConfig, rank: int) -> None:
    """A model on transformers' modules is checked as a whole after it loads, since its heads are unknown before."""
    if isinstance(config.spec, ModelSpec):
        check = KernelCheck(backend.kernels, config.spec, config.dtype)
        check.run(config.tp, rank, config.page_size, config.cache_dtype)


def _explain(error: Exception) -> str:
    if isinstance(error, EngineError):
        return str(error)
    # A compiler's error begins with a listing of the source, and ends with the cause.
    text = " ".join(str(error).split()).rstrip(".")
    return f"it raised {type(error).__name__} ({text if len(text) <= 400 else f'{text[:200]} ... {text[-200:]}'})"


def _load(name: str, config: GroupConfig, device: torch.device, num_threads: int) -> Backend:
    if name == "native":
        return _native(config, device, num_threads)
    if name in _FLASH:
        return _flash(_FLASH[name], config, device)
    if name == "triton":
        return _triton(config, device)
    _refuse_exact(config)
    return Backend(name, PlainKernels(config.dtype, name == "sdpa", device, config.compile, config.cache_dtype))


def _native(config: GroupConfig, device: torch.device, num_threads: int) -> Backend:
    if device != CPU:
        raise EngineError("its kernels are for CPUs")
    if config.dtype == "float16":
        raise EngineError("it has no float16 (use bfloat16 or float32)")
    is_own_decoder = isinstance(config.spec, ModelSpec)
    if config.compile and is_own_decoder:
        raise EngineError("compile=True needs kernels that are written in torch")
    from shardstep.engine.kernels.native.kernels import NativeKernels

    library, variant = load_native_library()
    # Either torch or the native library gets the threads. With both, the idle ones would spin and take the cores.
    torch.set_num_threads(1 if is_own_decoder else num_threads)
    library.set_num_threads(num_threads if is_own_decoder else 1)
    return Backend(
        f"native ({variant})", NativeKernels(library, config.dtype, config.cache_dtype), is_exact=is_own_decoder
    )


def _triton(config: GroupConfig, device: torch.device) -> Backend:
    _check_triton(device)
    from shardstep.engine.kernels.triton.kernels import TritonKernels

    if device == CPU:
        _refuse_exact(config)
    kernels = TritonKernels(config.dtype, device, bool(config.exact), config.compile, config.cache_dtype)
    name = f"triton ({'interpreter' if device == CPU else torch.cuda.get_device_name(device)})"
    return Backend(name, kernels, bool(config.exact), can_be_captured=True)


def _flash(version: FlashVersion, config: GroupConfig, device: torch.device) -> Backend:
    _refuse_exact(config)
    _refuse_int8_cache(config)
    if isinstance(spec := config.spec, ModelSpec):
        specs = (spec, config.draft.spec) if config.draft else (spec,)
        for own, mixer in ((each, layer.mixer) for each in specs for layer in each.layers):
            if isinstance(mixer, LatentAttention):
                raise EngineError("it has no latent attention")
            if not isinstance(mixer, DeltaNet):
                needs = AttentionNeeds(config.dtype, mixer.head_size, own.names.sinks is not None, config.page_size)
                if obstacle := version.obstacle(needs):
                    raise EngineError(obstacle)
        if config.attention == "auto" and version is FLASH_2 and spec.max_positions > _FLASH_2_CONTEXT:
            raise EngineError("it splits a decode's keys by the model's longest context, which leaves the GPU idle")
    elif config.attention == "auto":
        raise EngineError("the model's heads are not known until it has loaded")
    package = version.load(*describe_gpu(device), may_fetch=config.attention == version.name)
    _check_triton(device)
    from shardstep.engine.kernels.flash.kernels import FlashKernels

    kernels = FlashKernels(version, package, config.dtype, device, config.compile)
    return Backend(version.name, kernels, can_be_captured=True)


def describe_gpu(device: torch.device) -> tuple[int, bool]:
    """Returns the GPU's major compute capability, and whether it is an AMD GPU."""
    if device == CPU:
        raise EngineError("it needs a GPU")
    return torch.cuda.get_device_capability(device)[0], torch.version.hip is not None


def _check_triton(device: torch.device) -> None:
    try:
        import triton
    except ImportError as error:
        raise EngineError(f"Triton cannot be imported ({error})") from error
    if device == CPU and not triton.knobs.runtime.interpret:
        raise EngineError("it needs a GPU, or TRITON_INTERPRET=1")
    if device != CPU and triton.knobs.runtime.interpret:
        raise EngineError("TRITON_INTERPRET=1 is for device=cpu")
    if device != CPU:
        generation, is_amd = describe_gpu(device)
        if generation < 8 and not is_amd:
            gpu = torch.cuda.get_device_name(device)
            raise EngineError(f"it needs compute capability 8 or later, with bfloat16, and the {gpu} has {generation}")
        try:
            triton.runtime.driver.active.get_current_target()
        except Exception as error:
            raise EngineError(f"Triton cannot build its driver, for which it needs a C compiler ({error})") from error


def _refuse_int8_cache(config: GroupConfig) -> None:
    if config.cache_dtype == "int8":
        raise EngineError("it has no cache_dtype=int8")


def _refuse_exact(config: GroupConfig) -> None:
    if config.exact:
        raise EngineError("exact=True cannot hold, since its order of summing changes with the batch")
