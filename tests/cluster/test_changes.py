"""Updates, pauses and sleep of a real pool, from Python and through its servers."""

import os
import shutil
import signal
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import httpx2
import peft
import pytest
import torch

from shardstep import Client, InvalidRequest, Pool, Unavailable
from shardstep.cluster.api.errors import Forbidden, InvalidOption, KeyRefused
from shardstep.cluster.changes.store import WeightStore
from shardstep.cluster.serve.common.keys import Keys
from support.adapters import save_adapter
from support.models import FAMILIES, make_model, random_ids, save
from support.pools import PROCESSORS, SLOW, greedy, serving, wait_until
from support.updates import nudge

PROMPT, BRIEF = random_ids(30, 0), greedy(6, logprobs=0)
USER_KEY, ADMIN_KEY = "u7" * 12, "a9" * 12
NORM = "model.norm.weight"


def build(seed=None):
    model = make_model("llama", **FAMILIES["llama"][1])
    return model if seed is None else nudge(model, seed)


def bits(pool):
    return pool.submit(PROMPT, BRIEF).result(60).choices[0].logprobs


def kill(pool, worker=-1):
    os.kill(pool.status().workers[worker].pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("changes")


@pytest.fixture(scope="module")
def shared(ray_runtime, folder):
    options = {"page_size": 4, "cache_tokens": 2048, "max_queue": 3, "logits_processors": PROCESSORS}
    with Pool(save(build(), folder / "model"), tp=2, update_dir=folder / "store", stall_timeout=3, **options) as pool:
        yield pool
    assert not os.listdir(folder / "store")


@pytest.fixture
def own(shared, tiny):
    """A pool that a test may change. It begins with the weights of the `pool` fixture."""
    shared.update_weights(tiny("llama"))
    yield shared
    assert shared.status().state == "serving"


def test_each_result_has_one_version_and_no_older_page(own, pool):
    version, slow = own.status().weights_version, replace(SLOW, max_tokens=20, temperature=0, logprobs=0)
    own.submit(PROMPT, BRIEF, hold=60).result()
    running = own.submit(PROMPT, slow)
    with ThreadPoolExecutor() as threads:
        updating = threads.submit(own.update_weights, build(1).state_dict())
        wait_until(lambda: own._driver.dispatcher.gates)
        later = own.submit(PROMPT, BRIEF)
        assert updating.result() == version + 1 and running.done()
    old, new = running.result(), later.result()
    assert (old.weights_version, new.weights_version) == (version, version + 1)
    assert old.choices[0].logprobs[:6] == bits(pool) != new.choices[0].logprobs == bits(own)
    assert old.usage.cached_tokens > new.usage.cached_tokens == 0
    wait_until(lambda: own.status().pages_in_use == 0)


def test_no_change_counts_a_preemption_twice(own, tiny, tmp_path):
    own.generate([PROMPT], replace(greedy(220), n=12, temperature=2, seed=0))
    count = own.status().preemptions
    own.load_adapter("a", save_adapter(tiny("llama"), tmp_path)[0])
    own.unload_adapter("a")
    for change in (lambda: None, own.reset_prefix_cache):
        change()
        bits(own)
        assert own.status().preemptions == count > 0


def breaking_off():
    yield from list(build(1).state_dict().items())[:5]
    raise ConnectionError("The trainer has gone.")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (lambda: build(1).state_dict() | {"model.nrom.weight": torch.ones(1)}, "no tensor nrom.weight.* norm.weight"),
        (lambda: build(1).state_dict() | {NORM: torch.ones(3)}, r"norm.weight has shape \[3\]"),
        (lambda: {NORM: build().model.norm.weight.long()}, "I64"),
        (lambda: {NORM: torch.ones(3, device="meta")}, "not a plain tensor"),
        (lambda: {'a"b.c': torch.ones(3)}, "no tensor"),
        (lambda: [(NORM, torch.ones(3)), (f"module.{NORM}", torch.ones(3))], "twice"),
        (lambda: peft.get_peft_model(build(), peft.LoraConfig()).state_dict(), "PEFT model's.*load_adapter"),
        (lambda: build().parameters(), "a name and a torch tensor"),
        (build, "not a LlamaForCausalLM"),
        (dict, "no tensors"),
        (lambda: "no/such-folder", "no folder"),
        (breaking_off, "trainer has gone"),
    ],
)
def test_a_bad_source_changes_nothing(source, cause, own, pool, folder):
    status, files = own.status(), sorted(folder.glob("store/*/*"))
    with pytest.raises(ConnectionError if source is breaking_off else InvalidRequest, match=cause):
        own.update_weights(source())
    assert (own.status().weights_version, own.status().restarts) == (status.weights_version, status.restarts)
    assert bits(own) == bits(pool) and sorted(folder.glob("store/*/*")) == files


