"""The native kernels on quantised matrices, in every variant, against the dequantised values in float64."""

import itertools
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from shardstep.engine.kernels.interface import Norm, Routes
from shardstep.engine.kernels.quantized import NIBBLE_VALUES, Quantized
from shardstep.engine.spec.model import Activation
from support.kernels import NATIVE_FOR_QUANTIZED, make_kernels

pytestmark = pytest.mark.parametrize("backend", NATIVE_FOR_QUANTIZED)
every_dtype = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])

CODES = ["int8", "e4m3", "int4", "e2m1"]
SCALE_TYPES = [torch.float16, torch.bfloat16, torch.float32]


@pytest.fixture(autouse=True)
def seeded_on_one_torch_thread():
    """torch's threads would compete with the kernels' own, which makes these tests ten times slower."""
    torch.manual_seed(0)
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def random_matrix(code, width, depth, group_size, scale_type=torch.float16, has_extras=False):
    """Its codes and zeros take every value. The extras are factors and, for the integer codes, zeros."""
    codes = torch.randint(256, (width, -(-depth // 2) if code in NIBBLE_VALUES else depth), dtype=torch.uint8)
    if code == "e4m3":
        codes[codes & 127 == 127] = 0  # NaN
    shape = (width, -(-depth // group_size))
    zeros = torch.randint(-128, 128, shape, dtype=torch.int8) if has_extras and "int" in code else None
    scales = (torch.randn(shape) / (100 if zeros is not None or code not in NIBBLE_VALUES else 4)).to(scale_type)
    return Quantized(code, codes, depth, group_size, scales, zeros, torch.rand(width) if has_extras else None)


def take_columns(matrix, columns):
    parts = {name: getattr(matrix, name) for name in ("codes", "scales", "zeros", "factors")}
    return replace(matrix, **{name: part[columns] for name, part in parts.items() if part is not None})


def exact_inputs(rows, depth):
    """Inputs that neither int8 nor bf16 rounds: integers that reach 127, times a power of two for each 32."""
    x = torch.randint(-127, 128, (rows, depth)).float()
    x[:, ::16] = 127
    return x * (2.0 ** torch.randint(-9, -5, (rows, depth // 32 + 1))).repeat_interleave(32, dim=1)[:, :depth]


def assert_close(found, expected, tolerance=2e-6):
    """The tolerance is a share of the largest value."""
    largest = max(expected.abs().flatten().tolist(), default=0)
    torch.testing.assert_close(found.double(), expected, atol=tolerance * largest, rtol=0)


@every_dtype
@pytest.mark.parametrize("code", CODES)
def test_linear_takes_any_shape_groups_scales_and_zeros(backend, dtype, code):
    kernels = make_kernels(backend, dtype)
    groupings = [(1, 32), (45, 1), (45, 7), (33, 16), (70, 20), (200, 48), (96, 32), (333, 128), (301, 301), (90, 999)]
    sizes = itertools.cycle([(1, 131), (2, 1), (3, 64), (4, 17), (5, 330), (6, 65), (7, 0), (13, 70), (101, 131)])
    for (depth, group_size), has_extras, scale_type in itertools.product(groupings, [False, True], SCALE_TYPES[:2]):
        rows, width = next(sizes)
        matrix = random_matrix(
            code, width, depth, group_size, torch.float32 if rows % 3 == 0 else scale_type, has_extras
        )
        x, out = exact_inputs(rows, depth), torch.ones(rows + 1, width + 2)
        kernels.linear(x, kernels.pack(matrix), out[:, 1:-1], accumulate=True)(rows)
        assert_close(out, 1 + functional.pad(x.double() @ matrix.expand().double().T, (1, 1, 0, 1)))


def test_the_largest_codes_times_the_largest_inputs_do_not_saturate(backend):
    kernels, x, out = (
        make_kernels(backend, "bfloat16"),
        torch.tensor([[1.0], [-1.0]]).repeat(1, 64),
        torch.empty(2, 256),
    )
    for code in ["int8", "int4", "e2m1"]:
        matrix = random_matrix(code, 256, 64, 64)
        matrix.codes[:] = torch.arange(256)[:, None]
        kernels.linear(x, kernels.pack(matrix), out)(2)
        assert_close(out, x.double() @ matrix.expand().double().T)


def test_an_outlier_coarsens_only_its_own_block_and_a_nan_spoils_only_its_own_row(backend):
    kernels, matrix, out = make_kernels(backend, "bfloat16"), random_matrix("int8", 40, 256, 256), torch.empty(3, 40)
    x = torch.randn(3, 256)
    x[0, 5], x[0, 64:96], x[2, 77], matrix.codes[:, :32] = 1e6, 0, torch.nan, 0
    kernels.linear(x, kernels.pack(matrix), out)(3)
    assert_close(out[:2], x[:2].double() @ matrix.expand().double().T, 1e-2)
    assert out[2].isnan().all()


@every_dtype
def test_linear_fuses_norm_bias_activation_and_gate(backend, dtype):
    kernels, norm = make_kernels(backend, dtype), Norm(1 + 0.2 * torch.randn(77), None, 1e-5, False)
    for code, rows in itertools.product(CODES, [2, 9]):
        x, matrix, bias = 3 * torch.randn(rows, 77), random_matrix(code, 74, 77, 32, has_extras=True), torch.randn(74)
        out = torch.empty(rows, 37)
        kernels.linear(x, kernels.pack(matrix, bias, is_gated=True), out, norm, Activation("silu"))(rows)
        normalised = functional.rms_norm(x, [77], norm.weight, norm.epsilon).double()
        gate, gated = (normalised @ matrix.expand().double().T + bias).chunk(2, dim=1)
        assert_close(out, functional.silu(gate) * gated, 2e-6 if dtype == "float32" else 2e-2)


@every_dtype
@pytest.mark.parametrize("code", CODES)
def test_linear_gives_the_same_bits_for_any_rows_columns_and_threads(backend, dtype, code):
    x, norm = torch.randn(110, 411), Norm(torch.randn(411), torch.randn(411), 1e-5, True)
    matrix = random_matrix(code, 300, 411, 16 if code == "e2m1" else 160, has_extras=code != "int8")

    def run(rows, columns, num_threads):
        kernels, out = make_kernels(backend, dtype, num_threads), torch.empty(110, 300)[rows, columns]
        kernels.linear(x[rows], kernels.pack(take_columns(matrix, columns)), out, norm, Activation("silu"))(len(out))
        return out

    whole = run(slice(None), slice(None), 1)
    for count, num_threads in zip([1, 2, 3, 4, 5, 6, 13, 47], itertools.cycle([2, 5, 1]), strict=False):
        rows, columns = slice(3, 3 + count), slice(count, 300 - count)
        assert torch.equal(run(rows, columns, num_threads), whole[rows, columns])


@every_dtype
@pytest.mark.parametrize("code", [None, "int8", "int4"])
def test_a_matrix_that_is_taken_in_parts_or_in_turns_gives_the_same_bits(backend, dtype, code):
    """It is deep enough for several parts, and wide enough for several tasks of interleaved strips."""
    kernels, x = make_kernels(backend, dtype, 2), exact_inputs(200, 3301)
    weight = random_matrix(code, 1100, 3301, 96, has_extras=True) if code else torch.randn(1100, 3301).bfloat16()
    matrix, outs = kernels.pack(weight), [torch.empty(rows, 1100) for rows in (200, 1, 4, 5, 12, 13)]
    for out in outs:
        kernels.linear(x, matrix, out)(len(out))
        assert torch.equal(out, outs[0][: len(out)])
    assert_close(outs[-1], x[:13].double() @ (weight.expand() if code else weight).double().T, 1e-5)


def test_lookup_gives_the_stored_values_exactly(backend):
    kernels, ids = make_kernels(backend, "bfloat16"), torch.arange(99, 171, dtype=torch.int32)
    for code, group_size, scale_type in zip(CODES * 3, [32, 7, 100] * 4, SCALE_TYPES * 4, strict=True):
        table, out = random_matrix(code, 70, 75, group_size, scale_type, group_size < 100), torch.ones(72, 75)
        kernels.lookup(kernels.pack(table), ids, 100, out, 2.0, True)(72)
        assert torch.equal(out, 1 + functional.pad(2 * table.expand(), (0, 0, 1, 1)))


@every_dtype
def test_each_route_is_multiplied_by_its_own_expert(backend, dtype):
    kernels, x, out = make_kernels(backend, dtype), exact_inputs(23, 80), torch.empty(23, 2, 19)
    experts = [random_matrix(code, 19, 80, 32, has_extras=True) for code in CODES]
    routes = Routes(torch.rand(23, 4).topk(2).indices.int(), torch.empty(23, 2))
    kernels.expert_linear(x, [kernels.pack(expert) for expert in experts], routes, out)(23)
    chosen = torch.stack([expert.expand() for expert in experts]).double()[routes.experts]
    assert_close(out, torch.einsum("trab,tb->tra", chosen, x.double()))


def test_a_packed_matrix_takes_the_bytes_of_its_parts(backend):
    for code in CODES:
        kernels, matrix = make_kernels(backend, "bfloat16"), random_matrix(code, 128, 160, 64, has_extras=True)
        kernels.pack(matrix)
        parts = (matrix.codes, matrix.scales, matrix.zeros, matrix.factors)
        assert kernels.weight_bytes == sum(part.nbytes for part in parts if part is not None)
