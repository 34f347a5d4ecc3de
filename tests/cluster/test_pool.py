"""Pools with options of their own, and their ends."""

import os
import signal
from dataclasses import replace

import psutil
import pytest
import ray

from shardstep import Client, InvalidRequest, Overloaded, Pool, Sampling, ShardstepError, Unavailable
from support import models
from support.models import random_ids
from support.pools import PROCESSORS, SCHEMA, SLOW, greedy, is_empty, serving, wait_until

pytestmark = pytest.mark.usefixtures("ray_runtime")


def assert_gone(workers):
    wait_until(lambda: not any(psutil.pid_exists(worker.pid) for worker in workers))


@pytest.mark.parametrize("swap_gib", [0, 0.01])
def test_a_cache_that_holds_two_gives_what_a_roomy_one_gives(pool, tiny, swap_gib):
    prompts = [random_ids(4, seed) for seed in range(8)]
    samplings = [Sampling(max_tokens=100, ignore_eos=True, seed=i, logprobs=1, frequency_penalty=0.3) for i in range(8)]
    samplings[5:] = [replace(sampling, json_schema=SCHEMA) for sampling in samplings[5:]]
    with Pool(tiny("llama"), cache_tokens=208, page_size=4, swap_gib=swap_gib) as small:
        with pytest.raises(InvalidRequest, match="220 tokens; the cache holds 208"):
            small.submit([1] * 220)
        with pytest.raises(InvalidRequest, match="need room for 230; the cache holds 208"):
            small.submit([1] * 30, greedy(200))
        cramped, status = small.generate(prompts, samplings), small.status()
        assert small.submit([1] * 200, greedy(None)).result().usage.completion_tokens == 8
    assert status.preemptions > 0 and bool(status.swaps) == bool(swap_gib) and status.pages_in_use == 0
    assert [(r.choices, r.usage) for r in cramped] == [(r.choices, r.usage) for r in pool.generate(prompts, samplings)]


def test_a_rank_collects_young_garbage_but_seldom_walks_its_prefix_index(pool):
    def count():
        result = pool.submit("a", greedy(1, processor_args={"report_collections": {}})).result()
        return [int(word) for word in result.error.message.split()[-3:]]

    before = after = count()
    for _ in range(30):
        pool.generate([[1, 2, token_id] for token_id in range(250)] * 4, greedy(4))
        if (after := count())[1] - before[1] >= 25:
            break
    assert after[1] - before[1] >= 25
    assert after[2] - before[2] <= 1  # Earlier tests may have brought it to the brink.


@pytest.fixture(scope="module")
def narrow(ray_runtime, tiny):
    options = {"max_batch_requests": 1, "max_queue": 4, "cache_tokens": 256, "page_size": 4}
    with Pool(tiny("llama"), logits_processors=PROCESSORS[1:2], **options) as pool:
        yield pool


def test_a_full_queue_refuses_submit_and_delays_generate(narrow):
    with serving(narrow) as service, Client(service.address) as client:
        handles = [narrow.submit("a", SLOW)]
        next(iter(handles[0]))
        handles += [narrow.submit("a", SLOW) for _ in range(4)]
        assert (narrow.status().running, narrow.status().waiting) == (1, 4)
        for frontend in (narrow, client):
            with pytest.raises(Overloaded, match="max_queue is 4"):
                frontend.submit("a")
        for handle in handles:
            handle.cancel()
        for frontend in (narrow, client):
            assert [result.usage.completion_tokens for result in frontend.generate(["a"] * 30, greedy(9))] == [9] * 30


def test_a_lower_priority_runs_sooner(narrow):
    blocker = narrow.submit("a", SLOW)
    next(iter(blocker))
    sampling = greedy(4, processor_args=SLOW.processor_args)
    late, soon = (narrow.submit("a", sampling, priority=priority) for priority in (5, 1))
    blocker.cancel()
    late.result()
    assert soon.done()


def test_generate_orders_its_prompts_for_hits(narrow):
    wait_until(lambda: is_empty(narrow))
    prompts = [[*random_ids(200, seed), suffix] for suffix in range(3) for seed in (1, 2)]  # The cache holds one.
    assert [result.usage.cached_tokens for result in narrow.generate(prompts, greedy(1))] == [0, 0, 200, 200, 200, 200]


