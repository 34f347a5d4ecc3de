"""A request is charged for what it costs, and no request or key can use up another's share."""

from array import array
from dataclasses import replace

import pytest

from shardstep import InvalidRequest, Overloaded, Sampling
from shardstep.cluster.admission import admitter as admission
from shardstep.cluster.api.checks import check_request
from shardstep.cluster.dispatcher import Dispatcher
from shardstep.cluster.requests.quota import Quota
from shardstep.engine.core.messages import Admit, Load, Output, Report, Sample
from shardstep.engine.core.rule import SamplingRule
from shardstep.worker.wire import pack_command
from support.driver_simulator import TOKENIZER
from support.memory import in_own_process, traced
from support.models import VOCABULARY
from support.pools import SLOW, greedy, is_empty, wait_until

FULL_BIAS = SamplingRule(bias_ids=array("i", range(49_152)), bias_values=array("f", [1.0]) * 49_152)


class Bench:
    def __init__(self, max_queue=1000, max_bytes=32 << 20):
        self.commands = []
        self.dispatcher = Dispatcher([self.commands.append], TOKENIZER, Quota(max_queue, max_bytes))
        self.dispatcher.note_serving(0, 0, None)

    def submit(self, owner="", length=5, num_choices=1, rule=None, sampling=None):
        request = replace(check_request([1], sampling, None, 0, None, None), owner=owner)
        command = Admit(0, array("i", [1]) * length, length, length + 9999, rule or SamplingRule(), num_choices)
        handle = self.dispatcher.open(request, command, 0)
        return handle

    def fill(self, **request):
        handles = []
        with pytest.raises(Overloaded) as refusal:
            for _ in range(9999):
                handles.append(self.submit(**request))
        return handles, str(refusal.value)


@pytest.mark.parametrize(
    "costly",
    [
        {"length": 100_000},
        {"length": 4000, "num_choices": 256},
        {"rule": FULL_BIAS},
        {"rule": SamplingRule(stop_token_ids=array("i", range(49_000)))},
        {"rule": SamplingRule(grammar="a" * 65_000)},
        {"sampling": Sampling(stop=[f"{i:256}" for i in range(64)])},
    ],
    ids=["tokens", "choices", "bias", "stop ids", "grammar", "stop strings"],
)
def test_the_queue_is_bounded_in_bytes_and_still_takes_small_requests_and_other_keys(costly):
    bench = Bench()
    handles, message = bench.fill(owner="a", **costly)
    assert len(handles) < 500 and "The limit is 32 MiB" in message
    bench.submit("a")
    assert len(bench.fill(owner="b", **costly)[0]) >= len(handles) // 2
    for handle in handles:
        handle.cancel()
    bench.submit("a", **costly)


def test_a_key_that_fills_the_queue_leaves_each_other_key_its_part():
    bench = Bench(max_queue=60)
    assert [len(bench.fill(owner=owner)[0]) for owner in "abcdef"] == [60, 30, 20, 10, 3, 2]


def test_a_replay_sends_a_request_s_prompt_and_rule_once():
    bench = Bench()
    bench.submit(length=4000, num_choices=256, rule=FULL_BIAS)
    first = len(pack_command(bench.commands.pop()))
    bench.dispatcher.note_report(0, Report([], [], [Output(i, Sample(1), None) for i in range(256)], Load()))
    bench.dispatcher.note_failure(0, "Killed.")
    bench.dispatcher.note_serving(0, 0, None)
    assert first < len(b"".join(map(pack_command, bench.commands))) < first + 256 * (5 + 4)  # A header, and one id.


@in_own_process
def test_a_token_with_20_alternatives_is_kept_in_a_few_hundred_bytes():
    bench = Bench()
    handle = bench.submit(sampling=Sampling(logprobs=20))
    with traced() as memory:
        for position in range(2000):
            alternatives = [(1000 + position + i, -i / 4) for i in range(20)]
            bench.dispatcher.note_report(0, Report([], [], [Output(0, Sample(1, -0.5, alternatives), None)], Load()))
    handle.cancel()
    assert memory.held / 2000 < 300 and handle.result().choices[0].top_logprobs[-1] == dict(alternatives)


def test_an_answer_s_logprobs_are_bounded(pool, monkeypatch):
    monkeypatch.setattr(admission, "MAX_LOGPROBS", 2 * 21 * 7)
    sampling = Sampling(n=2, logprobs=20, ignore_eos=True)
    with pytest.raises(InvalidRequest, match="336 logprobs, alternatives included; the limit is 294"):
        pool.submit("a", replace(sampling, max_tokens=8))
    choice = pool.submit("a", sampling).result().choices[0]
    assert (len(choice.top_logprobs), choice.finish_reason) == (7, "length")


def test_a_small_request_does_not_wait_for_one_with_all_the_slots_and_changes_none_of_its_bits(pool):
    many, small = Sampling(n=256, max_tokens=12, seed=1, ignore_eos=True, logprobs=0), greedy(3)
    alone = [pool.submit("a", sampling).result().choices for sampling in (many, small)]
    endless = pool.submit("b", replace(many, max_tokens=200))
    next(iter(endless))
    beside = [result.choices for result in pool.generate(["a"] * 2, [many, small])]
    assert beside == alone and not endless.done()
    endless.cancel()
    wait_until(lambda: is_empty(pool))


def test_rows_that_are_put_off_come_out_the_same_and_a_plain_request_overtakes_them(pool):
    slow = replace(SLOW, n=2, max_tokens=6, seed=3, logprobs=0)
    expected = pool.submit("a", replace(slow, processor_args=None)).result().choices
    handle = pool.submit("a", slow)
    next(iter(handle))
    assert pool.submit("b", greedy(30)).result().error is None and not handle.done()
    assert handle.result().choices == expected


def test_long_lists_of_biases_and_stop_ids_act_as_short_ones_do(pool):
    ids = range(VOCABULARY)
    sampling = Sampling(n=3, max_tokens=9, seed=2, ignore_eos=True, logit_bias={5: 4.0, 9: -2.0})
    long_bias = replace(sampling, logit_bias=dict.fromkeys(ids, 0.0) | sampling.logit_bias)
    short, long = pool.generate(["a"] * 2, [sampling, long_bias])
    assert short.choices == long.choices
    stopping = Sampling(n=3, min_tokens=4, stop_token_ids=[i for i in ids if i != 7], logit_bias={8: 99.0})
    assert [choice.token_ids for choice in pool.submit("a", stopping).result().choices] == [[7, 7, 7, 7, 8]] * 3
