"""When a hang is noticed, on a clock of the test's own."""

from concurrent.futures import Future
from math import inf
from types import SimpleNamespace

import pytest

from shardstep.cluster.launch import watchdog
from shardstep.cluster.launch.watchdog import Timeouts, Watchdog


@pytest.fixture
def first_alarm(monkeypatch):
    """`progress` gives a rank's count at a time, or None for no answer."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(watchdog, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def run(progress, timeouts, jump_at=inf):
        def probe(rank):
            answer = Future()
            if (count := progress(rank, clock.now)) is not None:
                answer.set_result(count)
            return answer

        dog = Watchdog(probe, 2, timeouts)
        while clock.now < 2000:
            clock.now += 500 if jump_at <= clock.now < jump_at + 1 else dog.poll_seconds
            if alarm := dog.poll():
                return clock.now, alarm
        return None

    return run


@pytest.mark.parametrize("timeout", [0.5, 3, 30, 200])
@pytest.mark.parametrize("hangs_at", [40, 41.3, 42.9])
def test_a_hang_is_noticed_within_the_timeout_and_not_long_before(first_alarm, timeout, hangs_at):
    when, alarm = first_alarm(lambda _, now: int(100 * min(now, hangs_at)), Timeouts(timeout, inf))
    assert 0.75 * timeout < when - hangs_at <= timeout and alarm == f"No rank made progress for {timeout} s"


def test_one_working_rank_is_progress_and_a_suspended_driver_is_no_stall(first_alarm):
    assert first_alarm(lambda rank, now: rank * int(now), Timeouts(30, inf), jump_at=100) is None


def test_a_silent_rank_is_named_while_the_others_still_load(first_alarm):
    when, alarm = first_alarm(lambda rank, now: None if rank and now > 50 else int(now), Timeouts(600, 10))
    assert 60 < when < 62 and alarm == "Rank 1 stopped answering"
