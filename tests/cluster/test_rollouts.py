"""What a trainer reads: token ids, and logprobs that agree with how the tokens were sampled."""

import json
from dataclasses import replace

import pytest
import torch
from transformers import generation

from shardstep import InvalidRequest, Sampling
from support.models import random_ids, reference_logits

PROMPT = random_ids(21, 5)
SAMPLED = Sampling(max_tokens=12, ignore_eos=True, seed=3, logprobs=5)


def test_scoring_an_answer_gives_the_bits_of_its_sampling(frontend):
    for choice in frontend.submit(PROMPT, replace(SAMPLED, n=3, temperature=0.7, top_p=0.9)).result().choices:
        scored = frontend.submit(PROMPT + choice.token_ids, Sampling(max_tokens=1, prompt_logprobs=5)).result()
        assert scored.prompt_logprobs[len(PROMPT) :] == choice.logprobs
        assert scored.prompt_top_logprobs[len(PROMPT) :] == choice.top_logprobs


def test_processed_logprobs_are_those_of_transformers_processors(frontend, tiny):
    raw = replace(SAMPLED, temperature=0.4, top_k=9, top_p=0.7, min_p=0.1, repetition_penalty=1.3)
    (choice,) = frontend.submit(PROMPT, replace(raw, logprobs_mode="processed")).result().choices
    assert choice.token_ids == frontend.submit(PROMPT, raw).result().choices[0].token_ids
    process = generation.LogitsProcessorList(
        [
            generation.RepetitionPenaltyLogitsProcessor(1.3),
            generation.TemperatureLogitsWarper(0.4),
            generation.TopKLogitsWarper(9),
            generation.TopPLogitsWarper(0.7),
            generation.MinPLogitsWarper(0.1),
        ]
    )
    token_ids = PROMPT + choice.token_ids
    logits = reference_logits(tiny("llama"), token_ids)
    for at, (logprob, top) in enumerate(zip(choice.logprobs, choice.top_logprobs, strict=True), len(PROMPT)):
        expected = process(torch.tensor([token_ids[:at]]), logits[at - 1 : at])[0].log_softmax(0)
        assert logprob == pytest.approx(float(expected[token_ids[at]]), abs=1e-4)
        kept = {int(each): float(value) for value, each in zip(*expected.topk(5), strict=True) if value.isfinite()}
        assert top == pytest.approx(kept, abs=1e-4)


def test_processing_changes_no_bit_of_a_plain_draw_and_a_greedy_one_is_certain(pool):
    processed = replace(SAMPLED, logprobs_mode="processed")
    assert pool.submit(PROMPT, processed).result().choices == pool.submit(PROMPT, SAMPLED).result().choices
    (choice,) = pool.submit(PROMPT, replace(processed, temperature=0)).result().choices
    assert choice.logprobs == [0] * 12 and choice.top_logprobs == [{each: 0} for each in choice.token_ids]
    with pytest.raises(InvalidRequest, match="raw or processed"):
        pool.submit(PROMPT, Sampling(logprobs_mode="cooked"))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"])
def test_every_route_gives_token_ids_and_the_version(path, stream, http, pool):
    chat = [{"role": "user", "content": "Hello"}]
    prompt_ids = pool._driver.tokenize(chat)
    body = {"/v1/completions": {"prompt": prompt_ids}, "/v1/responses": {"input": chat}}.get(path, {"messages": chat})
    body |= {"max_output_tokens" if "input" in body else "max_tokens": 12, "ignore_eos": True, "seed": 3}
    text = http.post(path, json=body | {"return_token_ids": True, "stream": stream, "cache_salt": "run 1"}).text
    found = {"prompt_token_ids": [], "token_ids": [], "weights_version": []}

    def collect(fields):
        for name in found.keys() & fields:
            found[name] += fields[name] if isinstance(fields[name], list) else [fields[name]]

    for line in text.splitlines():
        if "{" in line:
            json.loads(line.removeprefix("data: "), object_hook=collect)
    token_ids = pool.submit(chat, SAMPLED).result().choices[0].token_ids
    assert found == {"prompt_token_ids": prompt_ids, "token_ids": token_ids, "weights_version": [0]}
