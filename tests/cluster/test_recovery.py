"""Streams outlive their ranks. The faults are real ones, in real processes."""

import os
import re
import signal
import time
from contextlib import contextmanager
from dataclasses import replace

import grpc
import psutil
import pytest
import ray
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc

from shardstep import Client, Pool, Sampling, ShardstepError, Unavailable
from shardstep.cluster.launch.processes import Process
from shardstep.cluster.launch.ray import group
from shardstep.cluster.launch.ray.actor import PROBES
from support import models
from support.faults import POISON, Cues
from support.pools import PROCESSORS, SCHEMA, greedy, is_empty, serving, wait_until

pytestmark = pytest.mark.usefixtures("ray_runtime")

STALL_SECONDS = 2
OPTIONS = {"tp": 2, "max_batch_tokens": 16, "page_size": 4, "cache_tokens": 1024, "logits_processors": PROCESSORS[:2]}
TEXT = "né 日本語 ENDLESS 😀 END"
SEEDED = Sampling(max_tokens=24, ignore_eos=True, seed=5, logprobs=2)
REQUESTS = [
    (list(range(60)), replace(SEEDED, prompt_logprobs=1)),  # Scored, so it is prefilled even when it is cached.
    ("three choices", replace(SEEDED, n=3, repetition_penalty=1.3, frequency_penalty=0.4, min_tokens=9)),
    ([7], greedy(40, presence_penalty=1.0)),
    ("json", replace(SEEDED, json_schema=SCHEMA, max_tokens=40)),
]


