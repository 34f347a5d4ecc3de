"""What the Triton kernels do beyond the contract: splitting work, stacking experts, and unpacking quantised weights."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

from shardstep.engine.kernels.interface import AttentionLayer, CacheView, Norm, Routes, Sequences
from shardstep.engine.kernels.quantized import NIBBLE_VALUES, Quantized
from shardstep.engine.kernels.triton import attention
from shardstep.engine.kernels.triton.kernels import TritonKernels
from shardstep.engine.kernels.triton.tiles import Gpu, matmul_tile
from shardstep.engine.spec.model import Activation
from shardstep.worker import backend
from support.gpu import DEVICE, HAS_GPU, imitate_tensor_cores, record
from support.models import random_ids
from support.quantised import CASES, CHECKPOINTS, PROMPT
from support.ranks import running_group

pytestmark = pytest.mark.gpu

SILU = Activation("silu")
H100 = Gpu(227 << 10, 132, has_fp8=True)


@pytest.fixture
def on_device(monkeypatch):
    torch.manual_seed(0)
    imitate_tensor_cores(monkeypatch)
    with DEVICE:
        yield


def make(dtype="float32", has_fp8=False, **options):
    """In the interpreter, it is for a GPU that is large enough for small shapes to be split."""
    kernels = TritonKernels(dtype, DEVICE, **options)
    if not HAS_GPU:
        kernels.gpu = replace(kernels.gpu, num_cores=4, has_fp8=has_fp8)
    return kernels


def random_quantized(code, width, depth, group_size, has_zeros=False, has_factors=False):
    codes = torch.randint(256, (width, (depth + 1) // 2 if code in NIBBLE_VALUES else depth), dtype=torch.uint8)
    if code == "e4m3":
        codes[codes & 127 == 127] = 0  # That code is NaN.
    groups, size = (width, -(-depth // group_size)), 100 if code in ("int8", "e4m3") else 4
    scales = ((0.5 + torch.rand(groups)) / size / depth**0.5).to(torch.bfloat16 if code == "e2m1" else torch.float32)
    zeros = torch.randint(-size, size, groups, dtype=torch.int8) if has_zeros else None
    return Quantized(code, codes, depth, group_size, scales, zeros, 0.5 + torch.rand(width) if has_factors else None)


def gated(x, weight, bias=0):
    values = weight.expand() if isinstance(weight, Quantized) else weight
    gate, rest = (x.double() @ values.double().T + bias).chunk(2, -1)
    return functional.silu(gate) * rest


def assert_close(found, expected, tolerance=2e-5):
    torch.testing.assert_close(found.double(), expected.double(), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("group_size", [None, 32])
@pytest.mark.parametrize("rows", [1, 16, 64])
@pytest.mark.parametrize(("hidden", "qkv", "mlp"), [(4096, 768, 1792), (8192, 1280, 3584)], ids=["8B", "70B"])
def test_every_matmul_of_a_decode_at_tp_8_fills_an_h100(hidden, qkv, mlp, rows, group_size):
    for columns, depth in [(qkv, hidden), (hidden, hidden // 8), (2 * mlp, hidden), (hidden, mlp)]:
        tile = matmul_tile(H100, rows, columns, 2, group_size, depth_to_split=depth)
        assert columns // tile.columns * tile.parts >= 0.7 * H100.num_cores


@pytest.mark.parametrize("code", [None, "int4"])
def test_a_split_depth_keeps_the_bias_the_gate_and_the_residual(on_device, code):
    kernels, x, bias, out = make(), torch.randn(3, 1100), torch.randn(22), torch.ones(4, 13)
    weight = random_quantized(code, 22, 1100, 32) if code else torch.randn(22, 1100) / 33
    assert matmul_tile(kernels.gpu, 3, 22, 4, 32 if code else None, depth_to_split=1100).parts > 1
    record(lambda: kernels.linear(x, kernels.pack(weight, bias, True), out[:, 1:-1], None, SILU, True)(3))()
    assert_close(out, 1 + 2 * functional.pad(gated(x, weight, bias), (1, 1, 0, 1)))


def test_updates_to_the_residual_stream_may_be_in_16_bits(on_device):
    kernels, weights = make("float16"), (torch.randn(3, 24, 600) / 25).half()
    x, matrices = torch.randn(5, 2, 600).half(), [kernels.pack(weight) for weight in weights]
    routes = Routes(torch.rand(5, 3).topk(2).indices.int(), torch.rand(5, 2))
    products, update, hidden = torch.empty(5, 2, 24).half(), torch.empty(5, 24).half(), torch.ones(5, 24)
    kernels.linear(x[:, 0], matrices[0], update)(5)
    kernels.expert_linear(x, matrices, routes, products)(5)
    kernels.mix_routes(products, routes, update)(5)
    kernels.add_normalised(update, Norm(torch.ones(24), None, 1e-5, False), range(24), hidden)(5)
    mixed = torch.einsum("tr,trab,trb->ta", routes.weights.double(), weights.double()[routes.experts], x.double())
    expected = x[:, 0].double() @ weights[0].double().T + mixed
    assert_close(update, expected, 4e-3)
    assert_close(hidden, 1 + functional.rms_norm(expected, (24,), eps=1e-5), 4e-3)


FORMATS = [
    ("int8", 301, 999, True, False),
    ("int8", 256, 32, False, False),
    ("e4m3", 300, 128, False, False),
    ("e4m3", 70, 70, False, True),
    ("int4", 301, 48, True, False),
    ("int4", 33, 1, False, False),
    ("int4", 600, 256, True, True),
    ("e2m1", 144, 16, False, True),
    ("e2m1", 1101, 7, False, False),
]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float16", 5e-3)])
@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_quantised_weights_are_multiplied_and_looked_up_by_their_values(on_device, form, dtype, tolerance):
    kernels, weight, bias = make(dtype, compiles=True), random_quantized(form[0], 74, *form[1:]), torch.randn(74)
    x, matrix = torch.randn(70, weight.depth), kernels.pack(weight)
    assert kernels.weight_bytes == weight.nbytes
    wide, thin, rows = torch.empty(70, 74), torch.empty(2, 37), torch.ones(3, weight.depth)
    kernels.linear(x, matrix, wide)(70)
    kernels.linear(x, kernels.pack(weight, bias, True), thin, activation=SILU)(2)
    kernels.lookup(matrix, torch.tensor([83, 9, 10], dtype=torch.int32), 10, rows, 2.0)(3)
    rounds_to_fp8 = kernels.gpu.has_fp8 and weight.code == "e4m3" and dtype != "float32"
    assert_close(wide, x.double() @ weight.expand().double().T, 0.2 if rounds_to_fp8 else tolerance)
    assert_close(thin, gated(x[:2], weight, bias), tolerance)
    assert_close(rows, torch.stack([2 * weight.expand()[73], torch.ones(weight.depth), 2 * weight.expand()[0]]))


@pytest.mark.parametrize("code", ["int8", "e4m3", "int4", "e2m1"])
def test_every_code_has_its_exact_value(on_device, code):
    depth = 512 if code in NIBBLE_VALUES else 256
    weight = Quantized(code, torch.arange(256).byte()[None], depth, depth, torch.ones(1, 1))
    kernels, out = make(), torch.empty(1, depth)
    kernels.lookup(kernels.pack(weight), torch.zeros(1, dtype=torch.int32), 0, out)(1)
    torch.testing.assert_close(out, weight.expand(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("group_size", [128, 300])
def test_fp8_tensor_cores_scale_each_row_and_group_by_itself(on_device, group_size):
    kernels, weight = make("float16", has_fp8=True), random_quantized("e4m3", 40, 300, group_size, has_factors=True)
    if not kernels.gpu.has_fp8:
        pytest.skip("needs FP8 tensor cores")
    x, out = torch.randn(70, 300) * torch.logspace(-3, 2, 70)[:, None], torch.empty(70, 40)
    x[:, 128:256] *= 0.1
    x[3], x[4, 200] = 0, torch.nan
    x, run = x.half(), lambda rows: kernels.linear(x, kernels.pack(weight), out)(rows)
    groups = functional.pad(x.float(), (0, 84)).unflatten(1, (3, 128))
    scales = (groups.abs().amax(2, keepdim=True) / 448).clamp(min=1e-30)
    rounded = ((groups / scales).to(torch.float8_e4m3fn).float() * scales).flatten(1)[:, :300]
    for rows, inputs in [(70, rounded), (16, x.float())]:
        run(rows)
        errors = (out - inputs @ weight.expand().T)[:rows].norm(dim=1)
        assert out[4].isnan().all() and not out[3].any()
        assert (errors[5:] < (0.015 if HAS_GPU else 0.001) * out[5:rows].norm(dim=1)).all()


@pytest.mark.parametrize("code", ["e4m3", "int4"])
def test_exact_quantised_bits_do_not_depend_on_rows_or_columns(on_device, code):
    kernels, weight = make("float16", has_fp8=True, is_exact=True), random_quantized(code, 150, 700, 128)
    x, whole = torch.randn(130, 700).half(), torch.empty(130, 150)
    kernels.linear(x, kernels.pack(weight), whole)(130)
    for rows in (1, 20):
        out = torch.empty(rows, 30)
        kernels.linear(x[5:], kernels.pack(weight.map(lambda each: each[7:37])), out)(rows)
        assert torch.equal(out, whole[5 : 5 + rows, 7:37])


def test_experts_of_any_formats_move_into_one_tensor_for_each_format(on_device):
    weights = [
        random_quantized("int4", 20, 70, 32),
        torch.randn(20, 70) / 8,
        random_quantized("int4", 20, 70, 32, has_zeros=True, has_factors=True),
        random_quantized("e2m1", 20, 70, 16),
        torch.randn(20, 70) / 8,
    ]
    weights[0] = replace(weights[0], scales=weights[0].scales.half())
    kernels, x, biases = make(), torch.randn(9, 70), torch.randn(5, 20)
    matrices = [kernels.pack(weight, bias, True) for weight, bias in zip(weights, biases, strict=True)]
    routes = Routes(torch.rand(9, 5).topk(2).indices.int(), torch.rand(9, 2))
    products = torch.stack([gated(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)])
    places = []
    for _ in range(2):
        out = torch.empty(9, 2, 10)
        kernels.expert_linear(x, matrices, routes, out, activation=SILU)(9)
        assert_close(out, products[routes.experts, torch.arange(9)[:, None]])
        tensors = [matrices[0].weight.codes, matrices[2].weight.codes, matrices[1].weight, matrices[4].weight]
        places.append([each.untyped_storage().data_ptr() for each in tensors])
    assert places[0] == places[1] and places[0][::2] == places[0][1::2]


class Context:
    """Sequences whose keys and values are in the cache, each in one page."""

    def __init__(self, kernels, layer, lengths):
        self.kernels, self.layer, self.lengths = kernels, layer, lengths
        shape = (len(lengths), layer.num_kv_heads, 2, max(lengths), layer.head_size)
        self.pages = torch.randn(shape).to(kernels.operand_dtype)
        self.qkv = torch.randn(len(lengths), 3, layer.num_heads * layer.head_size).to(kernels.operand_dtype)

    def attend(self, counts):
        """`counts` says how many of each sequence's last tokens are in the step. Returns the output for the last."""
        kernels, layer, length = self.kernels, self.layer, max(self.lengths)
        qkv = torch.cat([self.qkv[index, -count:] for index, count in counts.items()])
        positions = torch.cat([torch.arange(-count, 0) + self.lengths[index] for index, count in counts.items()]).int()
        tables = torch.tensor([index for index, count in counts.items() for _ in range(count)]).int()
        starts = torch.tensor([0, *counts.values(), 0]).cumsum(0).int()
        sequences = Sequences(starts, torch.tensor([len(counts)]).int(), length, max(counts.values()) == 1)
        pages, out = self.pages.flatten(1).view(torch.uint8), torch.full(qkv.shape, torch.nan)
        cache = CacheView(pages, length, positions, tables, torch.arange(len(self.lengths)).int(), sequences)
        dtype = kernels.operand_dtype
        attention.attend(kernels.gpu, qkv, layer, cache, out, dtype, dtype, kernels._is_exact)
        return out[starts[1:-1] - 1]

    def expected(self, index):
        layer, length = self.layer, self.lengths[index]
        k, v = self.pages[index, :, :, max(length - (layer.window or length), 0) : length].double().unbind(1)
        scores = self.qkv[index, -1].double().view(layer.num_kv_heads, -1, layer.head_size) @ k.mT * layer.scale
        weights = torch.cat([scores, layer.sinks.view(layer.num_kv_heads, -1, 1)], 2).softmax(2)
        return (weights[..., :-1] @ v).flatten()


