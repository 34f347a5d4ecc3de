"""The contract for DeltaNets, latent attention, routing and gates, checked against formulas in float64."""

import itertools
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from shardstep.engine.cache.paged import OVERREAD
from shardstep.engine.kernels.interface import (
    AttentionLayer,
    CacheView,
    DeltaLayer,
    Latent,
    Norm,
    Router,
    Routes,
    Sequences,
    StateView,
)
from shardstep.engine.spec.layers import DeltaNet, Experts, Rotary
from shardstep.engine.spec.model import Activation
from support.gpu import DEVICE, HAS_GPU
from support.kernels import GPU_PATH, NATIVE, make_kernels, marked

every_backend = pytest.mark.parametrize("backend", [marked(name) for name in (*NATIVE, "sdpa", "triton")])
exact_backends = pytest.mark.parametrize("backend", [marked(name) for name in (*NATIVE, *["triton_exact"] * HAS_GPU)])


@pytest.fixture(autouse=True)
def seeded_on_the_backends_device(backend):
    torch.manual_seed(0)
    with DEVICE if backend in GPU_PATH else torch.device("cpu"):
        yield


def assert_close(found, expected, tolerance=3e-5):
    torch.testing.assert_close(found.double(), expected, atol=tolerance, rtol=tolerance)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def rms(width):
    return Norm(1 + 0.2 * torch.randn(width), None, 1e-5, is_centred=False)


def normalised(x, norm):
    return functional.rms_norm(x.double(), x.shape[-1:], norm.weight.double(), norm.epsilon)


def in_steps(lengths, chunk):
    """Yields the positions of each unfinished sequence by its number, the rows' positions, and their `Sequences`."""
    for start in range(0, max(lengths), chunk):
        runs = {each: range(start, min(start + chunk, size)) for each, size in enumerate(lengths) if size > start}
        starts = ints([0, *map(len, runs.values()), 0]).cumsum(0).int()
        sequences = Sequences(starts, ints([len(runs)]), max(lengths), is_decode=chunk == 1)
        yield runs, ints([*itertools.chain(*runs.values())]), sequences


def random_delta_net(shape, lengths):
    count, channels = shape.num_value_heads, 2 * shape.num_key_heads * shape.key_size
    channels += count * shape.value_size
    taps, scales = torch.randn(shape.convolution_width, channels), torch.rand(count) / 2
    layer = DeltaLayer(shape, taps, scales, torch.randn(count), rms(shape.value_size))
    return layer, [torch.randn(length, channels + count * shape.value_size + 2 * count) for length in lengths]


