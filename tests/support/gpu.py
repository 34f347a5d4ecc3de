"""Where the GPU path runs in the tests: on a GPU if there is one, else on the CPU with stand-ins."""

import threading
from contextlib import contextmanager
from dataclasses import replace

import numpy
import pytest
import torch
import triton.language as tl
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, TensorHandle, interpreter_builder
from triton.runtime.jit import JITFunction

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")

_HOST_READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__", "__array__"}
_SIZED_BY_VALUES = ("_local_scalar_dense", "nonzero", "masked_select", "unique", "repeat_interleave", "equal")
_recording = threading.local()
_patched = {}
_interpreter_lock = threading.Lock()  # It keeps its state in globals, and here the ranks share a process.


class HostRead(AssertionError):
    pass


def record(run):
    """Stands in for a CUDA graph: a replay repeats the tensor ops and kernel launches, and none of the Python."""
    calls = []
    with _recording_into(calls), _RefuseHostReads(), _RecordOps(calls):
        run()

    def replay():
        for function, args, named, results in calls:
            for old, new in zip(results, _tensors(function(*args, **named)), strict=False):
                old.copy_(new)

    return replay


def as_one_kernel(function):
    """It may read values, as a kernel does, and a recording holds the whole call."""

    def call(*args, **named):
        calls = getattr(_recording, "calls", None)
        if calls is None:
            return function(*args, **named)
        with _recording_into(None), _disable_current_modes(), torch._C.DisableTorchFunction():
            result = function(*args, **named)
        calls.append((function, args, named, _tensors(result)))
        return result

    return call


@contextmanager
def _recording_into(calls):
    before, _recording.calls = getattr(_recording, "calls", None), calls
    try:
        yield
    finally:
        _recording.calls = before


def _tensors(result):
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]


class _RefuseHostReads(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in _HOST_READS:
            raise HostRead(function.__name__)
        return function(*args, **kwargs or {})


class _RecordOps(TorchDispatchMode):
    def __init__(self, calls):
        super().__init__()
        self._calls = calls

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.name().removeprefix("aten::")
        has_mask = name.startswith("index") and any(tensor.dtype == torch.bool for tensor in _tensors(args[1:]))
        if has_mask or name.startswith("lift_fresh") or any(part in name for part in _SIZED_BY_VALUES):
            raise HostRead(name)
        result = op(*args, **kwargs or {})
        if not op.is_view and "empty" not in name:
            self._calls.append((op, args, kwargs or {}, [] if op._schema.is_mutable else _tensors(result)))
        return result


def _interpret(*args, _run=InterpretedFunction.run, **named):
    with _interpreter_lock:
        _patched.clear()
        return _run(*args, **named)


def _patch_once_a_launch(function, _patch=interpreter._patch_lang):
    """The interpreter would patch the language anew at each call from one kernel to another."""
    if function.__module__ not in _patched:
        _patched[function.__module__] = _patch(function)
    return _patched[function.__module__]


def imitate_tensor_cores(monkeypatch):
    """Makes the interpreter add up a dot product as a GPU does, 16 terms at a time, and round to e4m3 correctly."""

    def widen(x):
        is_fp8 = x.dtype == tl.float8e4nv
        return torch.tensor(x.data).view(torch.float8_e4m3fn).double().numpy() if is_fp8 else x.data.astype(float)

    def dot(a, b, start, *_):
        a, b, total = widen(a), widen(b), start.data
        for first in range(0, len(b), 16):
            total = (total + a[:, first : first + 16] @ b[first : first + 16]).astype(numpy.float32)
        return TensorHandle(total, tl.float32)

    def convert(x, target, rounding, _convert=interpreter_builder.create_fp_to_fp):
        if target.scalar == tl.float8e4nv:
            return TensorHandle(torch.tensor(x.data).to(torch.float8_e4m3fn).view(torch.uint8).numpy(), target.scalar)
        return _convert(x, target, rounding)

    monkeypatch.setattr(interpreter_builder, "create_dot", dot)
    monkeypatch.setattr(interpreter_builder, "create_fp_to_fp", convert)


InterpretedFunction.run = as_one_kernel(_interpret)
if HAS_GPU:
    JITFunction.run = as_one_kernel(JITFunction.run)
interpreter._patch_lang = _patch_once_a_launch
# A third of its time would go to checks for overflow, whose results it ignores.
interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)