@pytest.mark.parametrize(
    ("how", "reason"),
    [({"timeout": float("inf")}, "length"), ({"drain": False}, "cancelled"), ({"timeout": 0.1}, "cancelled")],
)
def test_closing_stops_every_rank_on_one_step_and_leaves_nothing(tiny, how, reason):
    def num_groups():
        return sum(group["state"] != "REMOVED" for group in ray.util.placement_group_table().values())

    before = num_groups()
    pool = Pool(tiny("llama"), tp=2, logits_processors=PROCESSORS[1:2])
    assert num_groups() == before + 1
    handle = pool.submit("a", greedy(40, processor_args=SLOW.processor_args))
    pool.close(**how)
    pool.close()
    assert handle.result(timeout=0).choices[0].finish_reason == reason
    first, second = pool._driver.fleet.replicas[0].last_steps
    assert first == second
    assert pool.status().state == "closed" and num_groups() == before
    assert_gone(pool.status().workers)
    with pytest.raises(Unavailable, match="closed"):
        pool.generate(["a"])


@pytest.mark.parametrize("rank", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_without_restarts_a_dead_rank_ends_open_requests_with_the_cause(tiny, rank):
    with Pool(tiny("llama"), tp=2, max_restarts=0, logits_processors=PROCESSORS[1:2]) as pool:
        handle = pool.submit("a", SLOW)
        next(iter(handle))
        os.kill(pool.status().workers[rank].pid, signal.SIGKILL)
        result = handle.result(timeout=30)
        assert result.error.code == "unavailable" and f"Rank {rank} died" in result.error.message
        assert result.choices[0].token_ids and pool.status().state == "failed"
        with pytest.raises(Unavailable, match=f"Rank {rank} died"):
            pool.submit("a")
        assert_gone(pool.status().workers)


def test_a_pool_whose_room_is_taken_away_fails_and_says_so(tiny):
    with Pool(tiny("llama"), logits_processors=PROCESSORS[1:2]) as pool:
        handle = pool.submit("a", SLOW)
        ray.util.remove_placement_group(pool._driver.fleet.replicas[0].launcher._placement)
        assert "removed the pool's placement group" in handle.result(timeout=60).error.message


def test_a_damaged_checkpoint_ends_the_start_with_the_rank_and_the_cause(tmp_path):
    folder = models.save(models.make_model("llama"), tmp_path)
    os.truncate(tmp_path / "model.safetensors", 5000)
    with pytest.raises(ShardstepError, match=r"Rank \d failed while loading: Cannot read the weights in .*safetensors"):
        Pool(folder, tp=2)


def test_a_forked_child_is_refused_and_cannot_close_the_pool(pool, monkeypatch):
    with monkeypatch.context() as as_child:
        as_child.setattr(pool._driver, "_pid", os.getppid())
        with pytest.raises(Unavailable, match="forked"):
            pool.submit("a")
        pool.close()
    assert pool.submit("a", greedy(1)).result().error is None


def test_exact_is_refused_where_it_cannot_hold(tiny):
    with pytest.raises(ShardstepError, match="exact=True cannot hold"):
        Pool(tiny("llama"), attention="sdpa", exact=True)


REMOTE_CODE = """
from transformers import OlmoConfig, OlmoForCausalLM

class OwnConfig(OlmoConfig):
    model_type = "own"

class OwnModel(OlmoForCausalLM):
    config_class = OwnConfig
"""


def test_remote_code_runs_only_behind_its_flag(tmp_path, monkeypatch):
    folder = models.save(models.make_model("olmo"), tmp_path)
    expected = models.reference_greedy(folder, [1, 2, 3], 8)
    (tmp_path / "own.py").write_text(REMOTE_CODE)
    auto_map = '"own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}'
    (tmp_path / "config.json").write_text((tmp_path / "config.json").read_text().replace('"olmo"', auto_map))
    with pytest.raises(ShardstepError, match="only with trust_remote_code"):
        Pool(folder)
    with Pool(folder, trust_remote_code=True) as pool:
        assert pool.submit([1, 2, 3], greedy(8)).result().choices[0].token_ids == expected
        assert not pool.status().exact


def test_a_pool_that_is_dropped_finishes_its_requests_and_closes(ray_runtime, tiny):
    pool = Pool(tiny("llama"))
    handle, driver, rank = pool.submit("a", greedy(200)), pool._driver, psutil.Process(pool.status().workers[0].pid)
    del pool
    assert handle.result().choices[0].finish_reason == "length"
    wait_until(lambda: driver.status().state == "closed" and not rank.is_running())
