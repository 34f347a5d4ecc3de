"""Functions that several kernels call."""

import triton
import triton.language as tl

_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a @ b, with `a` rounded to the type of `b`. The sum runs in order of depth, whatever the tile's shape."""
    a = a.to(b.dtype)
    if _IS_INTERPRETED:  # The interpreter would multiply bfloat16 as integers.
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """A NaN stays a NaN, so that the sampler sees it and fails that request."""
    return tl.where(x < low, low, tl.where(x > high, high, x))


@triton.jit
def activate(x: tl.tensor, limit: tl.tensor, slope: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "silu":
        x = x * tl.sigmoid(x)
    elif KIND == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif KIND == "gelu_tanh":
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif KIND == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif KIND == "sigmoid":
        x = tl.sigmoid(x)
    elif KIND == "scaled":
        x = x * slope
    elif KIND == "soft_cap":
        x = limit * tanh(x / limit)
    elif KIND == "clamped_silu":
        x = tl.where(x > limit, limit, x)
        x = x * tl.sigmoid(slope * x)
    return x
