"""Padded, replayed and overlapped steps give the tokens of plain ones."""

import itertools

import pytest
import torch

from shardstep.engine.core.messages import Cancel
from shardstep.engine.errors import EngineError
from shardstep.engine.kernels.graphs import bucket_sizes
from shardstep.engine.kernels.triton.kernels import TritonKernels
from support.gpu import HAS_GPU, HostRead, record
from support.models import random_ids
from support.ranks import running_group

RULES = [
    {},
    {"temperature": 0.8, "top_k": 20, "seed": 1, "num_prompt_alternatives": 0},
    {"repetition_penalty": 1.4, "presence_penalty": 0.3, "frequency_penalty": 0.5},
    {"temperature": 1.0, "n": 3, "seed": 2, "frequency_penalty": -0.7},
    {"temperature": 1.0, "seed": 3, "stop_token_ids": list(range(0, 256, 3)), "min_length": 9},
    {
        "bias_ids": [5],
        "bias_values": [2.0],
        "processors": [("transformers:NoRepeatNGramLogitsProcessor", '{"ngram_size": 1}')],
    },
]
CRAMPED = {"dtype": "float32", "page_size": 4, "max_batch_tokens": 13, "max_batch_requests": 7, "cache_tokens": 32}


def run_busily(group, count):
    """Every kind of request at once, in too small a cache, beside one that is cancelled halfway."""
    (doomed,) = group.admit(random_ids(3, seed=9), 25)
    outcomes = [
        outcome for seed, rule in enumerate(RULES) for outcome in group.admit(random_ids(5, seed), count, **rule)
    ]
    while len(doomed.tokens) < 2:
        group.read()
    group.channel.send(Cancel(0))
    group.finish(outcomes)
    assert group.load.preemptions > 0
    assert outcomes[-2].finish_reason == "stop"
    return [(outcome.tokens, outcome.logprobs + outcome.scores) for outcome in outcomes]


def only_pad(run):
    return run


@pytest.mark.parametrize("swap_gib", [0, 0.01])
@pytest.mark.parametrize(("family", "tp"), [("llama", 1), ("gpt_oss", 2), ("gpt2", 3)])
def test_padding_and_overlap_change_no_bit(tiny, family, tp, swap_gib):
    results = []
    for how in ({}, {"overlap": True}, {"capture": only_pad}, {"overlap": True, "capture": only_pad}):
        with running_group(tiny(family), tp=tp, swap_gib=swap_gib, **CRAMPED, **how) as group:
            results.append(run_busily(group, 16))
        assert group.ready[0].overlaps == ("overlap" in how) and bool(group.load.swaps) == bool(swap_gib)
    assert results[1:] == results[:1] * 3


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize(("family", "swap_gib"), [("gpt_oss", 0.01), *[("gemma2", 0), ("gpt2", 0.01)] * HAS_GPU])
def test_replayed_overlapped_steps_give_the_tokens_of_plain_torch(tiny, family, swap_gib):
    count = 16 if HAS_GPU else 8
    with running_group(tiny(family), attention="sdpa", **CRAMPED) as group:
        expected = run_busily(group, count)
    how = {"on_gpu": True} if HAS_GPU else {"capture": record, "overlap": True}
    with running_group(tiny(family), attention="triton", swap_gib=swap_gib, **CRAMPED, **how) as group:
        found = run_busily(group, count)
    assert group.ready[0].has_graphs and group.ready[0].overlaps and bool(group.load.swaps) == bool(swap_gib)
    assert found == [(tokens, pytest.approx(logprobs, abs=1e-4)) for tokens, logprobs in expected]


def test_padding_writes_only_to_the_spare_page(tiny):
    def mark(rank):
        for slot in rank.shard.cache.slots:
            slot.fill_(7)

    with running_group(tiny("llama"), capture=only_pad, prepare=mark, **CRAMPED) as group:
        group.generate([[1, 2, 3]], 1)
    for slot in group.ranks[0].shard.cache.slots:
        first, spare = (slot != 7).any(1).nonzero().flatten().tolist()
        assert first < spare == group.ready[0].shape.num_pages


def test_an_overlapped_step_is_launched_before_the_last_is_read(tiny):
    events = []

    def watch(rank):
        launch = rank.runner.launch

        def watched(plan):
            collect = launch(plan)
            events.extend("L" * bool(plan.segments))
            return lambda: events.extend("r" * bool(plan.segments)) or collect()

        rank.runner.launch = watched

    with running_group(tiny("llama"), overlap=True, prepare=watch) as group:
        group.generate([[1]], 4, repetition_penalty=2.0)
    assert "".join(events) == "LLrLrLrr"


@pytest.mark.parametrize(
    "read", [int, torch.Tensor.tolist, torch.Tensor.numpy, torch.nonzero, lambda x: x[x > 0], lambda x: torch.tensor(1)]
)
def test_the_recorder_refuses_what_a_graph_cannot_hold(read):
    x = torch.ones(1)
    with pytest.raises(HostRead):
        record(lambda: read(x))


def test_the_recorder_replays_tensors_but_not_python_values():
    x, out, factor = torch.ones(1), torch.zeros(1), [2]
    replay = record(lambda: out.copy_(x * factor[0]))
    x[0], factor[0] = 5, 100
    replay()
    assert out == 10


@pytest.mark.skipif(HAS_GPU, reason="needs the interpreter")
def test_a_host_read_in_a_step_fails_its_capture(tiny, monkeypatch):
    monkeypatch.setattr(TritonKernels, "rotary", lambda _, positions, *__: lambda rows: positions[0].item())
    with pytest.raises(HostRead), running_group(tiny("llama"), attention="triton", capture=record, **CRAMPED):
        pass


@pytest.mark.parametrize("limit", [1, 13, 256, 1000, 1 << 16])
def test_buckets_are_few_and_waste_little(limit):
    sizes = bucket_sizes(limit)
    assert sizes[-1] == limit and len(sizes) <= 84
    assert all(0 < larger - smaller <= max(16, smaller / 8) for smaller, larger in itertools.pairwise(sizes))


def test_graphs_are_refused_on_a_cpu(tiny):
    with pytest.raises(EngineError, match="the device is a CPU"), running_group(tiny("llama"), cuda_graphs=True):
        pass
