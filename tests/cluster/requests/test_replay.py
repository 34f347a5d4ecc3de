"""The driver's bookkeeping under failures. A simulation names its seed, and `simulate_driver(seed)` replays it."""

from collections import Counter

import pytest

from shardstep import Overloaded, Sampling
from shardstep.cluster.api.checks import check_request
from shardstep.cluster.dispatcher import Dispatcher
from shardstep.cluster.requests.crash_isolation import CrashIsolation
from shardstep.cluster.requests.open_request import OpenRequest
from shardstep.cluster.requests.quota import Quota
from shardstep.cluster.requests.restarts import Blame, Restarts
from shardstep.engine.core.limits import CacheShape, Limits
from shardstep.engine.core.messages import Admit
from shardstep.engine.core.rule import SamplingRule
from support.driver_simulator import TOKENIZER, TOKENIZER_STEPS, Crash, FakeGroup, simulate_driver
from support.simulator import FakeRank

SEEDS = range(600)


def test_random_failures_change_no_output_and_blame_no_innocent():
    reached = sum(map(simulate_driver, SEEDS), Counter())
    assert min(reached[path] for path in ("kills", "traced", "whole", "refused")) > 100 and reached["stranded"] > 50


def resume_from_the_prompt(_):
    return lambda self: self.command


def resume_as_another_choice(original):
    return lambda self: (admit := original(self))._replace(rule=admit.rule._replace(choice=bool(admit.resumed)))


def end_with_the_trial(original):
    return lambda self, output: original(self, output) and output


@pytest.mark.parametrize(
    ("owner", "method", "plant"),
    [
        (OpenRequest, "resume", resume_from_the_prompt),
        (OpenRequest, "resume", resume_as_another_choice),
        (CrashIsolation, "receive", end_with_the_trial),
    ],
)
def test_the_simulator_catches_a_planted_bug(monkeypatch, owner, method, plant):
    monkeypatch.setattr(owner, method, plant(getattr(owner, method)))
    with pytest.raises(AssertionError, match=r"simulate_driver\(\d+\) failed"):
        for seed in SEEDS:
            simulate_driver(seed)


def waits(restarts, *blames, uptime=0):
    return [restarts.wait_after(blame, uptime) for blame in blames]


def test_restarts_back_off_from_no_wait_until_the_budget_is_spent():
    assert waits(Restarts(9), *[Blame.GROUP] * 10) == [0, 0.5, 1, 2, 4, 8, 16, 30, 30, None]


def test_progress_or_a_quiet_life_resets_the_budget_and_the_back_off():
    restarts = Restarts(2)
    assert waits(restarts, Blame.GROUP, Blame.GROUP) == [0, 0.5]
    restarts.note_progress()
    assert waits(restarts, Blame.GROUP, Blame.IDLE) == [0, 0.5]
    assert waits(restarts, *[Blame.IDLE] * 5, uptime=30) == [0] * 5


def test_a_long_hang_under_the_probe_is_no_quiet_life():
    assert waits(Restarts(2), *[Blame.GROUP] * 3, uptime=3600) == [0, 0.5, None]


def test_failures_traced_to_a_request_do_not_count():
    restarts = Restarts(1)
    assert waits(restarts, *([Blame.UNKNOWN] * 3 + [Blame.REQUEST]) * 3) == [0, 0.5, 1, 0] * 3
    assert waits(restarts, Blame.UNKNOWN, Blame.GROUP) == [0, None]


class Bench:
    """A dispatcher with two running requests, before a fake rank."""

    def __init__(self, max_queue=9):
        self.commands = []
        self.dispatcher = Dispatcher([self.commands.append], TOKENIZER, Quota(max_queue))
        self.renew()
        self.dispatcher.note_serving(0, 0, None)
        for _ in range(2):
            self.submit()
            self.step()

    def submit(self):
        request = check_request([1], Sampling(), None, 0, None, None)
        self.dispatcher.open(request, Admit(0, [1], 1, 99, SamplingRule()), 0)

    def renew(self):
        self.commands.clear()
        self.rank = FakeRank(Limits(64, 8), CacheShape(4, (None,), 99))

    def step(self):
        commands, self.commands[:] = self.commands[:], []
        return self.dispatcher.note_report(0, self.rank.step(commands))


def test_a_fault_that_needs_a_batch_spends_the_budget():
    bench, restarts, count = Bench(), Restarts(1), 0
    while restarts.wait_after(bench.dispatcher.note_failure(0, "Out of memory."), 0) is not None:
        bench.renew()
        bench.dispatcher.note_serving(0, 0, 2)
        while len(bench.commands) < 2:  # The probe and the trials pass, and then both together fail.
            if bench.step():
                restarts.note_progress()
        count += 1
    assert count == 6


def test_requests_that_a_failure_has_paused_do_not_fill_the_queue():
    bench = Bench(max_queue=1)
    bench.dispatcher.note_failure(0, "Killed.")
    bench.submit()
    with pytest.raises(Overloaded):
        bench.submit()


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("num_choices", [1, 3])
def test_a_request_that_crashes_only_in_decoding_fails_alone_within_a_few_restarts(overlaps, num_choices):
    groups, handles = [], []
    dispatcher = Dispatcher([lambda command: groups[-1].commands.append(command)], TOKENIZER, Quota(9))
    for seed in range(3):
        request = check_request([1], Sampling(), None, 0, None, None)
        handles.append(dispatcher.open(request, Admit(0, [1], 1, 101, SamplingRule(seed=seed), num_choices), 0))
    while not dispatcher._ledger.is_empty:
        groups.append(FakeGroup(Limits(64, 16), CacheShape(4, (None,), 999), overlaps, {1: TOKENIZER_STEPS}))
        dispatcher.note_serving(0, 0, 3 if groups[1:] else None)
        has_crashed = False
        while not (has_crashed or dispatcher._ledger.is_empty):
            try:
                groups[-1].step(99)
            except Crash:
                has_crashed = True
            while groups[-1].reports:
                dispatcher.note_report(0, groups[-1].reports.popleft())
        if has_crashed:
            dispatcher.note_failure(0, "Crash.")
    assert [handle.result(0).choices[0].finish_reason for handle in handles] == ["length", "error", "length"]
    assert len(groups) - 1 == 4
