"""The sampler of every backend, against transformers' logits processors."""

import itertools
from array import array

import pytest
import torch
import transformers

from shardstep.engine.collectives.interface import Solo
from shardstep.engine.core.history import History
from shardstep.engine.core.limits import CacheShape, Limits
from shardstep.engine.core.messages import NO_TOKEN, RequestTag, Segment
from shardstep.engine.core.rule import SamplingRule
from shardstep.engine.sampling.sampler import LogitsRow, Sampler, read_samples
from shardstep.engine.step.inputs import StepInputs
from support.gpu import HAS_GPU
from support.kernels import BACKENDS, NATIVE, make_kernels, marked

every_backend = pytest.mark.parametrize("backend", [marked(name) for name in BACKENDS if name != "eager"])
# Thousands of rows are too many for Triton's interpreter.
quick_backends = pytest.mark.parametrize("backend", [marked(name) for name in (*NATIVE, "sdpa", *["triton"] * HAS_GPU)])

LOGITS = 2 * torch.randn(77, generator=torch.Generator().manual_seed(0))
ORDER = LOGITS.argsort(descending=True).tolist()
PROMPT, OUTPUT = [ORDER[0], ORDER[60]], [ORDER[1], ORDER[2], ORDER[2]]


def sample(backend, logits, rules, given_id=None):
    history, last = History(PROMPT + OUTPUT, len(PROMPT)), array("i", OUTPUT[-1:])
    segments = [
        Segment(0, len(history.token_ids) - 1, last, [], rule, range(0), True, history, RequestTag()) for rule in rules
    ]
    kernels, count = make_kernels(backend, "float32"), len(rules)
    inputs = StepInputs(Limits(count, 1), CacheShape(1, (None,), 1), 1, count, kernels.device)
    vocabulary = [range(logits.shape[-1])]
    sampler = Sampler(vocabulary, inputs.for_sampler, kernels, Solo(kernels.device), None, uses_candidates=False)
    sampler.own_logits.copy_(logits)
    logits_rows = [LogitsRow(segment, 0, given_id) for segment in segments]
    logits_batch = sampler.describe(logits_rows)
    inputs.stage([], 1, [logits_batch])
    errors, picks = sampler.sample(logits_rows, logits_batch), sampler.picks
    return read_samples(picks.cpu().numpy(), logits_batch.draws, errors)


def presence_and_frequency(_, scores):
    return scores - torch.zeros(77).index_put((torch.tensor(OUTPUT[:2]),), torch.tensor([0.5 + 0.7, 0.5 + 2 * 0.7]))


@quick_backends
@pytest.mark.parametrize(
    ("rule", "processors"),
    [
        ({}, []),
        ({"temperature": 0.6}, [transformers.TemperatureLogitsWarper(0.6)]),
        ({"top_k": 5}, [transformers.TopKLogitsWarper(5)]),
        ({"top_p": 0.7}, [transformers.TopPLogitsWarper(0.7)]),
        ({"min_p": 0.2}, [transformers.MinPLogitsWarper(0.2)]),
        ({"presence_penalty": 0.5, "frequency_penalty": 0.7}, [presence_and_frequency]),
        (
            {"stop_token_ids": ORDER[:2], "min_length": 6},
            [transformers.MinLengthLogitsProcessor(6, ORDER[:2])],
        ),
        (
            {
                "bias_ids": [ORDER[60]],
                "bias_values": [9.0],
                "repetition_penalty": 1.6,
                "temperature": 1.5,
                "top_k": 20,
                "top_p": 0.8,
            },
            [
                transformers.SequenceBiasLogitsProcessor({(ORDER[60],): 9.0}),
                transformers.RepetitionPenaltyLogitsProcessor(1.6),
                transformers.TemperatureLogitsWarper(1.5),
                transformers.TopKLogitsWarper(20),
                transformers.TopPLogitsWarper(0.8),
            ],
        ),
    ],
)
def test_tokens_follow_the_distribution_of_transformers(backend, rule, processors):
    scores = LOGITS[None].clone()
    for processor in processors:
        scores = processor(torch.tensor([PROMPT + OUTPUT]), scores)
    expected, count = scores[0].softmax(0), 6000
    samples = sample(
        backend, LOGITS, [SamplingRule(**{"temperature": 1.0, **rule}, seed=seed) for seed in range(count)]
    )
    counts = torch.bincount(torch.tensor([each.token_id for each in samples]), minlength=len(LOGITS))
    assert not counts[expected == 0].any()
    deviations = (counts - count * expected).abs() / (count * expected + 1).sqrt()
    assert deviations.max() < 4


