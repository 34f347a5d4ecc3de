"""What a request does, through a pool and through a client alike."""

import asyncio
import gc
import math
import threading

import numpy
import pytest
import torch
from transformers import GenerationConfig

from shardstep import InvalidRequest, Sampling
from support.models import EOS, VOCABULARY, byte_tokenizer, random_ids, reference, reference_greedy, reference_logits
from support.pools import SLOW, greedy, is_empty, wait_until

TOKENIZER = byte_tokenizer()


def saying(output, prompt_length=1, **fields):
    """A sampling that makes the model give this text, or these ids, and then EOS."""
    token_ids = [*(TOKENIZER.encode(output) if isinstance(output, str) else output), EOS]
    return Sampling(processor_args={"force": {"token_ids": token_ids, "after": prompt_length}}, **fields)


def test_text_ids_and_messages_are_all_prompts(frontend, tiny):
    ids = TOKENIZER.encode("<user>hi<assistant>")
    prompts = ["<user>hi<assistant>", ids, numpy.array(ids), [{"role": "user", "content": "hi"}]]
    results = frontend.generate(prompts, greedy(8))
    assert [result.choices[0].token_ids for result in results] == [reference_greedy(tiny("llama"), ids, 8)] * 4
    assert {(r.usage.prompt_tokens, r.usage.completion_tokens, r.choices[0].finish_reason) for r in results} == {
        (19, 8, "length")
    }


def test_messages_may_have_parts_names_nulls_and_what_clients_echo(frontend):
    parts = [{"type": "text", "text": "12"}, {"type": "text", "text": "34", "image_url": None}]
    echo = {"role": "assistant", "content": "a", "refusal": None, "tool_calls": [], "parsed": {"a": 1}, "name": None}
    chat = [{"role": "developer", "content": numpy.array(parts)}, echo, {"role": "user", "content": [], "name": "Al"}]
    results = frontend.generate([chat, "<system>12\n34<assistant>a<user><assistant>"], greedy(8, logprobs=0))
    assert results[0].choices == results[1].choices


def test_only_requests_with_the_same_salt_share_a_prefix(frontend):
    prompt = f"{type(frontend).__name__:>13} with salt."
    results = [frontend.submit(prompt, greedy(1, cache_salt=salt)).result() for salt in ("a", "b", None, "a")]
    assert [result.usage.cached_tokens > 8 for result in results] == [False, False, False, True]


def test_special_tokens_can_be_kept_in_the_text(frontend):
    fields = {"max_tokens": 3, "ignore_eos": True}
    samplings = [saying("a<eos>b", **fields, skip_special_tokens=skips) for skips in (None, False)]
    assert [result.choices[0].text for result in frontend.generate(["x"] * 2, samplings)] == ["ab", "a<eos>b"]


def test_a_top_k_of_minus_one_keeps_all_tokens(frontend):
    results = frontend.generate(["a"] * 2, [Sampling(max_tokens=20, seed=1, top_k=top_k) for top_k in (-1, 0)])
    assert results[0].choices == results[1].choices and results[0].error is None


def test_results_come_in_input_order_each_with_its_own_sampling(frontend):
    results = frontend.generate(["z" * (30 - i) for i in range(20)], [greedy(1 + i) for i in range(20)])
    assert [(r.usage.prompt_tokens, r.usage.completion_tokens) for r in results] == [(30 - i, 1 + i) for i in range(20)]


@pytest.mark.parametrize("bare", ["hello", [1, 2], [{"role": "user", "content": "hi"}], None])
def test_generate_refuses_a_bare_prompt(frontend, bare):
    with pytest.raises(InvalidRequest, match="list of prompts"):
        frontend.generate(bare)


def test_a_result_carries_the_seed_that_gives_it_again(frontend):
    first, second = frontend.generate(["a", "a"], Sampling(max_tokens=20, top_k=50, top_p=0.95, ignore_eos=True))
    again = frontend.submit(
        "a", Sampling(max_tokens=20, top_k=50, top_p=0.95, ignore_eos=True, seed=first.seed)
    ).result()
    assert again.choices == first.choices != second.choices


@pytest.mark.parametrize(
    "fields", [{"temperature": 1e-4}, {"temperature": 1e-40}, {"top_p": 1e-9}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1}]
)
def test_tiny_values_act_as_greedy(frontend, fields):
    results = frontend.generate(["a", "a"], [greedy(20), greedy(20, **{"temperature": 1, **fields})])
    assert results[0].choices == results[1].choices