@pytest.fixture
def splits(monkeypatch):
    """For each step, the number of slots of each sequence that was long enough to split."""
    steps, combine = [], attention._combine_slots

    class Spy:
        def __getitem__(self, grid):
            def launch(slots, splits, **named):
                steps.append(splits[3 : 3 * splits[0] + 1 : 3].tolist())
                combine[grid](slots, splits, **named)

            return launch

    monkeypatch.setattr(attention, "_combine_slots", Spy())
    return steps


def test_long_sequences_are_split_among_short_ones(on_device, splits, monkeypatch):
    if not HAS_GPU:  # So that each loop takes several turns.
        monkeypatch.setattr(attention, "_SEQUENCES", attention.tl.constexpr(4))
        monkeypatch.setattr(attention, "_SLOTS", attention.tl.constexpr(2))
        monkeypatch.setattr(attention, "_COMBINERS", 1)
    layer, lengths = AttentionLayer(4, 2, 16, 0.5, sinks=torch.randn(4)), [5, 1, 1030, 128, 300, 9, 600, 77]
    context = Context(make(), layer, lengths)
    found = context.attend({index: 2 if length == 300 else 1 for index, length in enumerate(lengths)})
    assert_close(found, torch.stack([context.expected(index) for index in range(len(lengths))]))
    assert splits == [[9, 5] if HAS_GPU else [3, 2]]


