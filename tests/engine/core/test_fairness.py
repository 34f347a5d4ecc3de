"""No request or key can keep the others out. A simulation names its seed, and `simulate_fairness(seed)` replays it."""

from array import array
from collections import Counter

import pytest

from shardstep.engine.core.limits import CacheShape, Limits
from shardstep.engine.core.rule import SamplingRule
from shardstep.engine.core.scheduler import Scheduler
from shardstep.engine.core.shares import Shares
from shardstep.worker.wire import Reader, pack_command
from support.fairness_simulator import Stepper, admit, simulate_fairness
from support.memory import in_own_process, traced

SEEDS = range(400)


def test_a_small_request_starts_within_a_few_steps_and_then_misses_none():
    reached = sum(map(simulate_fairness, SEEDS), Counter())
    assert min(reached[path] for path in ("choices", "requests", "prompt", "displaced")) > 100


def test_the_simulator_notices_first_come_first_served(monkeypatch):
    monkeypatch.setattr(Scheduler, "_admit_early", lambda self, draft: None)
    with pytest.raises(AssertionError, match="kept waiting"):
        for seed in SEEDS:
            simulate_fairness(seed)


def make_stepper(pages=10_000, slots=32):
    return Stepper(Limits(64, slots), CacheShape(4, (None,), pages))


def settle(stepper, *commands):
    """How many tokens a step gives to each thousand of sequence ids, a little after the commands."""
    stepper.step(*commands)
    for _ in range(30):
        stepper.step()
    return Counter(sequence_id // 1000 for sequence_id in stepper.step())


def test_slots_are_shared_between_keys_and_then_between_a_key_s_requests():
    stepper = make_stepper()
    assert settle(stepper, admit(0, 3, 999, 64, owner="a")) == {0: 32}
    assert settle(stepper, admit(1000, 3, 999, 64, owner="a")) == {0: 16, 1: 16}
    singles = [admit(2000 + i, 3, 999, owner="b", priority=9) for i in range(99)]
    assert settle(stepper, *singles) == {0: 8, 1: 8, 2: 16}
    preemptions = stepper.scheduler.load.preemptions
    assert settle(stepper) == {0: 8, 1: 8, 2: 16} and stepper.scheduler.load.preemptions == preemptions


def test_pages_are_shared_between_keys():
    stepper = make_stepper(pages=400)
    assert settle(stepper, *(admit(i, 81, 999, owner="a") for i in range(40)))[0] > 12
    served = settle(stepper, *(admit(1000 + i, 81, 999, owner="b") for i in range(40)))
    assert served[1] >= 6 and abs(served[0] - served[1]) <= 2


def test_keys_that_prefill_share_a_step_s_tokens():
    stepper = make_stepper()
    stepper.step(admit(0, 2000, 1, owner="a"))
    stepper.step(admit(1, 2000, 1, owner="b"))
    stepper.step()
    assert [len(segment.token_ids) for segment in stepper.plan.segments] == [32, 32]


def test_one_key_s_long_prompts_take_turns():
    stepper = make_stepper()
    stepper.step(admit(0, 2000, 1), admit(1, 2000, 1))
    stepper.step()
    assert [len(segment.token_ids) for segment in stepper.plan.segments] == [64]


def test_requests_with_a_few_choices_each_run_whole_and_preempt_nothing():
    stepper = make_stepper()
    served = settle(stepper, *(admit(1000 * i, 3, 40, 4) for i in range(30)))
    assert served == dict.fromkeys(range(8), 4)
    while not stepper.scheduler.is_idle:
        stepper.step()
    assert stepper.scheduler.load.preemptions == 0


@in_own_process
def test_a_waiting_request_holds_its_prompt_and_bias_once_whatever_its_choices():
    size, scheduler = 49_152, make_stepper().scheduler
    rule = SamplingRule(bias_ids=array("i", range(size)), bias_values=array("f", [1.0]) * size)
    command = admit(0, 4000, 99, 256)._replace(token_ids=array("i", range(4000)), rule=rule)
    messages = [pack_command(command._replace(sequence_id=256 * i)) for i in range(20)]
    reader = Reader()
    with traced() as memory:
        for message in messages:
            scheduler.apply(*reader.commands(message))
    assert memory.held / len(messages) < 9 * size + 4 * 4000 + 256 * 200


def test_an_urgent_request_s_few_choices_run_together_among_a_backlog_of_single_ones():
    stepper = Stepper(Limits(512, 256), CacheShape(16, (None,), 100_000))
    settle(stepper, *(admit(1000 + i, 4, 30 + i % 40, priority=5) for i in range(2000)))
    stepper.step(admit(0, 5, 50, 16, priority=-5))
    assert settle(stepper)[0] == 16 and stepper.scheduler.load.preemptions == 0


@pytest.mark.parametrize(("num_choices", "num_pages"), [(4, 1024), (64, 512)])
def test_sharing_costs_a_batch_of_like_requests_no_more_steps_than_first_come_first_served(
    monkeypatch, num_choices, num_pages
):
    def count_steps():
        stepper, count = Stepper(Limits(512, 256, admission_margin=0.02), CacheShape(16, (None,), num_pages)), 1
        stepper.step(*(admit(1000 * i, 1000 + 77 * i, 60, num_choices) for i in range(12)))
        while not stepper.scheduler.is_idle:
            stepper.step()
            count += 1
        return count

    shared = count_steps()
    monkeypatch.setattr(Scheduler, "_admit_early", lambda self, draft: None)
    monkeypatch.setattr(Shares, "choose", lambda self, started, new: started or new)
    assert shared <= 1.05 * count_steps()


def test_small_requests_that_pass_a_large_one_do_not_starve_it():
    stepper = make_stepper(pages=100)
    settle(stepper, admit(0, 150, 60))
    stepper.step(admit(1, 340, 1))
    served = [sequence_id for step in range(60) for sequence_id in stepper.step(admit(100 + step, 5, 8))]
    assert served.index(100) < served.index(1)
