"""Crowds, slow readers and huge prompts harm nobody else."""

import asyncio
import json
import os
import signal
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from shardstep import Client, InvalidRequest
from shardstep.cluster.serve.grpc import service as grpc_service
from shardstep.cluster.serve.http import server as http_server
from shardstep.proto.v1 import generation_pb2 as pb
from shardstep.proto.v1.generation_pb2_grpc import GenerationStub
from support.pools import greedy, is_empty, serving, wait_until

SHORT = {"max_tokens": 3, "temperature": 0, "ignore_eos": True}
WORDY = pb.GenerateRequest(text="a", sampling={"max_tokens": 200, "ignore_eos": True, "logprobs": 20, "n": 4})
SMALL_WINDOW = [("grpc.http2.lookahead_bytes", 1024), ("grpc.http2.bdp_probe", 0)]


@contextmanager
def paused(pool):
    """So that all that arrives meanwhile is open at once."""
    os.kill(pid := pool.status().workers[0].pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


async def read_tokens(call):
    try:
        return tuple([token async for chunk in call for token in chunk.token_ids])
    except grpc.RpcError as error:
        return error.code()


def test_two_thousand_streams_at_once_all_get_their_answers(server, pool):
    async def crowd():
        async with grpc.aio.insecure_channel(server) as channel:
            requests = [pb.GenerateRequest(tokens={"ids": [i % 250]}, sampling=SHORT) for i in range(2000)]
            with paused(pool):
                calls = [GenerationStub(channel).Generate(request) for request in requests]
                await asyncio.gather(*(call.initial_metadata() for call in calls))
                assert pool.status().waiting == 2000
            return await asyncio.gather(*map(read_tokens, calls))

    expected = [tuple(result.choices[0].token_ids) for result in pool.generate([[i] for i in range(250)], greedy(3))]
    assert asyncio.run(crowd()) == expected * 8


def test_an_overload_is_refused_at_once_while_health_answers(service, server, http, pool, monkeypatch):
    async def crowd():
        async with grpc.aio.insecure_channel(server) as channel:
            generate, request = GenerationStub(channel).Generate, pb.GenerateRequest(text="a", sampling=SHORT)
            with paused(pool):
                calls = [generate(request) for _ in range(50)]
                await asyncio.gather(*(call.initial_metadata() for call in calls))
                reply = http.post("/v1/completions", json={"prompt": "a"})
                assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")
                assert (await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())).status == 1
                assert http.get("/health").json() == {"state": "serving"}
            return Counter(await asyncio.gather(*map(read_tokens, calls)))

    answer = tuple(pool.submit("a", greedy(3)).result().choices[0].token_ids)
    monkeypatch.setattr(pool._driver.dispatcher._quota._waiting, "limit", 4)
    monkeypatch.setattr(service._gateway, "max_queue", 4)
    counts = asyncio.run(crowd())
    assert "5 prompts, and max_queue is 4" in http.post("/v1/completions", json={"prompt": ["a"] * 5}).text
    assert counts[answer] == 4 and set(counts) == {answer, grpc.StatusCode.RESOURCE_EXHAUSTED}


def test_a_reader_that_stops_delays_nobody_and_later_gets_the_rest_in_few_chunks(server, pool):
    with grpc.insecure_channel(server, SMALL_WINDOW) as channel, Client(server) as other:
        call = GenerationStub(channel).Generate(WORDY)
        first = next(call)
        assert other.submit("b", greedy(5)).result().error is None
        wait_until(lambda: is_empty(pool))
        chunks = [first, *call]
    assert sum(len(chunk.token_ids) for chunk in chunks) == 800 and len(chunks) < 100


def test_only_a_write_counts_as_a_stall_and_not_the_wait_for_a_token(monkeypatch):
    monkeypatch.setattr(grpc_service, "STALLED_READER_SECONDS", 0.02)
    unread = asyncio.Queue(2)

    async def stream():
        async with grpc_service._timed_writes(SimpleNamespace(write=unread.put)) as write:
            for number in range(3):
                await asyncio.sleep(0.1)
                await write(number)

    with pytest.raises(TimeoutError):
        asyncio.run(stream())
    assert unread.full()


def test_a_grpc_reader_that_never_returns_is_dropped(service, monkeypatch):
    monkeypatch.setattr(grpc_service, "STALLED_READER_SECONDS", 0.2)
    with grpc.insecure_channel(service.address, SMALL_WINDOW) as channel:
        call = GenerationStub(channel).Generate(WORDY)
        next(call)
        wait_until(lambda: not service._gateway._handles)
        with pytest.raises(grpc.RpcError):
            list(call)


def test_an_http_reader_that_never_returns_is_dropped(pool, monkeypatch):
    monkeypatch.setattr(http_server, "STALLED_READER_SECONDS", 0.2)
    body = json.dumps({"prompt": "a", "max_tokens": 100, "ignore_eos": True, "logprobs": 20, "n": 4})
    with serving(pool) as service, socket.socket() as raw:
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        raw.connect(service._http._listener.getsockname())
        raw.sendall(f"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
        assert raw.recv(12) == b"HTTP/1.1 200"
        wait_until(lambda: not service._http._uvicorn.server_state.connections, seconds=20)


def test_an_upload_counts_by_the_bytes_that_have_come(service, http, monkeypatch):
    monkeypatch.setattr(service._gateway._arriving_bytes, "_capacity", 1 << 20)
    assert http.post("/v1/completions", content=iter([b" " * (1 << 19)] * 3)).status_code == 429
    assert service._gateway._arriving_bytes.total == 0


def test_huge_prompts_that_are_being_tokenised_delay_no_small_one(server, http, pool, monkeypatch):
    encode, reached, release = pool._driver.tokenizer.encode, threading.Semaphore(0), threading.Event()

    def lingering(prompt, *flags):
        if len(prompt) > 1000:
            reached.release()
            release.wait(60)
        return encode(prompt, *flags)

    monkeypatch.setattr(pool._driver.tokenizer, "encode", lingering)
    with Client(server) as client, ThreadPoolExecutor(6) as threads:
        huge = [threads.submit(client.submit, "é" * 50_000) for _ in range(3)]
        by_http = [
            threads.submit(http.post, "/v1/completions", content=json.dumps({"prompt": "é" * 50_000})) for _ in range(3)
        ]
        try:
            assert reached.acquire(timeout=30) and reached.acquire(timeout=30)
            assert client.submit("a", greedy(2, regex="a+")).result().error is None
            assert http.post("/v1/completions", json={"prompt": "a"}).status_code == 200
            assert not any(each.done() for each in huge + by_http)
        finally:
            release.set()
        assert all("100,000 tokens" in str(each.exception()) for each in huge)
        assert all(each.result().status_code == 400 for each in by_http)


@pytest.mark.parametrize("prompt", ["a" * (9 << 20), [1] * (3 << 20)], ids=["text", "tokens"])
def test_a_prompt_over_the_limit_is_refused_untokenised(server, pool, prompt):
    request = pb.GenerateRequest(text=prompt) if isinstance(prompt, str) else pb.GenerateRequest(tokens={"ids": prompt})
    with grpc.insecure_channel(server) as channel:
        assert "the limit is 8,388,608" in GenerationStub(channel).Generate(request).exception().details()
    with pytest.raises(InvalidRequest, match="the limit is 8,388,608"):
        pool.submit(prompt)
