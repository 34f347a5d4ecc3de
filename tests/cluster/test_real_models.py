"""Real checkpoints against transformers, through real Ray actors and a real gRPC socket."""

from dataclasses import replace
from functools import cache

import pytest
import torch
import transformers

from shardstep import Client, Pool, Sampling, ShardstepError
from shardstep.cluster.models.files import ModelFiles
from shardstep.engine.kernels.native.build import runnable_variants
from support.models import GPT2, SMOL, reference, reference_logits
from support.pools import serving
from support.ranks import running_group

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ray_runtime")]

TEXTS = [
    "What is the capital of France?",
    "Write a Python function that reverses a linked list.",
    "A baker has 48 rolls and sells three quarters of them before noon. How many are left? Explain each step.",
    "Translate into German: The weather is lovely today, so we are going for a walk along the river.",
    "In 1969, the first people landed on the Moon. The mission",
    "Give me three tips for sleeping better.",
    "Explain why the sky is blue, for a child.",
    "The history of the printing press begins",
]


@cache
def tokenizer(model):
    return transformers.AutoTokenizer.from_pretrained(model)


def prompts(model):
    return [[{"role": "user", "content": text}] if model == SMOL else text for text in TEXTS]


def token_ids(model, prompt):
    if model == SMOL:
        return tokenizer(model).apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)
    return tokenizer(model).encode(prompt)


@cache
def greedy_reference(model):
    inputs = [torch.tensor([token_ids(model, prompt)]) for prompt in prompts(model)]
    return [
        reference(model).generate(ids, do_sample=False, max_new_tokens=24)[0, ids.shape[1] :].tolist() for ids in inputs
    ]


@pytest.mark.parametrize(("model", "tp"), [(SMOL, 2), (GPT2, 5)])
def test_fp32_gives_the_greedy_tokens_of_transformers(model, tp):
    with (
        Pool(model, tp=tp, dtype="float32", max_batch_tokens=48) as pool,
        serving(pool) as service,
        Client(service.address) as client,
    ):
        results = client.generate(prompts(model), Sampling(temperature=0, max_tokens=24))
        (flat,) = client.generate(["x"], Sampling(temperature=1e6, max_tokens=4, n=64, seed=0))
        assert len({worker.pid for worker in client.status().workers}) == tp
    assert [result.choices[0].token_ids for result in results] == greedy_reference(model)
    texts = [tokenizer(model).decode(ids, skip_special_tokens=True) for ids in greedy_reference(model)]
    assert [result.choices[0].text for result in results] == texts
    assert max(max(choice.token_ids) for choice in flat.choices) < reference(model).config.vocab_size


def agreement_with_fp32(model, has_bf16_dot, monkeypatch):
    """Of 1,200 greedy bf16 tokens. Matmuls with bf16 dot products round their inputs; any CPU can emulate them."""
    best = runnable_variants()[0]
    monkeypatch.setattr(
        "shardstep.engine.kernels.native.build.runnable_variants", lambda: [replace(best, has_bf16_dot=has_bf16_dot)]
    )
    inputs, agreed = [token_ids(model, prompt) for prompt in prompts(model)], []
    with running_group(model, dtype="bfloat16") as group:
        outcomes = group.generate(inputs, 150)
    for ids, outcome in zip(inputs, outcomes, strict=True):
        first_choices = reference_logits(model, ids + outcome.tokens[:-1])[len(ids) - 1 :].argmax(1)
        agreed.append(first_choices == torch.tensor(outcome.tokens))
    return float(torch.cat(agreed).float().mean())


@pytest.mark.parametrize("has_bf16_dot", [False, True])
@pytest.mark.parametrize("model", [SMOL, GPT2])
def test_bf16_nearly_always_picks_the_first_choice_of_fp32(model, has_bf16_dot, monkeypatch):
    agreement = agreement_with_fp32(model, has_bf16_dot, monkeypatch)
    print(f"{model}, bf16 dot products {has_bf16_dot}: {agreement:.2%}")
    assert agreement >= 0.99


def test_bf16_logprobs_have_the_same_bits_alone_and_in_a_batch_at_any_tp_while_a_ranks_bytes_fall():
    samplings = [Sampling(max_tokens=12, temperature=i % 2, top_p=0.9, seed=i, logprobs=2) for i in range(len(TEXTS))]
    runs, sizes = [], []
    for tp in (1, 2, 3):
        with Pool(SMOL, tp=tp, dtype="bfloat16", cache_tokens=4096, max_batch_tokens=40 * tp) as pool:
            runs.append([result.choices for result in pool.generate(prompts(SMOL), samplings)])
            runs.append(
                [pool.submit(*request).result().choices for request in zip(prompts(SMOL), samplings, strict=True)]
            )
            status = pool.status()
        assert status.exact
        sizes.append(
            [max(getattr(worker, name) for worker in status.workers) for name in ("weight_bytes", "cache_bytes")]
        )
    assert all(run == runs[0] for run in runs)
    assert sizes == [pytest.approx([size / tp for size in sizes[0]], rel=0.01) for tp in (1, 2, 3)]


def test_a_revision_on_the_hub_is_the_one_that_loads():
    commit = ModelFiles(GPT2, None, False).folder.name
    (path,) = ModelFiles(GPT2, commit, False).fetch_weights()
    assert path.endswith(f"{commit}/model.safetensors")
    with pytest.raises(ShardstepError, match="Cannot find the model"):
        ModelFiles(GPT2, "no-such-revision", False)
