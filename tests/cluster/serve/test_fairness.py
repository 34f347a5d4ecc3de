"""One key's requests never get another a refusal or a long wait before they reach the pool."""

import json
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack

import httpx2
import pytest

from shardstep import Client, Overloaded
from shardstep.cluster.serve.common import gateway
from shardstep.cluster.serve.common.fairness import FairExecutor, KeyBudget
from shardstep.cluster.serve.common.keys import Keys
from support.clients import start_upload
from support.pools import greedy, serving, wait_until


def post(service, key, body, padding=0):
    headers, content = {"authorization": f"Bearer {key}"}, json.dumps(body) + " " * padding
    return httpx2.post(
        f"{service.http_url}/v1/completions", content=content, headers=headers, trust_env=False, timeout=60
    )


def test_a_budget_keeps_a_part_for_the_next_key_unless_there_is_no_other():
    shared, alone = (KeyBudget(64, num_keys, "bytes", "") for num_keys in (3, 1))
    with shared.holding("a", 48) as grow, shared.holding("b", 12), shared.holding("c", 3), alone.holding("a", 64):
        with pytest.raises(Overloaded, match="share is 36 bytes, and 48 are taken"):
            grow(49)
        with pytest.raises(Overloaded, match="limit is 64 bytes"), alone.holding("a", 1):
            pass
    assert shared.total == alone.total == 0


def test_owners_take_turns_on_a_thread():
    threads, go, order = FairExecutor("test", 1), threading.Event(), []
    threads.submit("first", go.wait)
    jobs = [threads.submit(owner, lambda owner=owner: order.append(owner)) for owner in "aaaabbc"]
    go.set()
    wait(jobs, timeout=30)
    threads.close()
    assert "".join(order) == "abcabaa"


def test_a_cancelled_job_never_runs_and_frees_its_request():
    threads, go, request = FairExecutor("test", 1), threading.Event(), threading.Event()
    first, job, alive = threads.submit("a", go.wait), threads.submit("a", request.set), weakref.ref(request)
    del request
    assert job.cancel() and alive() is None
    go.set()
    assert first.result(30) and isinstance(threads.submit("a", lambda: 1 / 0).exception(30), ZeroDivisionError)
    threads.close()


def test_one_keys_stalled_uploads_leave_room_for_anothers_large_request(pool, monkeypatch):
    monkeypatch.setattr(gateway, "_MAX_ARRIVING_BYTES", 16 << 17)
    with serving(pool, keys=Keys(["one", "two"])) as service, ExitStack() as stack:
        for number in range(12):
            stack.enter_context(start_upload(service, "one", 1 << 20, b" " * (1 << 17)))
            wait_until(lambda number=number: service._gateway._arriving_bytes.total == (number + 1) << 17)
        statuses = [post(service, key, {"prompt": "a"}, 1 << 17).status_code for key in ("one", "two")]
    assert statuses == [429, 200]


@pytest.mark.parametrize(("fields", "padding"), [({}, 0), ({}, 1 << 17), ({"regex": "a+"}, 0)])
def test_one_keys_backlog_on_the_preparing_threads_delays_no_other_key(pool, monkeypatch, fields, padding):
    encode, reached, release = pool._driver.tokenizer.encode, threading.Semaphore(0), threading.Event()

    def lingering(prompt, *flags):
        if prompt == "slow":
            reached.release()
            release.wait(120)
        return encode(prompt, *flags)

    monkeypatch.setattr(pool._driver.tokenizer, "encode", lingering)
    with serving(pool, keys=Keys(["one", "two"])) as service, ThreadPoolExecutor(6) as threads:
        backlog = [threads.submit(post, service, "one", {"prompt": "slow"} | fields, padding) for _ in range(6)]
        try:
            assert reached.acquire(timeout=30) and reached.acquire(timeout=30)
            wait_until(lambda: sum(map(len, service._gateway._arrivals.values())) == 4)
            monkeypatch.setattr(pool._driver.dispatcher._quota._waiting, "limit", 4)
            assert post(service, "one", {"prompt": "a"}).status_code == 429
            assert post(service, "two", {"prompt": "a"} | fields, padding).status_code == 200
            with Client(service.address, api_key="two") as client:
                assert client.submit("a", greedy(2, **fields)).result().error is None
            assert not any(each.done() for each in backlog)
        finally:
            monkeypatch.undo()
            release.set()
