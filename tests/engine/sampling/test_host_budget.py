"""Rank 0's time for grammars and processors, on a clock that the test winds."""

from array import array
from collections import Counter

import pytest

from shardstep.engine.core.history import History
from shardstep.engine.core.messages import RequestTag, Segment
from shardstep.engine.core.rule import SamplingRule
from shardstep.engine.sampling.host_budget import _SHARE, HostBudget

FORWARD = 0.1


def rows(count, cost, owner=""):
    """One request's choices. A cost of None makes it a plain request."""
    rule = SamplingRule() if cost is None else SamplingRule(grammar="a", grammar_seconds=0.001)
    return [(Segment(0, 0, array("i"), [], rule, range(0), True, History([], 0), RequestTag(owner)), cost)] * count


def run(batch, num_steps=200):
    """The time of each step, and each request's seconds and rows."""
    now, steps, seconds, served = [0.0], [], Counter(), Counter()
    budget = HostBudget(lambda: now[0])
    now[0] += FORWARD
    for _ in range(num_steps):
        began = now[0]
        budget.begin_step([segment for segment, _ in batch])
        now[0] += FORWARD
        for segment, cost in batch:
            if cost is not None and budget.allows(segment.tag):
                with budget.charging(segment.tag):
                    now[0] += cost
                seconds[segment.tag] += cost
                served[segment.tag] += 1
        steps.append(now[0] - began)
    return steps, seconds, served


@pytest.mark.parametrize("cost", [0.002, 0.03, 0.4])
@pytest.mark.parametrize("num_requests", [1, 128])
def test_costly_rows_at_most_double_a_plain_request_s_time_between_tokens(cost, num_requests):
    costly = [row for _ in range(num_requests) for row in rows(128 // num_requests, cost)]
    steps, seconds, _ = run([*costly, *rows(1, None)], 2000)
    assert sum(steps) / len(steps) < 2 * FORWARD
    assert sorted(steps)[-3] < 2 * FORWARD + 2 * cost
    assert len(seconds) == num_requests and sum(seconds.values()) > 0.8 * _SHARE * FORWARD * len(steps)


def test_a_cheap_grammar_gets_every_token_beside_a_costly_one():
    cheap = rows(1, 0.0002)
    assert run([*rows(128, 0.2), *cheap, *rows(1, None)])[2][cheap[0][0].tag] == 200


def test_a_key_with_one_request_gets_its_time_beside_a_key_with_many():
    one = rows(8, 0.01, "b")
    _, seconds, _ = run([*(row for _ in range(30) for row in rows(4, 0.01, "a")), *one, *rows(1, None)])
    assert seconds[one[0][0].tag] > 0.3 * sum(seconds.values())


def test_ordinary_grammars_and_a_request_that_is_alone_lose_no_step():
    assert sum(run([row for _ in range(256) for row in rows(1, 0.0004)])[2].values()) == 256 * 200
    assert sum(run(rows(1, 3.0))[2].values()) == 200


@pytest.mark.parametrize(("num_requests", "cost"), [(2, 0.15), (64, 0.005)])
def test_a_job_whose_rows_are_all_equally_slow_wastes_next_to_no_steps(num_requests, cost):
    served = run([row for _ in range(num_requests) for row in rows(1, cost)])[2]
    assert sum(served.values()) > 0.95 * num_requests * 200
