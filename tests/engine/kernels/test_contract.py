"""What every backend must compute, checked against formulas in float64."""

import itertools
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from shardstep.engine.cache.paged import OVERREAD
from shardstep.engine.errors import EngineError
from shardstep.engine.kernels.flash.versions import AttentionNeeds
from shardstep.engine.kernels.interface import AttentionLayer, CacheView, Norm, Router, Routes, Sequences
from shardstep.engine.spec.layers import Experts, Rotary
from shardstep.engine.spec.model import IDENTITY, Activation
from support.gpu import DEVICE, HAS_GPU
from support.kernels import BACKENDS, FLASH, GPU_PATH, NATIVE, NATIVE_FOR_QUANTIZED, make_kernels, marked


def cases(*backends):
    dtypes = {name: ["float32", "bfloat16"] for name in backends}
    dtypes |= {name: ["bfloat16", "float16"] if HAS_GPU else ["bfloat16"] for name in backends if name in FLASH}
    dtypes |= {name: ["float32", "bfloat16", "float16"] for name in backends if name == "triton" and HAS_GPU}
    return pytest.mark.parametrize(("backend", "dtype"), [marked(name, d) for name in backends for d in dtypes[name]])


every_backend = cases(*BACKENDS)
every_attention = cases(*BACKENDS, *FLASH)
every_int8_cache = pytest.mark.parametrize(
    "backend", [marked(name) for name in (*NATIVE_FOR_QUANTIZED, "sdpa", "eager", "triton")]
)
exact_backends = cases(*NATIVE, *["triton_exact"] * HAS_GPU)  # The interpreter leaves the order of sums to numpy.

FORMULAS = {
    IDENTITY: lambda x: x,
    Activation("silu"): functional.silu,
    Activation("gelu"): functional.gelu,
    Activation("gelu_tanh"): lambda x: functional.gelu(x, approximate="tanh"),
    Activation("relu"): functional.relu,
    Activation("sigmoid"): torch.sigmoid,
    Activation("scaled", slope=0.3): lambda x: 0.3 * x,
    Activation("soft_cap", 3.0): lambda x: 3 * (x / 3).tanh(),
    Activation("clamped_silu", 1.5, 1.7): lambda x: x.clamp(max=1.5) * (1.7 * x.clamp(max=1.5)).sigmoid(),
}


@pytest.fixture(autouse=True)
def seeded_on_the_backends_device(backend):
    torch.manual_seed(0)
    with DEVICE if backend in GPU_PATH else torch.device("cpu"):
        yield


def stored(tensor, dtype):
    return tensor.to(getattr(torch, dtype)).double()


def assert_close(found, expected, is_rounded=False):
    """`is_rounded` allows for inputs or a cache that are kept in bf16."""
    tolerance = 4e-2 if is_rounded else 2e-5
    torch.testing.assert_close(found.double(), expected, atol=tolerance, rtol=tolerance)


def rounds_inputs(backend, dtype):
    return dtype != "float32" and ("bf16" in backend or backend in GPU_PATH)


def random_norm(width, is_centred):
    return Norm(1 + 0.2 * torch.randn(width), 0.2 * torch.randn(width) if is_centred else None, 1e-5, is_centred)


def normalised(x, norm):
    x = x.double() - (x.double().mean(-1, keepdim=True) if norm.is_centred else 0)
    x = x / (x.square().mean(-1, keepdim=True) + norm.epsilon).sqrt() * norm.weight
    return x if norm.bias is None else x + norm.bias


@every_backend
def test_linear_takes_any_shape_and_writes_only_its_own_columns(backend, dtype):
    kernels = make_kernels(backend, dtype)
    for rows, width, depth in itertools.product([1, 2, 3, 4, 5, 7, 61], [0, 1, 17, 64, 131], [1, 33, 1400]):
        x, weight, out = (
            torch.randn(rows, depth),
            torch.randn(width, depth) / depth**0.5,
            torch.ones(rows + 1, width + 2),
        )
        kernels.linear(x, kernels.pack(weight), out[:, 1:-1], accumulate=True)(rows)
        expected = 1 + functional.pad(x.double() @ stored(weight, dtype).T, (1, 1, 0, 1))
        assert_close(out, expected, rounds_inputs(backend, dtype))


