"""The scheduler's policies. That its outputs are right under any policy is the simulator's business."""

from itertools import count

import pytest

from shardstep.engine.core.limits import CacheShape, Limits
from shardstep.engine.core.messages import Admit, Cancel
from shardstep.engine.core.queue import OVERDUE_EVERY, PATIENCE_STEPS
from shardstep.engine.core.rule import SamplingRule
from shardstep.engine.spec.layer_groups import group_layers
from support.simulator import FakeRank


def make_rank(pages=100, swap_pages=0, windows=(None,), tokens=64, requests=16, **limits):
    return FakeRank(Limits(tokens, requests, **limits), CacheShape(4, windows, pages, swap_pages))


def admit(sequence_id, prompt, new=4, **options):
    """A number for a prompt stands for that many tokens that no other sequence has."""
    prompt = [100 + sequence_id] * prompt if isinstance(prompt, int) else prompt
    return Admit(sequence_id, prompt, len(prompt), len(prompt) + new, SamplingRule(), **options)


def batch(rank):
    return {segment.sequence_id: len(segment.token_ids) for segment in rank.plan.segments}


def run(rank, *commands):
    reports = [rank.step(commands)]
    while not rank.scheduler.is_idle:
        reports.append(rank.step())
    return reports


def cached(reports):
    return [started.num_cached_tokens for report in reports for started in report.started]


@pytest.mark.parametrize(("policy", "expected"), [("fifo", {0: 1, 1: 7}), ("prefill_first", {1: 8})])
def test_the_policy_says_who_gets_the_tokens_first(policy, expected):
    rank = make_rank(tokens=8, policy=policy)
    rank.step([admit(0, 2), admit(1, 30)])
    assert batch(rank) == {0: 2, 1: 6}
    rank.step()
    assert batch(rank) == expected


def test_a_batch_has_no_more_requests_than_the_cap():
    rank = make_rank(requests=2)
    rank.step([admit(i, 2) for i in range(3)])
    assert list(batch(rank)) == [0, 1]


@pytest.mark.parametrize(("margin", "admitted"), [(0.0, [0, 1]), (0.3, [0])])
def test_a_newcomer_leaves_the_margin_free(margin, admitted):
    rank = make_rank(pages=10, admission_margin=margin)
    rank.step([admit(0, 32), admit(1, 4)])
    assert list(batch(rank)) == admitted


def test_requests_that_arrive_together_share_their_prefix():
    rank = make_rank()
    report = rank.step([admit(i, [1] * 16 + [10 + i]) for i in range(3)])
    assert batch(rank) == {0: 17, 1: 1, 2: 1}
    assert report.load.pages_in_use == 4 + 3


def test_equal_pages_are_merged():
    rank = make_rank()
    rank.step([admit(i, [1] * 4, new=20) for i in range(2)])
    for _ in range(14):
        report = rank.step()
    assert report.load.pages_in_use == 4 + 2  # 18 tokens each: four full pages in common, and a partial one each.


def test_the_least_recently_used_prefix_goes_first():
    rank, (old, new) = make_rank(pages=5), ([1] * 9, [2] * 9)
    for sequence_id, prompt in enumerate([old, new, old, [3] * 9]):
        run(rank, admit(sequence_id, prompt, new=1))
    assert cached(run(rank, admit(4, old, new=1))) == [8]
    assert cached(run(rank, admit(5, new, new=1))) == [0]


def test_equal_tokens_after_another_prefix_are_no_hit():
    rank = make_rank()
    run(rank, admit(0, [1] * 4 + [2] * 4 + [0]), admit(1, [3] * 5))
    assert cached(run(rank, admit(2, [3] * 4 + [2] * 4 + [0]))) == [4]


@pytest.mark.parametrize("windows", [(None,), (6,), (6, None)])
def test_the_next_turn_hits_the_earlier_prompt_and_output(windows):
    rank = make_rank(windows=windows)
    output = [output.sample.token_id for report in run(rank, admit(0, [1] * 10, new=15)) for output in report.outputs]
    assert cached(run(rank, admit(1, [1] * 10 + output + [2, 2]))) == [24]


@pytest.mark.parametrize("windows", [(None,), (6, None)])
def test_held_pages_outlast_other_traffic_until_they_are_released(windows):
    rank = make_rank(pages=8 * len(windows), windows=windows)
    assert run(rank, admit(0, [1] * 13, new=1, holds_pages=True))[-1].load.pages_in_use > 0
    run(rank, *(admit(i, 9, new=1) for i in range(1, 9)))
    assert cached(run(rank, admit(9, [1] * 14, new=1))) == [12]
    assert rank.step([Cancel(0)]).load.pages_in_use == 0