@pytest.mark.parametrize(
    ("prompt", "fields", "cause"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        (None, {}, "prompt must be"),
        ("\ud800", {}, "not valid Unicode"),
        ([1, -1], {}, "token id in prompt .* not -1"),
        ([1.5], {}, "token id in prompt"),
        ([10**5000], {}, "huge integer"),
        ([VOCABULARY], {}, f"id {VOCABULARY}; the model's ids end at {VOCABULARY - 1}"),
        ([{"role": "user"}], {}, "role and content"),
        ([{"role": "user", "content": None}], {}, "content must be text"),
        ([{"role": "user", "content": ""}] * 300, {}, "300 messages"),
        ("x" * 256, {}, "256 tokens; the context holds 256"),
        ("x" * 10**6, {}, "1,000,000 characters"),
        ("a", {"stop_token_ids": [-1]}, "stop_token_ids"),
        ("a", {"stop_token_ids": [VOCABULARY]}, "stop_token_ids"),
        ("a", {"logit_bias": {-1: 1}}, "logit_bias"),
        ("a", {"logit_bias": {VOCABULARY: 1}}, "logit_bias"),
        ("a", {"logit_bias": {1: math.nan}}, "logit_bias"),
        ("a", {"temperature": -1}, "temperature"),
        ("a", {"temperature": math.nan}, "temperature"),
        ("a", {"temperature": "hot"}, "temperature"),
        ("a", {"top_p": -0.1}, "top_p"),
        ("a", {"top_k": -2}, "top_k"),
        ("a", {"top_p": 1.1}, "top_p"),
        ("a", {"top_k": 2.5}, "top_k"),
        ("a", {"max_tokens": 0}, "max_tokens"),
        ("a", {"max_tokens": True}, "max_tokens"),
        ("a", {"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
        ("a", {"seed": 2**64}, "seed"),
        ("a", {"n": 0}, "n must"),
        ("a", {"stop": [""]}, "stop string"),
        ("a", {"logprobs": 21}, "logprobs"),
        ("a", {"repetition_penalty": 0}, "repetition_penalty"),
        ("a", {"processor_args": {"os:system": {}}}, "not one of the pool's"),
        ("a", {"processor_args": {"slow": {"second": 1}}}, "slow refused its arguments"),
        ("a", {"processor_args": {"slow": {"seconds": print}}}, "plain data"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) and value.isascii() else "",
)
def test_a_bad_request_is_refused_alone_before_any_rank_sees_it(frontend, pool, prompt, fields, cause):
    num_sent = pool._driver.dispatcher._ledger._router._next_id
    with pytest.raises(InvalidRequest, match=cause):
        frontend.submit(prompt, Sampling(**fields))
    good, bad = frontend.generate(["a", prompt], [greedy(2), Sampling(**fields)])
    assert good.error is None and good.usage.completion_tokens == 2
    assert bad.error.code == "invalid_request" and bad.choices == []
    assert pool._driver.dispatcher._ledger._router._next_id == num_sent + 1


def test_an_id_is_refused_while_it_is_live_and_free_right_after_a_cancel(frontend):
    expected = frontend.submit("b", greedy(30)).result().choices
    for _ in range(3):
        first = frontend.submit("a", SLOW, request_id="naïve id")
        with pytest.raises(InvalidRequest, match="still open"):
            frontend.submit("b", greedy(30), request_id="naïve id")
        next(iter(first))
        first.cancel()
        second = frontend.submit("b", greedy(30), request_id="naïve id")
        first.cancel()
        assert second.result().choices == expected
        assert first.result().choices[0].finish_reason == "cancelled"


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("chunks_first", [0, 4])
def test_a_cancel_ends_every_choice_once(frontend, n, chunks_first):
    handle = frontend.submit("a" * 9, Sampling(**vars(SLOW) | {"n": n}))
    chunks = iter(handle)
    seen = [next(chunks) for _ in range(chunks_first)]
    handle.cancel()
    seen += chunks
    assert sorted((c.index, c.finish_reason) for c in seen if c.finish_reason) == [(i, "cancelled") for i in range(n)]
    assert [chunk.usage is not None for chunk in seen] == [False] * (len(seen) - 1) + [True]
    assert seen[-1].usage.completion_tokens == sum(len(chunk.token_ids) for chunk in seen)


def test_a_late_cancel_does_nothing(frontend):
    handle = frontend.submit("a", greedy(3))
    result = handle.result()
    handle.cancel()
    assert handle.result() == result


def test_leaving_a_stream_cancels_it(frontend, pool):
    stream = frontend.stream("a", SLOW)
    for _ in stream:
        break
    wait_until(lambda: is_empty(pool), seconds=5)
    assert stream._handle.result().choices[0].finish_reason == "cancelled"


def test_a_deadline_ends_a_request_with_what_it_has(frontend):
    handle = frontend.submit("a", SLOW, timeout=1)
    with pytest.raises(TimeoutError):
        handle.result(timeout=0.01)
    (choice,) = handle.result().choices
    assert choice.finish_reason == "timeout" and len(choice.token_ids) < 25


def test_chunks_join_to_the_result(frontend):
    handle = frontend.submit("a", saying("né 世界 🎉", n=2, logprobs=1, timestamps=True))
    chunks, result = list(handle), handle.result()
    for choice in result.choices:
        own = [chunk for chunk in chunks if chunk.index == choice.index]
        assert "".join(chunk.text for chunk in own) == choice.text == "né 世界 🎉"
        for name in ("token_ids", "logprobs", "top_logprobs", "timestamps"):
            assert [item for chunk in own for item in getattr(chunk, name)] == getattr(choice, name)
        assert choice.token_ids[-1] == EOS and choice.finish_reason == "stop"
        assert choice.timestamps == sorted(choice.timestamps) and len(choice.timestamps) == len(choice.token_ids)
    assert 0 < result.timings.queued <= result.timings.first_token <= result.timings.total
    assert (chunks[-1].usage, chunks[-1].seed) == (result.usage, result.seed)


def test_asyncio_can_await_and_iterate(frontend, pool):
    async def main():
        results = await asyncio.gather(*(frontend.submit("a", saying(text)) for text in ("one", "two")))
        streamed = [chunk.text async for chunk in frontend.stream("a", saying("three"))]
        async for _ in frontend.stream("a", SLOW):
            break
        await asyncio.to_thread(wait_until, lambda: is_empty(pool), 5)
        return [result.choices[0].text for result in results], "".join(streamed)

    assert asyncio.run(main()) == (["one", "two"], "three")


def test_a_callback_that_blocks_or_raises_harms_nobody(frontend):
    released, seen = threading.Event(), []
    handle = frontend.submit("a", SLOW)
    for callback in (
        lambda _: 1 / 0,
        lambda done: seen.append(done.result()),
        lambda _: seen.append(released.wait(30)),
    ):
        handle.add_done_callback(callback)
    handle.cancel()
    assert frontend.submit("a", greedy(2)).result(timeout=20).error is None
    released.set()
    wait_until(lambda: len(seen) == 2)
    handle.add_done_callback(lambda done: seen.append(done.result()))
    assert seen == [handle.result(), True, handle.result()]


def test_the_garbage_collector_cancels_a_stream_without_entering_the_pool_from_within(pool):
    cycle = [pool.stream("a", SLOW)]
    handle = cycle[0]._handle
    cycle.append(cycle)
    with pool._driver.dispatcher._delivery_lock:
        del cycle
        gc.collect()
        assert not handle.done()
    assert handle.result(timeout=math.inf).choices[0].finish_reason == "cancelled"


def test_a_bias_beyond_any_float_bans_the_token(frontend):
    (first,) = frontend.submit("a", greedy(1)).result().choices[0].token_ids
    assert frontend.submit("a", greedy(1, logit_bias={first: -(10**400)})).result().choices[0].token_ids != [first]


def test_a_processors_error_may_hold_any_text(frontend):
    result = frontend.submit("a", Sampling(processor_args={"fail": {"message": "\ud800" * 10**4}})).result()
    assert "ValueError: \\ud800" in result.error.message


def test_a_stop_string_across_tokens_is_left_out_and_its_last_token_counted(frontend):
    result = frontend.submit("a", saying("one EN two END three", stop=["END", "three"])).result()
    assert (result.choices[0].text, result.choices[0].finish_reason) == ("one EN two ", "stop")
    assert result.choices[0].token_ids == TOKENIZER.encode("one EN two END")
    assert result.usage.completion_tokens == 14


def test_text_held_for_a_stop_string_comes_out_at_the_end(frontend):
    assert frontend.submit("a", saying("the EN", stop="END")).result().choices[0].text == "the EN"


def test_min_tokens_outlasts_eos_and_stop_strings(frontend):
    (choice,) = frontend.submit("a", Sampling(min_tokens=5, logit_bias={EOS: 100})).result().choices
    assert len(choice.token_ids) == 6 and choice.token_ids.index(EOS) == 5
    assert frontend.submit("a", saying("a.b.c.d", stop=".", min_tokens=3)).result().choices[0].text == "a.b"


def test_ignore_eos_keeps_the_callers_own_stop_ids_and_an_unknown_id_gives_no_text(frontend):
    a, b, c = TOKENIZER.encode("abc")
    (choice,) = (
        frontend.submit("a", saying([a, EOS, VOCABULARY - 1, b, c, a], ignore_eos=True, stop_token_ids=[c]))
        .result()
        .choices
    )
    assert (choice.text, len(choice.token_ids), choice.finish_reason) == ("ab", 5, "stop")


def test_output_that_reaches_the_context_limit_ends_with_length(frontend):
    result = frontend.submit("x" * 250, greedy(1000)).result()
    assert (result.usage.completion_tokens, result.choices[0].finish_reason) == (6, "length")


def test_logprobs_match_the_reference_also_when_the_prompt_is_cached(frontend, tiny):
    prompt = random_ids(130, seed=0)  # More positions than are scored in one turn.
    frontend.submit(prompt, greedy(1)).result()
    result = frontend.submit(prompt, greedy(5, logprobs=3, prompt_logprobs=2, repetition_penalty=3.0)).result()
    ids = prompt + result.choices[0].token_ids
    expected = reference_logits(tiny("llama"), ids[:-1]).log_softmax(1)
    assert result.prompt_logprobs[0] is None and result.prompt_top_logprobs[0] is None
    found = result.prompt_logprobs[1:] + result.choices[0].logprobs
    assert found == pytest.approx(expected[range(134), ids[1:]].tolist(), abs=1e-4)
    for row, top in zip(expected, result.prompt_top_logprobs[1:] + result.choices[0].top_logprobs, strict=True):
        values, indices = row.topk(len(top))
        assert list(top) == indices.tolist() and list(top.values()) == pytest.approx(values.tolist(), abs=1e-4)
    assert (len(result.prompt_top_logprobs[1]), len(result.choices[0].top_logprobs[0])) == (2, 3)


def test_the_next_turn_hits_the_earlier_prompt_and_output(frontend):
    first = frontend.submit("turn", Sampling(max_tokens=21, ignore_eos=True)).result()
    second = frontend.submit([*TOKENIZER.encode("turn"), *first.choices[0].token_ids, 5, 6], greedy(1)).result()
    assert second.usage.cached_tokens == 24


@pytest.mark.parametrize("stop", [None, "!"])
def test_pages_are_held_until_they_are_released(frontend, stop):
    frontend.submit("a", saying("held back!", stop=stop), request_id="held", hold=600).result()
    frontend.submit("b", greedy(20)).result()
    assert frontend.status().pages_in_use == 3
    frontend.release("held")


def test_a_hold_ends_by_itself(frontend, pool):
    frontend.submit("a", greedy(9), hold=1).result()
    assert frontend.status().pages_in_use == 3
    wait_until(lambda: is_empty(pool))


def test_a_generation_config_and_a_processor_of_transformers_give_its_own_output(frontend, tiny):
    config = GenerationConfig(
        do_sample=False, max_new_tokens=40, min_new_tokens=40, repetition_penalty=1.3, suppress_tokens=[7]
    )
    prompt = random_ids(9, seed=1)
    expected = reference(tiny("llama")).generate(torch.tensor([prompt]), config)[0, 9:].tolist()
    assert frontend.submit(prompt, config).result().choices[0].token_ids == expected
    expected = reference(tiny("llama")).generate(torch.tensor([prompt]), max_new_tokens=60, no_repeat_ngram_size=1)
    sampling = Sampling(
        temperature=0, max_tokens=60, processor_args={"NoRepeatNGramLogitsProcessor": {"ngram_size": 1}}
    )
    assert frontend.submit(prompt, sampling).result().choices[0].token_ids == expected[0, 9:].tolist()


def test_a_generation_config_field_that_we_lack_is_refused_by_name(frontend):
    with pytest.raises(
        InvalidRequest, match=r"max_length=9 \(use max_new_tokens\), num_beams=2, no_repeat_ngram_size=3"
    ):
        frontend.submit("a", GenerationConfig(max_length=9, num_beams=2, no_repeat_ngram_size=3, typical_p=1.0))


def test_a_token_id_of_zero_in_a_generation_config_is_not_taken_for_unset(frontend):
    with pytest.raises(InvalidRequest, match="forced_eos_token_id=0"):
        frontend.submit("a", GenerationConfig(forced_eos_token_id=0))


def test_a_processor_that_raises_fails_only_its_request(frontend):
    good, bad = frontend.generate(["a", "a"], [greedy(9), saying("ok", ignore_eos=True)])
    assert good.error is None and good.usage.completion_tokens == 9
    assert (bad.choices[0].text, bad.choices[0].finish_reason) == ("ok", "error")
    assert "support.processors:force failed: IndexError" in bad.error.message