@every_backend
@pytest.mark.parametrize("rows", [1, 9, 130])
def test_linear_fuses_norm_bias_activation_and_gate(backend, dtype, rows):
    kernels = make_kernels(backend, dtype)
    kinds = list(itertools.product(FORMULAS, [False, True], [False, True]))
    for activation, is_gated, is_centred in kinds if rows == 9 else kinds[::9]:
        x, norm, out = 3 * torch.randn(rows, 45) + 1, random_norm(45, is_centred), torch.empty(rows, 37)
        weight, bias = torch.randn(37 * (1 + is_gated), 45) / 7, torch.randn(37 * (1 + is_gated))
        kernels.linear(x, kernels.pack(weight, bias, is_gated), out, norm, activation)(rows)
        gate, gated = (normalised(x, norm) @ stored(weight, dtype).T + bias).tensor_split([37], dim=1)
        gated = gated.clamp(-1.5, 1.5) + 1 if activation.kind == "clamped_silu" else gated
        assert_close(out, FORMULAS[activation](gate) * (gated if is_gated else 1), rounds_inputs(backend, dtype))


@pytest.mark.parametrize("backend", NATIVE)
def test_an_activation_keeps_its_precision_far_from_zero(backend):
    kernels, x, out = make_kernels(backend, "float32"), torch.linspace(-60, 60, 5000)[:, None], torch.empty(5000, 1)
    kernels.linear(x, kernels.pack(torch.ones(1, 1)), out, activation=Activation("silu"))(5000)
    torch.testing.assert_close(out.double(), functional.silu(x.double()), atol=0, rtol=5e-7)


@exact_backends
def test_linear_gives_the_same_bits_for_any_rows_columns_and_threads(backend, dtype):
    x, weight, norm, silu = torch.randn(50, 1411), torch.randn(150, 1411), random_norm(1411, True), Activation("silu")

    def run(rows, columns, num_threads):
        kernels, out = make_kernels(backend, dtype, num_threads), torch.empty(50, 150)[rows, columns]
        kernels.linear(x[rows], kernels.pack(weight[columns]), out, norm, silu)(len(out))
        return out

    whole = run(slice(None), slice(None), 1)
    for count, num_threads in zip([1, 2, 3, 4, 5, 6, 13, 47], itertools.cycle([2, 5, 1]), strict=False):
        rows, columns = slice(3, 3 + count), slice(count, 150 - count)
        assert torch.equal(run(rows, columns, num_threads), whole[rows, columns])


@every_backend
def test_lookup_fills_only_the_rows_whose_ids_it_holds(backend, dtype):
    kernels, table, out = make_kernels(backend, dtype), torch.randn(70, 21), torch.ones(4, 21)
    kernels.lookup(kernels.pack(table), torch.tensor([99, 100, 169, 170], dtype=torch.int32), 100, out, 2.0, True)(4)
    assert_close(out, 1 + functional.pad(2 * stored(table, dtype)[[0, 69]], (0, 0, 1, 1)))


@every_backend
def test_a_norm_after_a_block_is_added_to_some_columns(backend, dtype):
    x, norm, out = torch.randn(11, 45), random_norm(45, False), torch.ones(11, 20)
    make_kernels(backend, dtype).add_normalised(x, norm, range(5, 25), out)(11)
    assert_close(out, 1 + normalised(x, norm)[:, 5:25])


