"""Where requests go among replicas, over fake ranks."""

from shardstep import Sampling
from shardstep.cluster.api.checks import check_request
from shardstep.cluster.dispatcher import Dispatcher
from shardstep.cluster.requests.quota import Quota
from shardstep.engine.core.limits import CacheShape, Limits
from shardstep.engine.core.messages import Admit
from shardstep.engine.core.rule import SamplingRule
from support.driver_simulator import TOKENIZER, FakeGroup

A, B = [1] * 64, [2] * 64


class Fleet:
    def __init__(self, ready=(0, 1), max_batch_requests=64):
        shape = CacheShape(4, (None,), 9999)
        self.groups = [FakeGroup(Limits(512, max_batch_requests), shape, False, {}) for _ in range(2)]
        self.dispatcher = Dispatcher([group.commands.append for group in self.groups], TOKENIZER, Quota(999))
        for index in ready:
            self.dispatcher.note_serving(index, 4096, None)

    def submit(self, prompt, count=5):
        request = check_request(prompt, Sampling(), None, 0, None, None)
        handle = self.dispatcher.open(request, Admit(0, prompt, len(prompt), len(prompt) + count, SamplingRule()), 0)
        return handle

    def step(self, count, replicas=(0, 1)):
        for index in list(replicas) * count:
            self.groups[index].step(999)
            while self.groups[index].reports:
                self.dispatcher.note_report(index, self.groups[index].reports.popleft())

    @property
    def loads(self):
        return [len(queue.requests) for queue in self.dispatcher._ledger._queues]


def test_unrelated_requests_are_spread_evenly():
    fleet = Fleet()
    for token in range(10):
        fleet.submit([token % 7] * 3)
    assert fleet.loads == [5, 5]


def test_a_request_goes_where_its_prefix_is_cached():
    fleet = Fleet()
    fleet.submit(A), fleet.submit(B)
    fleet.step(9)
    handles = [fleet.submit([*prefix, 3]) for prefix in (B, B, A, B, A)]
    assert fleet.loads == [2, 3]
    fleet.step(9)
    assert [handle.result(0).usage.cached_tokens for handle in handles] == [64] * 5


def test_a_popular_prefix_does_not_crowd_one_replica():
    fleet = Fleet()
    for _ in range(40):
        fleet.submit(A)
    assert fleet.loads == [20, 20]


def test_streams_move_at_once_when_a_group_is_lost():
    fleet = Fleet()
    handles = [fleet.submit(A, 9), fleet.submit(B, 9)]
    fleet.step(3)
    fleet.dispatcher.note_failure(1, "Killed.")
    fleet.step(7, replicas=[0])
    alone = Fleet(ready=[0])
    expected = [alone.submit(A, 9), alone.submit(B, 9)]
    alone.step(9)
    assert [handle.result(0).choices for handle in handles] == [handle.result(0).choices for handle in expected]


def test_a_late_replica_takes_over_part_of_the_queue():
    fleet = Fleet(ready=[0], max_batch_requests=2)
    handles = [fleet.submit([index % 7], 10) for index in range(20)]
    fleet.dispatcher.note_serving(1, 4096, None)
    fleet.step(62)  # One replica would take 100.
    assert all(handle.done() for handle in handles) and fleet.dispatcher._ledger.load.pages_in_use == 0


def test_a_request_that_two_groups_failed_under_does_not_reach_a_third():
    fleet = Fleet()
    fleet.submit(A, 99)
    fleet.dispatcher.note_failure(0, "Crash.")
    fleet.dispatcher.note_serving(0, 4096, None)
    fleet.dispatcher.note_failure(1, "Crash.")
    assert fleet.loads == [0, 1]
    fleet.dispatcher.note_stranded(1)  # But it does not wait for a group that will not come.
    assert fleet.loads == [1, 0]
