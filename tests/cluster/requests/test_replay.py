"""The driver's bookkeeping under failures. A simulation names its seed, and `simulate_driver(seed)` replays it."""

from collections import Counter

import pytest

from shardstep.cluster.requests.dispatch import Dispatch
from shardstep.cluster.requests.entry import Entry
from shardstep.cluster.requests.restarts import Blame, Restarts
from support.driver_simulator import simulate_driver

SEEDS = range(600)


def test_random_failures_change_no_output_and_blame_no_innocent():
    reached = sum(map(simulate_driver, SEEDS), Counter())
    assert min(reached[path] for path in ("kills", "traced", "whole")) > 100


def resume_from_the_prompt(_):
    return lambda self: [self.command]


def resume_as_choice_0(original):
    return lambda self: [admit._replace(rule=admit.rule._replace(choice=0)) for admit in original(self)]


def end_with_the_trial(original):
    return lambda self, output: original(self, output) and output


@pytest.mark.parametrize(
    ("owner", "method", "plant"),
    [
        (Entry, "resume", resume_from_the_prompt),
        (Entry, "resume", resume_as_choice_0),
        (Dispatch, "receive", end_with_the_trial),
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


def test_progress_or_a_long_idle_life_resets_the_budget_and_the_back_off():
    restarts = Restarts(2)
    assert waits(restarts, Blame.GROUP, Blame.GROUP) == [0, 0.5]
    restarts.note_progress()
    assert waits(restarts, Blame.GROUP, Blame.GROUP) == [0, 0.5]
    assert waits(restarts, *[Blame.GROUP] * 5, uptime=3600) == [0] * 5


def test_failures_traced_to_a_request_do_not_count():
    restarts = Restarts(1)
    assert waits(restarts, *[Blame.UNKNOWN, Blame.UNKNOWN, Blame.REQUEST] * 3) == [0, 0.5, 0] * 3
    assert waits(restarts, Blame.UNKNOWN, Blame.GROUP) == [0, None]