@every_backend
@pytest.mark.parametrize("normalises", [False, True])
def test_experts_are_chosen_applied_and_mixed(backend, dtype, normalises):
    kernels, x, scores, weights = (
        make_kernels(backend, dtype),
        torch.randn(23, 19),
        torch.randn(23, 7),
        torch.randn(7, 19, 19) / 5,
    )
    routes = Routes(torch.empty(23, 3, dtype=torch.int32), torch.empty(23, 3))
    once, twice, out = torch.empty(23, 3, 19), torch.empty(23, 3, 19), torch.zeros(23, 19)
    matrices = [kernels.pack(weight) for weight in weights]
    kernels.route(scores, Router(Experts(7, 3, 19, normalises)), routes)(23)
    kernels.expert_linear(x, matrices, routes, once)(23)
    kernels.expert_linear(once, matrices, routes, twice)(23)
    kernels.mix_routes(twice, routes, out)(23)
    shares, experts = scores.double().softmax(1).topk(3)
    shares, chosen = shares / (shares.sum(1, keepdim=True) if normalises else 1), stored(weights, dtype)[experts]
    expected = torch.einsum("tr,trab,trbc,tc->ta", shares, chosen, chosen, x.double())
    assert_close(out, expected, rounds_inputs(backend, dtype))


ROTARY = Rotary((1.0, 0.1, 0.01), scale=1.1)