@pytest.mark.parametrize(("window", "num_parts"), [(None, [4, 3]), (300, [2, 3])])
def test_exact_attention_has_the_same_bits_split_or_prefilled(on_device, splits, monkeypatch, window, num_parts):
    layer = AttentionLayer(2, 1, 16, 0.5, window, sinks=torch.randn(2))
    context = Context(make("float16", is_exact=True), layer, [900, 513, 40])
    prefilled = context.attend({0: 3, 1: 3, 2: 3})
    assert_close(prefilled, torch.stack([context.expected(index) for index in range(3)]), 2e-3)
    assert torch.equal(context.attend({0: 1, 1: 1, 2: 1}), prefilled)
    monkeypatch.setattr(attention, "_TASKS_PER_CORE", 1)
    context.kernels.gpu = replace(context.kernels.gpu, num_cores=2)  # Now a task has several parts.
    assert torch.equal(context.attend({1: 1}), prefilled[1:2])
    monkeypatch.setattr(attention, "_EXACT_SLOT_BYTES", 2 * 18 * 4)  # One slot.
    assert torch.equal(context.attend({0: 1}), prefilled[:1])
    assert splits == [[], num_parts, [3], [0]]


@pytest.mark.slow
def test_an_exact_decoder_in_float16_has_the_same_bits_at_tp_1_and_2(tiny, monkeypatch):
    imitate_tensor_cores(monkeypatch)
    monkeypatch.setattr(backend, "_refuse_exact", lambda _: None)  # The interpreter is exact with the imitation.
    common = {"attention": "triton", "dtype": "float16", "exact": True, "on_gpu": HAS_GPU, "on_one_node": False}
    runs = []
    for options in ({"tp": 1, "max_batch_tokens": 4}, {"tp": 2, "max_batch_tokens": 8}):
        with running_group(tiny("mixtral"), **common, **options) as group:
            (outcome,) = group.generate([random_ids(5, seed=1)], 2)
        assert group.ready[0].is_exact
        runs.append((outcome.tokens, outcome.logprobs))
    assert runs[0] == runs[1]


@pytest.mark.parametrize("case", CASES if HAS_GPU else ["mxfp4", pytest.param("gptq_desc_act", marks=pytest.mark.slow)])
def test_a_quantised_checkpoint_gives_the_logits_of_its_values(case):
    options = {"attention": "triton", "dtype": "float32", "cache_tokens": 256, "max_batch_tokens": len(PROMPT)}
    with running_group(str(CHECKPOINTS / case), on_gpu=HAS_GPU, **options) as group:
        (outcome,) = group.generate([PROMPT], 1)
    expected = load_file(CHECKPOINTS / case / "logits.expected")["logits"][-1]
    torch.testing.assert_close(outcome.logits[len(PROMPT) - 1], expected, atol=1e-4, rtol=0)
