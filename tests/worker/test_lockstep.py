import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardstep.engine.core.messages import Cancel
from shardstep.engine.errors import GroupBroken
from shardstep.worker import session
from shardstep.worker.control import Control, Diverged
from shardstep.worker.link import accept_members, listen
from shardstep.worker.wire import Stop
from support.models import random_ids
from support.ranks import group_of_processes, running_group

both_collectives = pytest.mark.parametrize("on_one_node", [True, False], ids=["shared_memory", "distributed"])


def test_ranks_with_different_hash_seeds_clocks_and_memory_make_the_same_plans(tiny):
    options = {"tp": 3, "cache_tokens": None, "memory_fraction": 4e-5, "page_size": 4, "max_batch_tokens": 24}
    environments, free_bytes = [{"PYTHONHASHSEED": str(rank + 1)} for rank in range(3)], [4 << 30, 3 << 30, 2 << 30]
    with group_of_processes(tiny("gemma2"), environments, free_bytes=free_bytes, **options) as driver:
        rng, deadlines = random.Random(0), []
        for sequence_id in range(200):
            driver.admit(random_ids(rng.randint(1, 20), sequence_id % 9), 30, temperature=1.0, seed=rng.getrandbits(53))
            if sequence_id % 10:
                deadlines.append(threading.Timer(rng.uniform(0.001, 0.2), driver.channel.send, [Cancel(sequence_id)]))
                deadlines[-1].start()
        for deadline in deadlines:
            deadline.join()
        driver.finish([driver.outcomes[sequence_id] for sequence_id in range(0, 200, 10)])
    ready, endings = driver.ready, driver.endings
    assert len({rank.shape for rank in ready}) == 1
    assert ready[0].collectives == "shared memory"
    assert endings[0] == endings[1] == endings[2]
    _, plans, heavy_imports = endings[0]
    assert len(plans) > 100 and driver.load.preemptions > 0
    assert heavy_imports == []


@both_collectives
def test_a_drain_finishes_the_work_and_stops_every_rank_on_one_step(tiny, on_one_node):
    with running_group(tiny("llama"), on_one_node, tp=3) as group:
        outcomes = group.admit([1, 2, 3], 25)
        group.channel.send(Stop.DRAIN)
        assert len(group.finish(outcomes)[0].tokens) == 25
        assert next(group.reports, None) is None
    assert len({run.result() for run in group.runs}) == 1


@both_collectives
def test_any_rank_can_abort_all_on_one_step(tiny, monkeypatch, on_one_node):
    class Impatient(Control):
        def exchange(self, digest, is_idle):
            if self._collectives.rank == 2 and not is_idle:
                self.request_stop(Stop.ABORT)
            return super().exchange(digest, is_idle)

    monkeypatch.setattr(session, "Control", Impatient)
    with running_group(tiny("llama"), on_one_node, tp=3) as group:
        group.admit([1, 2, 3], 200)
        assert sum(len(report.outputs) for report in group.reports) == 1
    assert len({run.result() for run in group.runs}) == 1


def test_a_lost_driver_stops_the_ranks(tiny):
    with running_group(tiny("llama"), tp=2) as group:
        group.admit([1], 200)
        group.read()
        group.channel.close()
        assert group.runs[0].result(timeout=30) == group.runs[1].result(timeout=30)


@both_collectives
def test_ranks_whose_plans_differ_stop_before_the_forward_pass(tiny, on_one_node):
    executed = []

    def prepare(rank):
        rank.runner.launch = lambda plan: executed.extend(plan.segments) or list
        if rank.shard.placement.rank == 1:
            rank.scheduler._tables.pool.allocate()

    with running_group(tiny("llama"), on_one_node, prepare, tp=2) as group:
        group.admit([1, 2, 3], 5)
        assert not any(report.outputs for report in group.reports)
    errors = [run.exception() for run in group.runs]
    assert any(isinstance(error, Diverged) and "rank 1: step" in str(error) for error in errors)
    assert all(errors) and not executed


def test_a_rank_that_raises_releases_those_that_wait_for_it(tiny):
    def prepare(rank):
        if rank.shard.placement.rank == 1:
            rank.runner._plain.mixed._program = lambda rows: 1 / 0

    with running_group(tiny("llama"), prepare=prepare, tp=3) as group:
        group.admit([1, 2, 3], 5)
        assert [(len(report.started), report.outputs) for report in group.reports] == [(1, [])]
    assert [type(run.exception()) for run in group.runs] == [GroupBroken, ZeroDivisionError, GroupBroken]


def test_a_payload_larger_than_the_mailbox_arrives_whole(tiny):
    with running_group(tiny("llama"), tp=2) as group:
        big, small = (group.generate([[1]], 5, stop_token_ids=ids)[0] for ids in (list(range(10**5, 10**6)), []))
    assert big.tokens == small.tokens


def test_rank_0_admits_only_a_connection_with_the_secret():
    listener = listen("127.0.0.1")
    address = listener.getsockname()
    with ThreadPoolExecutor(1) as threads:
        accepted = threads.submit(list, accept_members(listener, b"right", 1, 30))
        with socket.create_connection(address) as stranger, socket.create_connection(address) as driver:
            stranger.sendall(b"wrong")
            assert stranger.recv(1) == b""
            driver.sendall(b"right!")
            with accepted.result()[0] as connection:
                assert connection.recv(1) == b"!"