def paged_attention(kernels, layer, sequences, page_size, chunk, rotates=False, first_chunk=None):
    """Feed `chunk` tokens of every sequence a step, through shuffled pages that start out as NaN."""
    counts = [-(-len(qkv) // page_size) for qkv in sequences]
    page_bytes = layer.num_kv_heads * kernels.page_bytes(layer.head_size, page_size)
    pages = torch.full((sum(counts) * page_bytes + OVERREAD,), 0xFF, dtype=torch.uint8)
    pages = pages[:-OVERREAD].view(-1, page_bytes)
    tables, outs = torch.randperm(sum(counts), dtype=torch.int32), [[] for _ in sequences]
    longest = max(map(len, sequences))
    for start, end in itertools.pairwise([0, *range(first_chunk or chunk, longest + chunk, chunk)]):
        parts = [qkv[start:end] for qkv in sequences]
        lengths = [len(part) for part in parts if len(part)]
        starts = torch.tensor([0, *lengths, 0]).cumsum(0).int()
        runs = Sequences(starts, torch.tensor([len(lengths)]).int(), longest, is_decode=max(lengths) == 1)
        positions = torch.cat([torch.arange(start, start + len(part)) for part in parts]).int()
        table_starts = torch.tensor([sum(counts[:i]) for i, part in enumerate(parts) for _ in part], dtype=torch.int32)
        rows, rotation = len(positions), torch.empty(len(positions), 6)
        kernels.rotary(positions, ROTARY, rotation)(rows)
        out = torch.empty(rows, layer.num_heads * layer.head_size)
        view = CacheView(pages, page_size, positions, table_starts, tables, runs)
        kernels.attention(torch.cat(parts), replace(layer, rotation=rotation if rotates else None), view, out)(rows)
        for collected, part in zip(outs, out.split([len(part) for part in parts]), strict=True):
            collected.append(part)
    return [torch.cat(collected) for collected in outs]


def plain_attention(layer, qkv, rotates):
    positions = torch.arange(len(qkv))
    q, k, v = qkv.double().unflatten(1, (-1, layer.head_size)).split([layer.num_heads, *[layer.num_kv_heads] * 2], 1)
    if layer.query_key_norms:
        q, k = map(normalised, (q, k), layer.query_key_norms)
    if rotates:
        turn = ROTARY.scale * torch.exp(1j * positions[:, None, None] * torch.tensor(ROTARY.frequencies).double())
        pairs = [torch.complex(x[..., :3], x[..., 3:6]) * turn for x in (q, k)]
        q, k = (torch.cat([z.real, z.imag, x[..., 6:]], 2) for z, x in zip(pairs, (q, k), strict=True))
    k, v = (x.repeat_interleave(layer.num_heads // layer.num_kv_heads, 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * layer.scale
    scores = layer.soft_cap * (scores / layer.soft_cap).tanh() if layer.soft_cap else scores
    distances = positions[:, None] - positions
    weights = scores.exp() * ((distances >= 0) & (distances < (layer.window or len(qkv))))
    totals = weights.sum(2, keepdim=True) + (0 if layer.sinks is None else layer.sinks.exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights / totals, v).flatten(1)


def fit_page(backend, page_size):
    return 256 if backend == "flash_attention_2" else page_size


def random_sequences(layer, lengths):
    return [torch.randn(length, (layer.num_heads + 2 * layer.num_kv_heads) * layer.head_size) for length in lengths]


@every_attention
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(1, 1, 7), (9, 3, 64), (4, 4, 80), (7, 1, 10), (4, 2, 256)])
def test_attention_takes_any_heads_pages_and_features(backend, dtype, heads, kv_heads, size):
    kernels, base = make_kernels(backend, dtype), AttentionLayer(heads, kv_heads, size, size**-0.5)
    norms = (random_norm(size, False), random_norm(size, False))
    for layer, page_size, chunk, rotates in [
        (base, 16, 64, False),
        (base, 5, 1, True),
        (replace(base, window=1), 2, 9, False),
        (replace(base, window=12, sinks=torch.randn(heads)), 3, 11, True),
        (replace(base, window=21, soft_cap=1.5, query_key_norms=norms), 32, 17, True),
    ]:
        sequences, page_size = random_sequences(layer, [50, 1, 17]), fit_page(backend, page_size)
        if backend in FLASH and FLASH[backend].obstacle(
            AttentionNeeds(dtype, size, layer.sinks is not None, page_size)
        ):
            with pytest.raises(EngineError, match=r"head sizes|sinks"):
                paged_attention(kernels, layer, sequences, page_size, chunk, rotates)
            continue
        # One token a step is slow in Triton's interpreter, so there the prompt comes in one piece.
        first_chunk = 12 if chunk == 1 and backend in GPU_PATH else None
        sequences = [qkv[:18] for qkv in sequences] if first_chunk else sequences
        outs = paged_attention(kernels, layer, sequences, page_size, chunk, rotates, first_chunk)
        for qkv, out in zip(sequences, outs, strict=True):
            assert_close(out, plain_attention(layer, qkv, rotates), is_rounded=dtype != "float32")


@every_attention
@pytest.mark.parametrize("window", [None, 140])
def test_attention_decodes_from_a_long_context(backend, dtype, window):
    layer = AttentionLayer(2, 1, 16, 0.6, window, sinks=torch.randn(2) if window and backend not in FLASH else None)
    sequences = random_sequences(layer, [273, 271])
    outs = paged_attention(make_kernels(backend, dtype), layer, sequences, fit_page(backend, 16), 2, first_chunk=270)
    for qkv, out in zip(sequences, outs, strict=True):
        assert_close(out, plain_attention(layer, qkv, False), is_rounded=dtype != "float32")


@exact_backends
@pytest.mark.parametrize("window", [None, 2, 19])
def test_attention_gives_the_same_bits_for_any_chunks_pages_heads_and_threads(backend, dtype, window):
    layer = AttentionLayer(3, 1, 40, 0.2, window)
    sequences = random_sequences(layer, [75, 30])
    whole = paged_attention(make_kernels(backend, dtype, 1), layer, sequences[:1], 16, 75, True)[0]
    for page_size, chunk, num_threads in [(16, 1, 2), (1, 7, 3), (5, 20, 2), (64, 3, 1)]:
        kernels = make_kernels(backend, dtype, num_threads)
        assert torch.equal(paged_attention(kernels, layer, sequences, page_size, chunk, True)[0], whole)
        last_head = paged_attention(
            kernels, replace(layer, num_heads=1), [sequences[0][:, 80:]], page_size, chunk, True
        )
        assert torch.equal(last_head[0], whole[:, 80:])


@every_int8_cache
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(1, 1, 7), (9, 3, 64), (4, 4, 80), (7, 1, 10), (4, 2, 256)])
def test_an_int8_cache_takes_any_heads_pages_and_features(backend, heads, kv_heads, size):
    kernels = make_kernels(backend, "float32", cache_dtype="int8")
    base, norms = AttentionLayer(heads, kv_heads, size, size**-0.5), (random_norm(size, False),) * 2
    assert size % 2 or kernels.page_bytes(size, 16) == 16 * (2 * size + 8)
    for layer, page_size, chunk, rotates in [
        (base, 16, 64, False),
        (replace(base, window=1), 2, 29, False),
        (replace(base, window=12, sinks=torch.randn(heads)), 3, 11, True),
        (replace(base, window=21, soft_cap=1.5, query_key_norms=norms), 32, 17, True),
    ]:
        sequences = random_sequences(layer, [50, 1, 17])
        for qkv, out in zip(
            sequences, paged_attention(kernels, layer, sequences, page_size, chunk, rotates), strict=True
        ):
            assert_close(out, plain_attention(layer, qkv, rotates), is_rounded=True)