def test_a_folder_that_is_cut_short_or_pickled_is_refused(own, tmp_path):
    save(build(1), tmp_path)
    os.truncate(tmp_path / "model.safetensors", 20_000)
    with pytest.raises(InvalidRequest, match="Cannot read the weights"):
        own.update_weights(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(InvalidRequest, match="No other format"):
        own.update_weights(tmp_path)


def test_the_driver_lets_go_of_each_tensor_and_of_replaced_files(own, folder):
    alive = weakref.WeakValueDictionary()

    def tensors():
        for name, tensor in build(1).state_dict().items():
            assert len(alive) <= 2
            alive[name] = copy = tensor.clone()
            yield name, copy

    for _ in range(3):
        own.update_weights(tensors())
    assert len(list(folder.glob("store/*/*"))) == 1


def test_a_new_rank_has_the_current_weights_when_every_source_has_gone(own, folder, tmp_path):
    version = own.update_weights(save(build(1), tmp_path / "step", max_shard_size="100KB"))
    own.update_weights({NORM: build(2).model.norm.weight})
    expected, restarts = bits(own), own.status().restarts
    shutil.rmtree(tmp_path / "step")
    shutil.rmtree(folder / "model")
    kill(own)
    assert bits(own) == expected
    assert (own.status().restarts, own.status().weights_version) == (restarts + 1, version + 1)


def test_a_paused_pool_holds_requests_and_is_not_stalled(own, pool):
    restarts, running = own.status().restarts, own.submit(PROMPT, SLOW)
    own.pause(drain=False)
    assert running.result(0).choices[0].finish_reason == "cancelled"
    waiting, late, dropped = (own.submit(PROMPT, BRIEF, timeout=timeout) for timeout in (None, 0.1, None))
    dropped.cancel()
    own.sleep()
    own.wake()
    time.sleep(3.5)
    assert (own.status().state, own.status().waiting, own.status().restarts) == ("paused", 1, restarts)
    assert late.result(0).choices[0].finish_reason == "timeout" and not waiting.done()
    version = own.update_weights(build(1).state_dict())
    own.resume()
    assert waiting.result().weights_version == version and waiting.result().choices[0].logprobs != bits(pool)


@pytest.mark.slow
@pytest.mark.slow
def test_a_survivor_takes_a_partial_update_over_files_that_were_only_touched(ray_runtime, tmp_path):
    with Pool(save(build(), tmp_path), tp=2, cache_tokens=256) as pool:
        before = bits(pool)
        os.utime(tmp_path / "model.safetensors")
        kill(pool)
        wait_until(lambda: pool.status().restarts == 1)
        assert bits(pool) == before
        assert pool.update_weights({NORM: build(1).state_dict()[NORM]}) == 1 and bits(pool) != before


def test_a_rank_that_dies_asleep_is_replaced_only_when_it_is_needed(own):
    own.update_weights(build(1).state_dict())
    expected = bits(own)
    own.update_weights(build(2).state_dict())
    own.sleep()
    workers, waiting = own.status().workers, own.submit(PROMPT, BRIEF)
    kill(own)
    wait_until(lambda: not own._driver.fleet.num_serving)
    time.sleep(1)
    assert own.status().state == "asleep"
    assert own._driver.fleet.replicas[0]._group is None
    own.update_weights(build(1).state_dict())
    assert own.status().workers != workers and not waiting.done()
    own.wake()
    assert waiting.result().choices[0].logprobs == expected


@pytest.mark.slow
def test_every_replica_takes_an_update_during_which_one_dies(own, tiny):
    model = nudge(build(), 1, "mlp")
    own.update_weights(model.state_dict())
    with Pool(tiny("llama"), replicas=2, cache_tokens=256, cpus_per_rank=1) as two:
        fleet = two._driver.fleet
        wait_until(lambda: fleet.num_serving == 2)
        kill(two)
        two.update_weights({name: each for name, each in model.state_dict().items() if "mlp" in name})
        wait_until(lambda: fleet.num_serving == 2 and two.status().restarts, 60)
        for survivor in (1, 0):  # Only it can answer.
            wait_until(lambda: all(queue.isolation.is_open for queue in two._driver.dispatcher._ledger._queues), 60)
            kill(two, 1 - survivor)
            assert bits(two) == bits(own)
        two.pause()
        waiting = two.submit(PROMPT, BRIEF)
    assert waiting.result(0).choices[0].finish_reason == "cancelled"
    with pytest.raises(Unavailable, match="closed"):
        two.resume()


def test_a_store_removes_what_a_killed_pool_left_and_nothing_else(tmp_path):
    killed, living, new = (WeightStore(tmp_path) for _ in range(3))
    left, kept = (store.add({NORM: torch.ones(3)}).paths[0] for store in (killed, living))
    os.close(killed._claim)
    new.add({NORM: torch.ones(3)})
    assert os.path.exists(kept) and not os.path.exists(left)


PATHS = ("/update_weights_from_disk", "/pause", "/resume", "/sleep", "/wake_up", "/reset_prefix_cache")
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
PATHS += (LOAD, UNLOAD)


def test_a_server_takes_no_change_without_admin_keys(http, server):
    assert {http.post(path).status_code for path in PATHS} == {403}
    with Client(server) as client, pytest.raises(Forbidden, match="--admin-keys-file"):
        client.pause()
    with pytest.raises(InvalidOption, match="also an API key"):
        Keys([USER_KEY], [USER_KEY])


@pytest.mark.parametrize("user_keys", [[USER_KEY], []])
def test_only_an_admin_key_changes_a_server(user_keys, own, pool, tiny, tmp_path):
    with (
        serving(own, keys=Keys(user_keys, [ADMIN_KEY])) as service,
        httpx2.Client(base_url=service.http_url, timeout=60, trust_env=False) as http,
        Client(service.address, api_key=USER_KEY) as user,
        Client(service.address, api_key=ADMIN_KEY) as admin,
    ):

        def post(path, key=ADMIN_KEY, **body):
            return http.post(path, json=body or None, headers={"x-api-key": key})

        assert {post(path, USER_KEY).status_code for path in PATHS} == {403 if user_keys else 401}
        assert {http.post(path).status_code for path in PATHS} == {401}
        adapter, _ = save_adapter(tiny("llama"), tmp_path / "lora")
        admin.load_adapter("team/a", adapter)
        assert post(LOAD, lora_name="b", lora_path=adapter).status_code == 200
        of_adapters = partial(user.load_adapter, "c", adapter), partial(user.unload_adapter, "b")
        for change in (user.pause, user.resume, user.sleep, user.wake, user.reset_prefix_cache, *of_adapters):
            with pytest.raises(KeyRefused):
                change()
        assert user.status().adapters == ["team/a", "b"]
        admin.unload_adapter("b")
        assert [post(UNLOAD, lora_name="team/a").status_code for _ in range(2)] == [200, 400]
        assert "no folder ''" in post(PATHS[0], model_path="").text
        version = admin.update_weights(save(build(1), tmp_path))
        assert user.submit(PROMPT, BRIEF).result().weights_version == admin.status().weights_version == version
        assert bits(admin) != bits(pool)
        with pytest.raises(InvalidRequest, match="need a Pool"):
            admin.update_weights(build().state_dict())
        for body in ({}, {"model_path": str(tmp_path / "none")}, {"model_path": str(tmp_path), "load_format": "pt"}):
            assert post(PATHS[0], **body).status_code == 400
        assert post("/pause?mode=keep").status_code == 400 and post("/sleep?level=1").status_code == 200
        assert (http.get("/health").status_code, user.status().state) == (200, "asleep")
        handles = [user.submit(PROMPT, BRIEF) for _ in range(3)]  # They fill the queue.
        assert post(PATHS[0], model_path=tiny("llama")).json() == {"success": True, "weights_version": version + 1}
        assert post("/wake_up").status_code == 200
        assert [handle.result().choices[0].logprobs for handle in handles] == [bits(pool)] * 3
        assert user.submit(PROMPT, BRIEF).result().usage.cached_tokens
        admin.reset_prefix_cache()
        assert not user.submit(PROMPT, BRIEF).result().usage.cached_tokens