def test_a_hold_gives_way_to_a_request_that_could_not_run_otherwise():
    rank = make_rank(pages=8)
    run(rank, admit(0, 16, new=1, holds_pages=True))
    assert run(rank, admit(1, 10, new=20))[-1].outputs[0].finish_reason == "length"


def test_holds_cannot_crowd_out_more_than_half_the_cache():
    rank = make_rank(pages=16)
    run(rank, *(admit(i, 8, new=1, holds_pages=True) for i in range(7)))
    rank.step([admit(10 + i, 8) for i in range(6)])
    assert list(batch(rank)) == [10, 11, 12, 13]


def test_choices_prefill_once_and_copy_only_the_last_page():
    rank = make_rank()
    report = rank.step([admit(0, 11, num_choices=3)])
    assert batch(rank) == {0: 11}
    assert len(rank.plan.copies) == 2 and report.load.pages_in_use == 3 + 2
    rank.step()
    assert batch(rank) == {0: 1, 1: 1, 2: 1}


def test_choices_queue_when_there_is_no_room_to_fork():
    reports = run(make_rank(pages=3), admit(0, 9, new=3, num_choices=3))
    assert [output.sequence_id for report in reports for output in report.outputs] == [0, 0, 0, 1, 1, 1, 2, 2, 2]


def test_a_request_is_recomputed_when_the_swap_space_is_full():
    load = run(make_rank(pages=12, swap_pages=3), *(admit(i, 4, new=40) for i in range(4)))[-1].load
    assert 0 < load.swaps < load.preemptions


def test_a_lower_priority_runs_sooner():
    reports = run(make_rank(requests=1), *(admit(i, 2, priority=p) for i, p in enumerate([5, -1, 0, -1])))
    assert [started.sequence_id for report in reports for started in report.started] == [1, 3, 2, 0]


def test_no_priority_starves():
    rank, urgent_ids = make_rank(requests=1), count(1)
    rank.step([admit(0, 2, priority=10**9), admit(next(urgent_ids), 2, new=1)])
    reports = [rank.step([admit(next(urgent_ids), 2, new=1)]) for _ in range(PATIENCE_STEPS + OVERDUE_EVERY)]
    assert 0 in [started.sequence_id for report in reports[PATIENCE_STEPS - 2 :] for started in report.started]


@pytest.mark.parametrize("num_choices", [1, 3])
@pytest.mark.parametrize("swap_pages", [0, 50])
def test_a_cancel_at_any_moment_stops_all_choices_and_frees_all_pages(swap_pages, num_choices):
    """The moments cover queued, mid-prefill, decoding, preempted or swapped, and finished."""
    for moment in range(70):
        rank = make_rank(pages=9, swap_pages=swap_pages, tokens=4)
        reports = [rank.step([admit(0, 6, new=20), admit(1, 10, new=12, num_choices=num_choices)])]
        reports += [rank.step() for _ in range(moment)]
        after = run(rank, *(Cancel(1 + choice) for choice in range(num_choices)))
        assert {output.sequence_id for report in after for output in report.outputs} <= {0}
        assert after[-1].load.pages_in_use == 0
    assert after[-1].load.preemptions and bool(after[-1].load.swaps) == bool(swap_pages)
    assert not after[0].outputs, "the last moment must come after the end"


def test_a_step_can_be_planned_before_the_last_is_committed():
    rank = make_rank()
    rank.scheduler.apply(admit(0, 3, new=2))
    first, second = rank.scheduler.plan(), rank.scheduler.plan()
    assert second.segments[0].token_ids.tolist() == [~0]
    reports = [rank.scheduler.commit(plan, rank.runner.execute(plan)) for plan in (first, second)]
    assert [report.outputs for report in reports] == [report.outputs for report in run(make_rank(), admit(0, 3, new=2))]


def test_the_digest_tells_different_schedules_apart():
    ranks = [make_rank(tokens=tokens) for tokens in (4, 4, 5)]
    for rank in ranks:
        rank.step([admit(0, 9)])
    assert ranks[0].scheduler.digest == ranks[1].scheduler.digest != ranks[2].scheduler.digest


@pytest.mark.parametrize(
    ("windows", "size", "groups"),
    [
        ((None,) * 30, 30, (None,)),
        ((8, None) * 3, 3, (8, None)),
        (((8,) * 5 + (None,)) * 4 + (8, 8), 4, (8, 8, None, 8, 8, 8, 8)),
    ],
)
def test_layers_are_grouped_by_window_with_little_padding(windows, size, groups):
    grouped = group_layers(windows)
    assert (grouped.size, grouped.windows) == (size, groups)
    assert len(set(grouped.layer_slots)) == len(windows)
    assert tuple(grouped.windows[index] for index, _ in grouped.layer_slots) == windows