@pytest.mark.gpu
@pytest.mark.parametrize("size", [77, 20_000])
def test_triton_picks_the_tokens_of_plain_torch(size):
    logits = (3 * torch.randn(size, generator=torch.Generator().manual_seed(0))).round(decimals=1)  # With ties.
    logits[::7] = -torch.inf
    filters = [{}, {"top_k": 9}, {"top_p": 0.8}, {"min_p": 0.05}, {"top_k": 30, "top_p": 0.6, "min_p": 0.01}]
    rules = [
        SamplingRule(temperature=temperature, seed=seed, num_alternatives=seed % 4, **fields)
        for seed, (temperature, fields) in enumerate(itertools.product([0.0, 0.5, 1.0, 1.7], filters))
    ]
    rules.append(SamplingRule(temperature=1e300, top_k=1, num_alternatives=20))
    for found, expected in zip(sample("triton", logits, rules), sample("sdpa", logits, rules), strict=True):
        assert found[:2] == (expected.token_id, pytest.approx(expected.logprob, abs=1e-5))
        assert found.alternatives == [(i, pytest.approx(logprob, abs=1e-5)) for i, logprob in expected.alternatives]


@every_backend
def test_rules_mixed_in_a_batch_give_what_each_gives_alone(backend):
    rules = [
        SamplingRule(temperature=float(seed % 3), seed=seed, num_alternatives=seed % 4 - 1, **extra)
        for seed, extra in enumerate(
            [
                {},
                {"top_p": 0.5},
                {"repetition_penalty": 5.0},
                {"bias_ids": [3], "bias_values": [20.0]},
                {"frequency_penalty": 3.0},
            ]
            * 3
        )
    ]
    assert sample(backend, LOGITS, rules) == [sample(backend, LOGITS, [rule])[0] for rule in rules]


@every_backend
def test_logprobs_are_the_models_own_whatever_the_rule(backend):
    rule = SamplingRule(
        temperature=0.3, bias_ids=[ORDER[40]], bias_values=[50.0], num_alternatives=3, num_prompt_alternatives=0
    )
    (sampled,), (scored,) = sample(backend, LOGITS, [rule]), sample(backend, LOGITS, [rule], given_id=5)
    logprobs = LOGITS.log_softmax(0).tolist()
    assert sampled[:2] == (ORDER[40], pytest.approx(logprobs[ORDER[40]], abs=1e-5))
    assert sampled.alternatives == [(token_id, pytest.approx(logprobs[token_id], abs=1e-5)) for token_id in ORDER[:3]]
    assert scored[:2] == (5, pytest.approx(logprobs[5], abs=1e-5))


@every_backend
@pytest.mark.parametrize(
    ("rule", "processor"),
    [
        ({}, lambda _, scores: scores),
        ({"top_k": 3}, transformers.TopKLogitsWarper(3)),
        ({"top_p": 0.6}, transformers.TopPLogitsWarper(0.6)),
        ({"min_p": 0.3}, transformers.MinPLogitsWarper(0.3)),
    ],
)
def test_processed_logprobs_are_those_of_the_draw(backend, rule, processor):
    bias = {"bias_ids": [ORDER[1]], "bias_values": [-50.0]}
    rule = SamplingRule(temperature=0.8, num_alternatives=9, processes_logprobs=True, **bias, **rule)
    (sampled,) = sample(backend, LOGITS, [rule])
    logprobs = processor(None, (LOGITS - 50 * (torch.arange(77) == ORDER[1]))[None] / 0.8)[0].log_softmax(0).tolist()
    kept = [each for each in ORDER[:10] if logprobs[each] > -40]
    assert sampled.logprob == pytest.approx(logprobs[sampled.token_id], abs=1e-5)
    assert sampled.alternatives == [(each, pytest.approx(logprobs[each], abs=1e-5)) for each in kept]


@every_backend
@pytest.mark.parametrize("rule", [{"top_p": 1e-300}, {"top_k": 1}, {"min_p": 1.0}, {"temperature": 2e-4}])
def test_the_narrowest_filters_are_greedy(backend, rule):
    rules = [SamplingRule(**{"temperature": 1.0, **rule}, seed=seed) for seed in range(50)]
    assert {each.token_id for each in sample(backend, LOGITS, rules)} == {ORDER[0]}


@every_backend
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_give_no_token(backend, value):
    rules = [SamplingRule(), SamplingRule(temperature=1.0, num_alternatives=2)]
    for each in sample(backend, LOGITS.index_fill(0, torch.tensor(76), value), rules):
        assert each.token_id == NO_TOKEN and "not finite" in each.error