@pytest.fixture(scope="module")
def cues(tmp_path_factory):
    cues = Cues(tmp_path_factory.mktemp("cues"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(group, "RankActor", cues.actor_class())
        yield cues


@pytest.fixture(autouse=True)
def no_cue_left_behind(cues):
    yield
    cues.clear()


@pytest.fixture(scope="module")
def frail(ray_runtime, cues, tiny):
    with Pool(tiny("llama"), stall_timeout=STALL_SECONDS, max_restarts=2, **OPTIONS) as pool:
        yield pool


@pytest.fixture(scope="module")
def requests(frail):
    """With one whose characters span tokens, and whose text is held back again and again for a stop string."""
    forced = {"force": {"token_ids": frail._driver.tokenize(TEXT + "!"), "after": 1}}
    return [*REQUESTS, ("a", greedy(40, stop=["語 ENDX", "END!"], processor_args=forced))]


@pytest.fixture(scope="module")
def undisturbed(frail, requests):
    answers = stream_all(frail, requests)
    assert answers[-1][0][0].text == TEXT.removesuffix("END")
    return answers


def stream_all(frontend, requests):
    """Each request's result, after checking that its chunks add up to it."""
    answers = []
    for handle in [frontend.submit(*request) for request in requests]:
        chunks, result = list(handle), handle.result()
        for choice in result.choices:
            own = [chunk for chunk in chunks if chunk.index == choice.index]
            assert "".join(chunk.text for chunk in own) == choice.text
            assert [token for chunk in own for token in chunk.token_ids] == choice.token_ids
        answers.append((result.choices, result.prompt_top_logprobs, result.usage.completion_tokens, result.error))
    return answers


def ranks_of(pool):
    return [psutil.Process(worker.pid) for worker in pool.status().workers]


def have_gone(processes):
    return not any(map(_is_alive, processes))


def _is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
@pytest.mark.parametrize(
    ("faults", "logged", "kept"),
    [
        ([(1, "decode", "SIGKILL")], "Rank 1 died while running", [0]),
        ([(0, "prefill", "SIGKILL"), (1, "decode", "SIGKILL")], "Rank 1 died while running", []),
        ([(1, "prefill", "SIGKILL"), (0, "load", "SIGKILL")], "Rank 0 died while loading", []),
        (
            [(1, "decode", "raise"), (0, "replay", "SIGKILL"), (0, "replay", "SIGKILL")],
            "Rank 1 failed while running: RuntimeError: planted",
            [],
        ),
        ([(0, "decode", "out of memory")], "Rank 0 failed while running: MemoryError", [1]),
        ([(1, "decode", "SIGSTOP"), (0, "load", "SIGSTOP")], "Rank 0 stopped answering while loading", []),
        ([(1, "decode", "diverge")], "schedules differ, so none ran the step (rank 0: step", []),
    ],
    ids=str,
)
def test_streams_come_out_whole_after_faults(frail, cues, requests, undisturbed, caplog, capfd, faults, logged, kept):
    old_ranks, restarts = ranks_of(frail), frail.status().restarts
    for fault in faults:
        cues.add(*fault)
    assert stream_all(frail, requests) == undisturbed
    assert not cues.left() and frail.status().restarts == restarts + len(faults)
    assert logged in caplog.text and frail.status().exact
    assert [rank for rank, process in enumerate(ranks_of(frail)) if process == old_ranks[rank]] == kept
    assert have_gone(process for rank, process in enumerate(old_ranks) if rank not in kept)
    assert capfd.readouterr().out == ""
    wait_until(lambda: is_empty(frail))


@pytest.mark.slow
@pytest.mark.parametrize(("num_tokens", "fault"), [(0, "SIGKILL"), (9, 3600)])
def test_a_poisoned_request_fails_alone_and_costs_none_of_the_budget(
    frail, cues, requests, undisturbed, num_tokens, fault
):
    restarts = frail.status().restarts
    cues.add(1, "poison", fault, repeats=True)
    *others, (choices, _, _, error) = stream_all(frail, [*requests, ([POISON, num_tokens], greedy(30, n=2))])
    assert others == undisturbed
    assert error.code == "internal" and "also when it ran alone" in error.message
    assert (len(choices[0].token_ids), choices[0].finish_reason) == (num_tokens, "error")
    assert frail.submit("a", greedy(1)).result().error is None
    assert frail.status().restarts == restarts + 4  # More than max_restarts.


def await_spare(pool):
    spares = pool._driver.fleet.replicas[0].launcher._spares._spares
    wait_until(lambda: spares)
    (spare,) = spares.values()
    return psutil.Process(spare.location.result().process.pid)


def test_a_spare_replaces_the_dead_rank_and_the_survivor_keeps_its_weights(frail, cues, requests, undisturbed):
    def look(actor):
        return id(actor._shard.weights), len(os.listdir("/proc/self/fd")), len(psutil.Process().memory_maps(False))

    def look_at_survivor():  # On the thread that answers during a run.
        actor = frail._driver.fleet.replicas[0]._group._actors[0]
        return ray.get(actor.__ray_call__.options(concurrency_group=PROBES).remote(look))

    spare, (survivor, _), views = await_spare(frail), ranks_of(frail), [look_at_survivor()]
    for count in range(4):
        cues.add(1, "decode", "SIGKILL")
        assert stream_all(frail, requests) == undisturbed and not cues.left()
        assert ranks_of(frail)[0] == survivor and (count or ranks_of(frail)[1] == spare)
        views.append(look_at_survivor())
    weights, descriptors, mappings = zip(*views, strict=True)
    assert len(set(weights)) == 1 and descriptors[-1] < descriptors[1] + 3 and mappings[-1] < mappings[1] + 20


def test_a_dead_spare_costs_no_restart(frail, cues, requests, undisturbed):
    await_spare(frail).kill()
    restarts = frail.status().restarts
    cues.add(0, "decode", "SIGKILL")
    assert stream_all(frail, requests) == undisturbed and frail.status().restarts == restarts + 1


def test_a_survivor_that_cannot_be_freed_is_replaced_too(frail, requests, undisturbed, monkeypatch):
    monkeypatch.setattr(group, "_LEAVE_SECONDS", 0.5)
    (stuck, victim), restarts = ranks_of(frail), frail.status().restarts
    stuck.suspend()
    victim.kill()
    assert stream_all(frail, requests) == undisturbed
    assert have_gone([stuck, victim]) and frail.status().restarts == restarts + 1


def test_survivors_are_freed_from_gloo(cues, tiny, monkeypatch):
    class Apart(cues.actor_class()):
        def assign(self, config, placement, *others):
            return super().assign(config, replace(placement, neighbours=(placement.rank,)), *others)

    monkeypatch.setattr(group, "RankActor", Apart)
    with Pool(tiny("llama"), **OPTIONS | {"tp": 3}) as pool:
        assert pool._driver.layout.first[0].collectives == "gloo"
        undisturbed, old_ranks = stream_all(pool, REQUESTS[2:3]), ranks_of(pool)
        cues.add(2, "decode", "SIGKILL")
        assert stream_all(pool, REQUESTS[2:3]) == undisturbed and pool.status().restarts == 1
        assert ranks_of(pool)[:2] == old_ranks[:2] and have_gone(old_ranks[2:])


@contextmanager
def served(pool):
    """Yields a client, and a function that asks for the server's health."""
    with serving(pool) as service, grpc.insecure_channel(service.address) as channel, Client(service.address) as client:
        check = health_pb2_grpc.HealthStub(channel).Check
        yield client, lambda: check(health_pb2.HealthCheckRequest()).status == health_pb2.HealthCheckResponse.SERVING


def test_health_fails_for_a_stopped_rank_and_requests_wait_for_the_new_group(frail, requests, undisturbed):
    with served(frail) as (client, is_healthy):
        assert is_healthy()
        os.kill(frail.status().workers[0].pid, signal.SIGSTOP)
        wait_until(lambda: not is_healthy())
        assert client.status().state == "recovering"
        assert client.submit("a", timeout=0.01).result().choices[0].finish_reason == "timeout"
        assert stream_all(client, requests) == undisturbed
        wait_until(is_healthy)


@pytest.mark.slow
def test_a_slow_load_idleness_and_a_long_step_are_no_stall(cues, tmp_path):
    sizes = {"hidden_size": 384, "num_hidden_layers": 8, "max_position_embeddings": 1 << 16}
    folder = models.save(models.make_model("llama", **sizes), tmp_path)
    options = {"tp": 2, "stall_timeout": 1, "max_batch_tokens": 1 << 16, "prefix_cache": False}
    with Pool(folder, cache_tokens=1 << 16, **options) as pool, served(pool) as (_, is_healthy):
        cues.add(0, "step", "SIGKILL")
        cues.add(1, "load", 2)
        pool.submit([1], greedy(1)).result()
        time.sleep(2)
        length, seconds = 3000, 0
        while seconds < 2:  # However quick the machine, until one step outlasts the timeout.
            length *= 2
            handle = pool.submit([1] * length, greedy(1))
            while not handle.done():
                assert is_healthy()
                time.sleep(0.1)
            seconds = handle.result().timings.total
        assert pool.status().restarts == 1


def test_a_rank_that_dies_in_the_first_load_ends_the_start_and_leaves_no_process(cues, tiny, monkeypatch, caplog):
    groups, load = [], group.RayGroup.load
    monkeypatch.setattr(group.RayGroup, "load", lambda self, *given: groups.append(self) or load(self, *given))
    monkeypatch.setenv("NCCL_ALGO", "Tree")
    cues.add(1, "load", "crash")
    with pytest.raises(ShardstepError, match="Rank 1 died while loading") as raised:
        Pool(tiny("llama"), **OPTIONS)
    for text in (str(raised.value), caplog.text):
        assert "The last output of rank 1:\n  | NCCL WARN planted with Tree\n" in text and "Segmentation fault" in text
        assert r"  | a user's \x1b[2Jtext\rERROR forged" in text
    (only,) = groups
    assert len(only.locations) == 2 and not any(each.process.exists for each in only.locations)


@pytest.mark.slow
@pytest.mark.parametrize(("moment", "doing"), [("load", "loading"), ("step", "running")])
def test_past_the_budget_requests_end_with_the_cause_and_new_ones_are_refused(cues, tiny, caplog, moment, doing):
    with Pool(tiny("llama"), max_restarts=2) as pool:
        cues.add(0, "decode", "SIGKILL")
        cues.add(0, moment, "raise", repeats=True)
        result = pool.submit("a", greedy(30)).result()
        assert result.error.code == "unavailable" and f"while {doing}: RuntimeError: planted" in result.error.message
        assert result.choices[0].token_ids and (pool.status().state, pool.status().restarts) == ("failed", 2)
        with pytest.raises(Unavailable, match="planted"):
            pool.submit("a")
    assert re.findall("Replacing the group(.*)", caplog.text) == [".", " in 0.5 s."]


@pytest.mark.slow
def test_a_remote_ranks_output_is_logged_and_kept_from_a_servers_clients(cues, tiny, caplog, monkeypatch):
    monkeypatch.setattr(Process, "is_within_reach", False)  # As on another host, where only a task can read it.
    with Pool(tiny("llama"), max_restarts=0) as pool, serving(pool) as server, Client(server.address) as client:
        cues.add(0, "decode", "crash")
        error = client.submit("a", greedy(30)).result().error
        with pytest.raises(Unavailable) as refused:
            pool.submit("a")
    assert "No restart is left" in error.message and "NCCL WARN planted" not in f"{error.message}{refused.value}"
    assert "  | NCCL WARN planted" in caplog.text


@pytest.mark.slow
def test_a_drain_outlasts_a_restart_and_an_abort_breaks_one_off(cues, tiny):
    pool = Pool(tiny("llama"))
    cues.add(0, "decode", "SIGKILL")
    cues.add(0, "poison", "SIGKILL")
    cues.add(0, "load", 3600)
    short, long = pool.submit("a", greedy(8)), pool.submit([POISON, 20], greedy(30))
    short.add_done_callback(lambda _: (wait_until(lambda: not cues.left()), pool.close(drain=False)))
    pool.close()
    assert [handle.result().choices[0].finish_reason for handle in (short, long)] == ["length", "cancelled"]
    assert not any(each.process.exists for each in pool._driver.fleet.replicas[0].launcher._group.locations)


def test_non_finite_logits_fail_only_their_request(tmp_path):
    model = models.make_model("llama")
    model.model.embed_tokens.weight[POISON] = torch.nan
    with Pool(models.save(model, tmp_path), page_size=2) as pool:
        clean = [1, 2, 3, 4, 5]
        spoilt, mate = pool.generate([[*clean, POISON, 6], clean], greedy(6, prompt_logprobs=0))
        (later,) = pool.generate([clean], greedy(6))
        assert "not finite" in spoilt.error.message and pool.status().restarts == 0
    assert mate.choices[0].token_ids == later.choices[0].token_ids == models.reference_greedy(str(tmp_path), clean, 6)


@pytest.mark.slow
def test_a_model_with_recurrent_layers_carries_on_from_its_tokens_alone(cues, tiny):
    with Pool(tiny("qwen3_next"), **OPTIONS) as pool:
        undisturbed = stream_all(pool, REQUESTS)
        cues.add(1, "decode", "SIGKILL")
        assert stream_all(pool, REQUESTS) == undisturbed and pool.status().restarts == 1
