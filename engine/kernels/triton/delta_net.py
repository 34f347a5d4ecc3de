"""Gated DeltaNet. A program takes one value head of one sequence through the step's tokens, one at a time.

It keeps the head's matrix and the convolution's recent inputs in registers. A prompt and a decode run the very same
loop, so results do not depend on how a prompt is cut into steps. `StateView` gives the layout of a state.
"""

import triton
import triton.language as tl
from torch import Tensor

from shardstep.engine.kernels.interface import DeltaLayer, StateView

_FLOATS_PER_WARP = 2048


def run_delta_net(inputs: Tensor, rates: Tensor, layer: DeltaLayer, state: StateView, out: Tensor) -> None:
    shape, sequences = layer.shape, state.sequences
    keys, values = triton.next_power_of_2(shape.key_size), triton.next_power_of_2(shape.value_size)
    _run_head[min(len(inputs), len(sequences.starts) - 1), shape.num_value_heads](
        inputs, rates, out, state.states, layer.convolution, layer.decay_scales, layer.decay_biases, layer.norm.weight,
        state.positions, state.sources, state.targets, sequences.starts, sequences.count, shape.num_key_heads,
        inputs.stride(0), rates.stride(0), out.stride(0), state.states.stride(0), layer.convolution.stride(0),
        float(layer.norm.epsilon), KEY=shape.key_size, VALUE=shape.value_size, WIDTH=shape.convolution_width,
        KEYS=keys, VALUES=values, TAPS=triton.next_power_of_2(shape.convolution_width),
        num_warps=min(max(keys * values // _FLOATS_PER_WARP, 1), 8), enable_fp_fusion=False,
    )  # fmt: skip


@triton.jit
def _convolve(
    recent: tl.tensor, inputs: tl.tensor, weights: tl.tensor, is_newest: tl.tensor, is_tap: tl.tensor,
    SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Returns `recent` with the newest inputs in their place, and the activated convolution of those channels."""
    channels = tl.arange(0, BLOCK)[None, :]
    recent = tl.where(is_newest, tl.load(inputs + channels, channels < SIZE, 0.0).to(tl.float32), recent)
    total = tl.sum(recent * tl.load(weights + channels, is_tap & (channels < SIZE), 0.0), 0)
    return recent, total * tl.sigmoid(total)


@triton.jit(do_not_specialize=["num_key_heads"])
def _run_head(
    inputs: tl.tensor, rates: tl.tensor, out: tl.tensor, states: tl.tensor, convolution: tl.tensor,
    decay_scales: tl.tensor, decay_biases: tl.tensor, norm_weight: tl.tensor, positions: tl.tensor, sources: tl.tensor,
    targets: tl.tensor, starts: tl.tensor, count: tl.tensor, num_key_heads: tl.tensor, inputs_stride: tl.tensor,
    rates_stride: tl.tensor, out_stride: tl.tensor, slot_stride: tl.tensor, tap_stride: tl.tensor, epsilon: tl.tensor,
    KEY: tl.constexpr, VALUE: tl.constexpr, WIDTH: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
    TAPS: tl.constexpr,
) -> None:  # fmt: skip
    sequence, head, num_heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    if sequence >= tl.load(count):
        return
    keys, values, places = tl.arange(0, KEYS), tl.arange(0, VALUES), tl.arange(0, TAPS)[:, None]
    is_value, is_tap = values < VALUE, places < WIDTH
    # Offsets in a slot, and what exists of each part.
    own = head * (KEY * VALUE + WIDTH * (2 * KEY + VALUE))
    of_matrix, in_matrix = own + keys[:, None] * VALUE + values[None, :], (keys < KEY)[:, None] & is_value[None, :]
    of_recent = own + KEY * VALUE + places * (2 * KEY + VALUE)
    of_q, of_v = of_recent + keys[None, :], of_recent + 2 * KEY + values[None, :]
    in_keys, in_values = is_tap & (keys < KEY)[None, :], is_tap & is_value[None, :]
    # Columns of the inputs.
    q_column = head // (num_heads // num_key_heads) * KEY
    k_column, v_column = q_column + num_key_heads * KEY, 2 * num_key_heads * KEY + head * VALUE

    first = tl.load(starts + sequence)
    source = tl.load(sources + first).to(tl.int64)
    slot, exists = states + source * slot_stride, source >= 0
    matrix = tl.load(slot + of_matrix, in_matrix & exists, 0.0)
    recent_q, recent_k = tl.load(slot + of_q, in_keys & exists, 0.0), tl.load(slot + of_q + KEY, in_keys & exists, 0.0)
    recent_v = tl.load(slot + of_v, in_values & exists, 0.0)
    tl.debug_barrier()  # The source may be a target too, and several threads may have loaded the same entry.
    decay_scale, decay_bias = tl.load(decay_scales + head), tl.load(decay_biases + head)
    weight = tl.load(norm_weight + values, is_value, 0.0)
    for index in range(first, tl.load(starts + sequence + 1)):
        row, newest = tl.cast(index, tl.int64), tl.load(positions + index) % WIDTH
        token, taps = inputs + row * inputs_stride, convolution + (places + WIDTH - 1 - newest) % WIDTH * tap_stride
        recent_q, q = _convolve(recent_q, token + q_column, taps + q_column, places == newest, is_tap, KEY, KEYS)
        recent_k, k = _convolve(recent_k, token + k_column, taps + k_column, places == newest, is_tap, KEY, KEYS)
        recent_v, v = _convolve(recent_v, token + v_column, taps + v_column, places == newest, is_tap, VALUE, VALUES)
        q, k = q * (tl.rsqrt(tl.sum(q * q) + 1e-6) * KEY**-0.5), k * tl.rsqrt(tl.sum(k * k) + 1e-6)
        strength = tl.sigmoid(tl.load(rates + row * rates_stride + head))
        rate = tl.load(rates + row * rates_stride + num_heads + head) + decay_bias
        # Softplus. For a very low rate, 1 + e would round e away.
        e = tl.exp(-tl.abs(rate))
        softplus = tl.maximum(rate, 0.0) + tl.where(e < 4e-3, e * (1 - e * (0.5 - e / 3)), tl.log(1 + e))
        matrix *= tl.exp(-decay_scale * softplus)
        matrix += k[:, None] * ((v - tl.sum(matrix * k[:, None], 0)) * strength)[None, :]
        output = tl.sum(matrix * q[:, None], 0)
        gate = tl.load(token + v_column + num_heads * VALUE + values, is_value, 0.0).to(tl.float32)
        output *= tl.rsqrt(tl.sum(output * output) / VALUE + epsilon) * weight * gate * tl.sigmoid(gate)
        tl.store(out + row * out_stride + head * VALUE + values, output, is_value)
        target = tl.load(targets + row).to(tl.int64)
        if target >= 0:
            slot = states + target * slot_stride
            tl.store(slot + of_matrix, matrix, in_matrix)
            tl.store(slot + of_q, recent_q, in_keys)
            tl.store(slot + of_q + KEY, recent_k, in_keys)
            tl.store(slot + of_v, recent_v, in_values)
