"""The access log, request ids and CORS."""

import json
import logging
import os
import socket
from urllib.parse import urlsplit

import grpc
import httpx2
import pytest

from shardstep import Client, InvalidRequest
from shardstep.cluster.api.errors import InvalidOption
from shardstep.cluster.cli import log_queue, logs
from shardstep.cluster.serve.common.listen_config import ListenConfig
from shardstep.proto.v1 import generation_pb2 as pb
from shardstep.proto.v1.generation_pb2_grpc import GenerationStub
from support.pools import SLOW, serving, wait_until

CALL = {"prompt": "abc", "max_tokens": 2, "ignore_eos": True}


@pytest.fixture
def logged(caplog):
    """Finds the one record that has these fields. It is written after the response has gone."""
    caplog.set_level(logging.DEBUG, "shardstep.access")

    def find(**wanted):
        def matching():
            return [each for each in caplog.records if wanted.items() <= getattr(each, "fields", {}).items()]

        wait_until(matching, seconds=5)
        (record,) = matching()
        return record

    return find


def test_a_call_is_logged_with_its_clients_id_and_its_tokens(http, logged):
    reply = http.post("/v1/completions?key=secret", json=CALL, headers={"x-request-id": "trace-1"})
    assert reply.headers["x-request-id"] == reply.headers["request-id"] == "trace-1"
    record = logged(request_id="trace-1", route="POST /v1/completions", status=200, client="127.0.0.1")
    assert record.levelname == "INFO" and "secret" not in record.getMessage()
    assert record.getMessage().endswith("request_id=trace-1 prompt_tokens=3 cached_tokens=0 completion_tokens=2")
    assert json.loads(logs._Json().format(record))["completion_tokens"] == 2


@pytest.mark.parametrize("offered", ["a status=200", "a" * 129, 'a"', "", b"\xe9"])
def test_a_caller_cannot_forge_a_line_or_a_field(http, logged, offered):
    reply = http.get("/a%0Ashardstep:%20GET%20status=200", headers={"x-request-id": offered})
    request_id = reply.headers["x-request-id"]
    assert len(request_id) == 32
    message = logged(request_id=request_id, status=404).getMessage()
    assert message.isprintable() and message.count("status=") == 1


def test_refusals_failed_streams_and_hang_ups_are_told_apart(service, http, pool, logged):
    http.post("/v1/completions", json=CALL | {"n": 0}, headers={"x-request-id": "refused"})
    logged(request_id="refused", status=400, error="invalid_request")
    failing = CALL | {"stream": True, "processor_args": {"fail": {"message": "planted"}}}
    http.post("/v1/completions", json=failing, headers={"x-request-id": "failed"})
    logged(request_id="failed", status=200, error="internal")
    body, url = json.dumps(vars(SLOW) | {"prompt": "a", "max_tokens": 200, "stream": True}), urlsplit(service.http_url)
    with socket.create_connection((url.hostname, url.port)) as raw:
        head = f"POST /v1/completions HTTP/1.1\r\nhost: x\r\nx-request-id: gone\r\ncontent-length: {len(body)}"
        raw.sendall(f"{head}\r\n\r\n{body}".encode())
        wait_until(lambda: pool.status().running == 1)
    logged(request_id="gone", status=499)


def test_polls_are_logged_only_at_debug(http, server, logged):
    http.get("/health")
    with Client(server) as client:
        client.status()
    assert logged(route="GET /health").levelname == logged(route="gRPC GetStatus").levelname == "DEBUG"


def test_grpc_calls_are_logged_and_return_their_id(server, logged):
    with grpc.insecure_channel(server) as channel:
        request = pb.GenerateRequest(text="abc", sampling={"max_tokens": 2, "ignore_eos": True})
        call = GenerationStub(channel).Generate(request, metadata=[("x-request-id", "trace-2")])
        assert list(call) and dict(call.initial_metadata())["x-request-id"] == "trace-2"
        assert dict(call.trailing_metadata())["x-request-id"] == "trace-2"
    logged(request_id="trace-2", route="gRPC Generate", status="OK", client="127.0.0.1", completion_tokens=2)
    with Client(server) as client, pytest.raises(InvalidRequest):
        client.submit([999])
    logged(status="INVALID_ARGUMENT", error="invalid_request")


def test_a_log_that_nobody_reads_blocks_no_writer_and_counts_its_loss(monkeypatch):
    monkeypatch.setattr(log_queue, "_MAX_LINES", 10)
    reading, writing = os.pipe()
    stream = log_queue.QueuedStream(writing, lambda count: f"{count}\n")
    for _ in range(100):
        stream.write("a" * 100_000 + "\n")
    with open(reading) as pipe:
        num_dropped = stream._num_dropped
        assert num_dropped >= 89 and all(len(pipe.readline()) == 100_001 for _ in range(100 - num_dropped))
        stream.write("last\n")
        assert [pipe.readline(), pipe.readline()] == [f"{num_dropped}\n", "last\n"]
    os.close(writing)


def test_cors_is_off_unless_an_origin_is_named(pool, http):
    def preflight(origin):
        wanted = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,x-api-key"}
        return {"origin": origin, **wanted}

    page = "http://localhost:3000"
    assert "access-control-allow-origin" not in http.options("/v1/completions", headers=preflight(page)).headers
    with serving(pool, cors_origins=(page,)) as service, httpx2.Client(trust_env=False) as client:
        url = f"{service.http_url}/v1/completions"
        allowed, other = (client.options(url, headers=preflight(each)) for each in (page, "http://localhost:3001"))
        assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (200, page)
        assert other.status_code == 400 and "access-control-allow-origin" not in other.headers
        refused = client.post(url, json={}, headers={"origin": page}).headers
        assert refused["access-control-allow-origin"] == page
        assert "x-request-id" in refused["access-control-expose-headers"]


@pytest.mark.parametrize(("origin", "http_port"), [("http://localhost:3000/", 0), ("localhost", 0), ("*", None)])
def test_an_origin_that_could_never_match_is_refused(origin, http_port):
    with pytest.raises(InvalidOption, match="--cors-origin"):
        ListenConfig(http_port=http_port, cors_origins=(origin,)).check()