def run_delta_net(kernels, layer, sequences, chunk, in_place):
    """The states start out as NaN. Each sequence has two slots, which its steps take in turn unless `in_place`."""
    states, outs = torch.full((2 * len(sequences), layer.state_bytes // 4), torch.nan), [[] for _ in sequences]
    width = layer.shape.num_value_heads * layer.shape.value_size
    for step, (runs, positions, described) in enumerate(in_steps(list(map(len, sequences)), chunk)):
        sources, targets = [], []
        for each, run in runs.items():
            source, target = (2 * each + (0 if in_place else turn % 2) for turn in (step + 1, step))
            sources += [source if step else -1] * len(run)
            targets += [*[-1] * (len(run) - 1), target]
        rows = torch.cat([sequences[each][run.start : run.stop] for each, run in runs.items()])
        inputs, rates = rows.tensor_split([-2 * layer.shape.num_value_heads], dim=1)
        out, view = torch.empty(len(rows), width), StateView(states, positions, ints(sources), ints(targets), described)
        kernels.delta_net(inputs, rates, layer, view, out)(len(rows))
        for each, part in zip(runs, out.split([*map(len, runs.values())]), strict=True):
            outs[each].append(part)
    return [torch.cat(parts) for parts in outs]


def delta_rule(layer, rows):
    shape, count, taps = layer.shape, layer.shape.num_value_heads, layer.convolution.double()
    x, gates, strengths, rates = rows.double().split([taps.shape[1], count * shape.value_size, count, count], 1)
    x = functional.pad(x, (0, 0, len(taps) - 1, 0)).unfold(0, len(taps), 1)
    keys = shape.num_key_heads * shape.key_size
    q, k, v = functional.silu((x * taps.T).sum(2)).tensor_split([keys, 2 * keys], 1)
    q, k = (y.unflatten(1, (-1, shape.key_size)).repeat_interleave(count // shape.num_key_heads, 1) for y in (q, k))
    q, k = (y / (y.square().sum(2, keepdim=True) + 1e-6).sqrt() for y in (q, k))
    v, matrix, outs = v.unflatten(1, (count, -1)), torch.zeros(count, shape.key_size, shape.value_size).double(), []
    for t in range(len(rows)):
        decay = (-layer.decay_scales * functional.softplus(rates[t] + layer.decay_biases)).exp()[:, None, None]
        written = strengths[t].sigmoid()[:, None, None] * k[t, :, :, None]
        matrix = (torch.eye(shape.key_size) - written * k[t, :, None, :]) @ (decay * matrix) + written * v[
            t, :, None, :
        ]
        outs.append(torch.einsum("hk,hkv->hv", q[t], matrix) * shape.key_size**-0.5)
    return normalised(torch.stack(outs), layer.norm).flatten(1) * functional.silu(gates)


SHAPES = [DeltaNet(4, 2, 9, 19, 4), DeltaNet(1, 1, 128, 144, 3), DeltaNet(2, 2, 5, 3, 1)]


@every_backend
@pytest.mark.parametrize("shape", SHAPES)
def test_a_delta_net_follows_the_delta_rule_across_steps(backend, shape):
    layer, sequences = random_delta_net(shape, [9, 1, 4])
    for chunk, in_place in ((2, True), (5, False)):
        found = run_delta_net(make_kernels(backend, "float32"), layer, sequences, chunk, in_place)
        for out, rows in zip(found, sequences, strict=True):
            assert_close(out, delta_rule(layer, rows), 2e-4)


@exact_backends
@pytest.mark.parametrize("shape", SHAPES)
def test_a_delta_nets_bits_do_not_depend_on_steps_or_mates(backend, shape):
    kernels, (layer, sequences) = make_kernels(backend, "float32"), random_delta_net(shape, [23, 5])
    (alone,) = run_delta_net(kernels, layer, sequences[:1], 23, in_place=True)
    for chunk, in_place in ((1, True), (1, False), (7, False)):
        assert torch.equal(run_delta_net(kernels, layer, sequences, chunk, in_place)[0], alone)


@every_backend
def test_a_state_that_is_left_on_the_way_is_that_of_a_shorter_step(backend):
    kernels, (layer, (rows,)) = make_kernels(backend, "float32"), random_delta_net(SHAPES[0], [7])
    states = torch.zeros(3, layer.state_bytes // 4)
    for targets in ([-1, -1, 0, -1, -1, -1, 1], [-1, -1, 2]):
        ((_, positions, described),) = in_steps([len(targets)], 7)
        view = StateView(states, positions, ints([-1] * 7), ints(targets), described)
        kernels.delta_net(rows[:, :-8], rows[:, -8:], layer, view, torch.empty(7, 76))(len(targets))
    assert torch.equal(states[0], states[2]) and not torch.equal(states[0], states[1])


ROTARY = Rotary((1.0, 0.1, 0.01), scale=1.1)


def rotated(x, first):
    turn = torch.exp(1j * torch.arange(len(x))[:, None, None] * torch.tensor(ROTARY.frequencies).double())
    pairs = torch.complex(x[..., first : first + 3], x[..., first + 3 : first + 6]) * turn * ROTARY.scale
    return torch.cat([x[..., :first], pairs.real, pairs.imag, x[..., first + 6 :]], 2)


def softmax_attention(q, k, v, scale):
    scores = torch.einsum("qhd,kd->hqk", q, k) * scale
    weights = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf).softmax(2)
    return torch.einsum("hqk,kd->qhd", weights, v).flatten(1)


def attend_in_steps(kernels, layer, sequences, page_size, chunk, bind):
    """`bind` gives each step's ops, and the pages start out as NaN."""
    page_bytes = kernels.page_bytes(layer.head_size, page_size, layer.latent is not None)
    per_table = -(-max(map(len, sequences)) // page_size)
    pages = torch.full((per_table * len(sequences) * page_bytes + OVERREAD,), 0xFF, dtype=torch.uint8)
    pages, tables = pages[:-OVERREAD].view(-1, page_bytes), torch.randperm(per_table * len(sequences)).int()
    outs = [[] for _ in sequences]
    for runs, positions, described in in_steps(list(map(len, sequences)), chunk):
        rows = torch.cat([sequences[each][run.start : run.stop] for each, run in runs.items()])
        table_starts = ints([each * per_table for each, run in runs.items() for _ in run])
        rotation, out = torch.empty(len(rows), 6), torch.empty(len(rows), layer.num_heads * layer.value_size)
        view = CacheView(pages, page_size, positions, table_starts, tables, described)
        for op in (
            kernels.rotary(positions, ROTARY, rotation),
            *bind(replace(layer, rotation=rotation), rows, view, out),
        ):
            op(len(rows))
        for each, part in zip(runs, out.split([*map(len, runs.values())]), strict=True):
            outs[each].append(part)
    return [torch.cat(parts) for parts in outs]


def run_latent(kernels, layer, sequences, page_size, chunk):
    def bind(layer, rows, view, out):
        queries, inputs = rows.tensor_split([-layer.head_size], dim=1)
        return [kernels.attention(queries, replace(layer, latent=Latent(inputs, layer.latent.norm)), view, out)]

    return attend_in_steps(kernels, layer, sequences, page_size, chunk, bind)


def random_latent(heads, size, lengths):
    layer = AttentionLayer(heads, 1, size + 6, size**-0.5, latent=Latent(torch.empty(0), rms(size)))
    return layer, [torch.randn(length, (heads + 1) * (size + 6)) for length in lengths]


@every_backend
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 3e-5), ("bfloat16", 4e-2)])
@pytest.mark.parametrize(("heads", "size", "page_size", "chunk"), [(7, 19, 3, 11), (37, 64, 16, 20), (1, 512, 4, 21)])
def test_latent_attention_takes_its_values_from_its_keys(backend, dtype, tolerance, heads, size, page_size, chunk):
    kernels, (layer, sequences) = make_kernels(backend, dtype), random_latent(heads, size, [22, 1, 12])
    assert kernels.page_bytes(size + 6, 16, is_latent=True) == 16 * (size + 6) * getattr(torch, dtype).itemsize
    for out, rows in zip(run_latent(kernels, layer, sequences, page_size, chunk), sequences, strict=True):
        q, k = rotated(rows.double().unflatten(1, (heads + 1, -1)), size).tensor_split([heads], dim=1)
        latent = normalised(k[:, 0, :size], layer.latent.norm)
        assert_close(out, softmax_attention(q, torch.cat([latent, k[:, 0, size:]], 1), latent, layer.scale), tolerance)


@exact_backends
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_latent_attentions_bits_do_not_depend_on_steps_pages_or_heads(backend, dtype):
    kernels, (layer, sequences) = make_kernels(backend, dtype), random_latent(7, 40, [45, 9])
    (alone,) = run_latent(kernels, layer, sequences[:1], 16, 45)
    for page_size, chunk in ((1, 1), (3, 7), (32, 2)):
        assert torch.equal(run_latent(kernels, layer, sequences, page_size, chunk)[0], alone)
    (last,) = run_latent(kernels, replace(layer, num_heads=2), [sequences[0][:, -3 * 46 :]], 16, 45)
    assert torch.equal(last, alone[:, -80:])


@every_backend
def test_a_nan_in_a_latent_does_not_reach_earlier_tokens(backend):
    layer, (rows,) = random_latent(2, 19, [9])
    rows[6, -10] = torch.nan
    (out,) = run_latent(make_kernels(backend, "bfloat16"), layer, [rows], 4, 9)
    assert out[:6].isfinite().all() and out[6:].isnan().all()


@every_backend
def test_a_layer_can_read_the_normalised_values_that_another_has_written(backend):
    kernels, rows = make_kernels(backend, "float32"), torch.randn(14, 6 * 10)
    layer = AttentionLayer(2, 1, 10, 0.3, value_norm=rms(10))

    def bind(layer, rows, view, out):
        reader = kernels.attention(rows[:, :20], replace(layer, writes_cache=False), view, out)
        return [kernels.attention(rows[:, 20:], layer, view, torch.empty_like(out)), reader]

    (out,) = attend_in_steps(kernels, layer, [rows], 4, 13, bind)
    heads = rows.double().unflatten(1, (6, 10))
    values = normalised(heads[:, 5], layer.value_norm)
    assert_close(out, softmax_attention(rotated(heads[:, :2], 0), rotated(heads, 0)[:, 4], values, 0.3))


@every_backend
@pytest.mark.parametrize(("groups", "kept", "normalises"), [(1, 1, True), (6, 2, True), (3, 1, False)])
def test_a_bias_and_groups_choose_experts_and_do_not_weigh_them(backend, groups, kept, normalises):
    experts = Experts(18, 4, 1, normalises, uses_sigmoid=True, num_groups=groups, groups_per_token=kept, scale=2.5)
    router, scores = Router(experts, bias=torch.randn(18) / 3 - 1, scales=torch.rand(18)), torch.randn(9, 19)[:, :18]
    scores[8] = torch.nan
    routes = Routes(torch.empty(9, 4, dtype=torch.int32), torch.empty(9, 4))
    make_kernels(backend, "float32").route(scores, router, routes)(9)
    for row, shares in enumerate(scores[:8].double().sigmoid()):
        merits = (shares + router.bias).tolist()
        members = [range(start, start + 18 // groups) for start in range(0, 18, 18 // groups)]
        members.sort(key=lambda group: -sum(sorted(merits[each] for each in group)[-2:]))
        chosen = sorted(itertools.chain(*members[:kept]), key=lambda each: -merits[each])[:4]
        assert routes.experts[row].tolist() == chosen
        total = shares[chosen].sum() if normalises else 1
        assert_close(routes.weights[row], shares[chosen] / total * 2.5 * router.scales[chosen])
    assert len(set(routes.experts[8].tolist()) & set(range(18))) == 4


@every_backend
def test_rows_are_gated_scaled_and_copied_between_any_strides(backend):
    kernels, x, gate, out = make_kernels(backend, "float32"), torch.randn(5, 40), torch.randn(5, 21), torch.ones(5, 30)
    kernels.multiply(x[:, 3:24], out[:, :21], 0.5, gate, Activation("sigmoid"), accumulate=True)(5)
    kernels.multiply(x[:, :9], out[:, 21:], gate=gate[:, 20:])(5)
    assert_close(out, torch.cat([1 + x[:, 3:24] / 2 * gate.sigmoid(), x[:, :9] * gate[:, 20:]], 1).double())
    kernels.multiply(x.view(5, 2, 20)[:, :, 5:], out.view(5, 2, 15))(5)
    assert torch.equal(out.view(5, 2, 15), x.view(5, 2, 20)[:, :, 5:])


@every_backend
@pytest.mark.parametrize("rows", [1, 70])
def test_an_addend_comes_before_the_activation_and_a_matrix_can_be_replaced(backend, rows):
    kernels, x, weight, addend = (
        make_kernels(backend, "float32"),
        torch.randn(rows, 600),
        torch.randn(74, 600) / 30,
        torch.randn(rows, 74),
    )
    gated, plain, matrix = torch.empty(rows, 37), torch.empty(rows, 74), kernels.blank(74, 600)
    kernels.linear(x, kernels.pack(weight, is_gated=True), gated, None, Activation("silu"), addend=addend)(rows)
    op = kernels.linear(x, matrix, plain, addend=addend)
    kernels.repack(matrix, weight)
    op(rows)
    expected = x.double() @ weight.double().T + addend
    assert_close(plain, expected)
    assert_close(gated, functional.silu(expected[:, :37]) * expected[:, 37:])


@every_backend
def test_a_share_of_a_row_is_normalised_as_the_whole_row_is(backend):
    kernels, x, squares, norm = make_kernels(backend, "float32"), torch.randn(5, 76), torch.empty(5, 4), rms(57)
    expected = normalised(x[:, 19:], norm)[:, :38]
    kernels.sum_squares(x, squares)(5)
    kernels.normalise_share(x[:, 19:57], squares, ints([1, 2, 3]), 57, replace(norm, weight=norm.weight[:38]))(5)
    assert_close(x[:, 19:57], expected)


@every_backend
def test_a_long_sequence_takes_the_long_frequencies(backend):
    rotary, out = Rotary((1.0, 0.5), long_frequencies=(0.25, 0.125)), torch.empty(2, 4)
    make_kernels(backend, "float32").rotary(ints([3, 3]), rotary, out, ints([0, 1]))(2)
    assert_close(out[:, 2:], torch.tensor([[3, 1.5], [0.75, 0.375]]).double().sin())