@every_int8_cache
@pytest.mark.parametrize("window", [None, 140])
def test_an_int8_cache_withstands_an_outlier_dimension_in_a_long_context(backend, window):
    layer = AttentionLayer(2, 1, 64, 0.125, window)
    (qkv,) = random_sequences(layer, [273])
    qkv[:, 128 + 5] += 60  # Without the keys' transform, the error is over 0.02.
    (out,) = paged_attention(make_kernels(backend, "float32", cache_dtype="int8"), layer, [qkv], 16, 1, first_chunk=270)
    assert (out - plain_attention(layer, qkv, False)).square().mean().sqrt() < 0.008


@pytest.mark.parametrize("backend", [marked(name) for name in (*NATIVE_FOR_QUANTIZED, *["triton_exact"] * HAS_GPU)])
@pytest.mark.parametrize("window", [None, 2, 131])
def test_an_int8_cache_gives_the_same_bits_for_any_chunks_pages_heads_and_threads(backend, window):
    layer = AttentionLayer(3, 1, 40, 0.2, window)
    sequences = random_sequences(layer, [270, 30])
    whole = paged_attention(make_kernels(backend, "bfloat16", 1, "int8"), layer, sequences[:1], 16, 270, True)[0]
    for page_size, chunk, num_threads in [(16, 1, 2), (1, 7, 3), (5, 20, 2), (6, 31, 1)]:
        kernels = make_kernels(backend, "bfloat16", num_threads, "int8")
        assert torch.equal(paged_attention(kernels, layer, sequences, page_size, chunk, True)[0], whole)
        last_head = paged_attention(kernels, replace(layer, num_heads=1), [sequences[0][:, 80:]], page_size, 50, True)
        assert torch.equal(last_head[0], whole[:, 80:])


@every_int8_cache
@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
@pytest.mark.parametrize("column", [32, 63])
def test_an_int8_cache_keeps_zeros_and_confines_what_is_not_finite(backend, fault, column):
    layer = AttentionLayer(2, 1, 16, 0.25, window=5)
    sequences = random_sequences(layer, [20, 20])
    sequences[0][10, column], sequences[1][:12] = fault, 0
    spoilt, other = paged_attention(make_kernels(backend, "float32", cache_dtype="int8"), layer, sequences, 4, 20)
    assert spoilt[:10].isfinite().all() and spoilt[15:].isfinite().all()
    assert not spoilt[10:15].isfinite().all(1).any()
    assert_close(other, plain_attention(layer, sequences[1], False), is_rounded=True)


@every_attention
def test_a_nan_spoils_no_earlier_token_and_no_other_sequence(backend, dtype):
    layer = AttentionLayer(2, 1, 16, 0.25)
    sequences = random_sequences(layer, [20, 20])
    sequences[0][10] = torch.nan
    spoilt, other = paged_attention(make_kernels(backend, dtype), layer, sequences, fit_page(backend, 4), 20)
    assert spoilt[:10].isfinite().all() and other.isfinite().all()
    assert spoilt[10:].isnan().all()
