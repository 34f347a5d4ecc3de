"""Connections and uploads that say too little are dropped, and take nothing from others meanwhile."""

import json
import resource
import select
import socket
import ssl
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import grpc
import httpx2
import psutil
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

from shardstep import Client
from shardstep.cluster.serve.common.connection_limits import max_connections
from shardstep.cluster.serve.common.keys import Keys
from shardstep.cluster.serve.grpc import server as grpc_server
from shardstep.cluster.serve.grpc import service as grpc_service
from shardstep.cluster.serve.http import body as http_body
from shardstep.cluster.serve.http import connections
from shardstep.cluster.transport.tls import Tls
from support.clients import start_upload
from support.pools import greedy, plain_environment, serving, wait_until

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
HALF_HEADER, HALF_HELLO = b"GET /health HTTP/1.1\r\nhost:", b"\x16\x03\x01\x02\x00\x01"
OWN_CONNECTION = [("grpc.use_local_subchannel_pool", 1)]
GENERATE = "/shardstep.v1.Generation/Generate"


def connect(address, opening=b""):
    raw = socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])), timeout=30)
    with suppress(ConnectionError):
        raw.sendall(opening)
    return raw


def read_to_the_end(raw):
    """Raises TimeoutError if the server keeps the connection."""
    data = b""
    with raw, suppress(ConnectionError, ssl.SSLError):
        while piece := raw.recv(4096):
            data += piece
    return data


def trickle(raw):
    """A byte at a time, until the server answers or hangs up."""
    for _ in range(600):
        if select.select([raw], [], [], 0.05)[0]:
            return
        with suppress(ConnectionError):
            raw.send(b"a")
    pytest.fail("The server is still waiting.")


def assert_healthy(address, http_url):
    assert httpx2.get(f"{http_url}/health", trust_env=False, timeout=30).status_code == 200
    with grpc.insecure_channel(address, OWN_CONNECTION) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        assert check(health_pb2.HealthCheckRequest(), timeout=30, wait_for_ready=True).status == 1


@pytest.fixture
def patience(monkeypatch):
    def set_seconds(seconds):
        for module in (connections, grpc_server):
            monkeypatch.setattr(module, "HEADER_SECONDS", seconds)

    return set_seconds


@pytest.fixture
def few_connections(monkeypatch, patience):
    patience(600)
    monkeypatch.setattr("shardstep.cluster.serve.server.max_connections", lambda *_: (16, 16))


def test_a_connection_without_a_whole_header_is_dropped(pool, patience):
    patience(0.3)
    with serving(pool) as service:
        again = HALF_HEADER + b" x\r\n\r\n"
        silent = [connect(service.http_url, opening) for opening in (b"", HALF_HEADER)]
        silent += [connect(service.address, opening) for opening in (b"", PREFACE[:9], PREFACE)]
        silent += [connect(service.address, PREFACE + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0]))]
        trickle(first := connect(service.http_url, HALF_HEADER))
        second, reply = connect(service.http_url, again), b""
        while not reply.endswith(b"}"):
            reply += second.recv(4096)
        trickle(second)
        for raw in (*silent, first, second):
            read_to_the_end(raw)


def test_a_connection_that_stalls_before_during_or_after_a_tls_handshake_is_dropped(pool, patience, tmp_path):
    patience(1)
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    context.set_alpn_protocols(["h2", "http/1.1"])
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(cert := tmp_path / "cert.pem")
    issued.private_key_pem.write_to_path(key := tmp_path / "key.pem")
    with serving(pool, tls=Tls.checked(cert, key, None)) as service:
        addresses = service.http_url, service.address
        stalled = [connect(address, opening) for address in addresses for opening in (b"", HALF_HELLO)]
        stalled += [context.wrap_socket(connect(address), server_hostname="127.0.0.1") for address in addresses]
        for raw in stalled:
            read_to_the_end(raw)
        wait_until(lambda: not service._http._connections._open)


def test_a_slow_answer_and_a_kept_connection_outlast_the_time_for_headers(pool, patience):
    patience(0.3)
    slow = {"prompt": "a", "max_tokens": 12, "ignore_eos": True, "processor_args": {"slow": {"seconds": 0.05}}}
    with serving(pool) as service, httpx2.Client(base_url=service.http_url, trust_env=False, timeout=60) as http:
        assert http.post("/v1/completions", json=slow).json()["usage"]["completion_tokens"] == 12
        (kept,) = service._http._connections._open
        read_to_the_end(connect(service.http_url))
        assert http.get("/health").status_code == 200 and list(service._http._connections._open) == [kept]


def test_silent_connections_make_way_for_health_and_cut_no_call_short(pool, few_connections):
    slow = {"ignore_eos": True, "processor_args": {"slow": {"seconds": 0.05}}}
    with serving(pool) as service, Client(service.address) as client, ExitStack() as stack:
        by_grpc = client.submit("a", greedy(40, **slow))
        body = {"prompt": "a", "max_tokens": 40, "stream": True, **slow}
        by_http = stack.enter_context(
            httpx2.stream("POST", f"{service.http_url}/v1/completions", json=body, trust_env=False, timeout=60)
        )
        for number in range(40):
            stack.enter_context(connect(service.http_url, HALF_HEADER * (number % 2)))
            stack.enter_context(connect(service.address, PREFACE * (number % 2)))
        assert_healthy(service.address, service.http_url)
        assert len(service._http._connections._open) <= 17
        assert by_grpc.result().error is None and by_http.read().endswith(b"[DONE]\n\n")


def test_one_keys_open_calls_leave_connections_for_health_and_for_another_key(pool, few_connections):
    with serving(pool, keys=Keys(["one", "two"])) as service, ExitStack() as stack:
        uploads = [stack.enter_context(start_upload(service, "one", 100, b"{")) for _ in range(30)]
        assert b" 429 " in uploads[-1].recv(4096)
        assert_healthy(service.address, service.http_url)
        url, headers = f"{service.http_url}/v1/completions", {"authorization": "Bearer two"}
        assert httpx2.post(url, json={"prompt": "a"}, headers=headers, trust_env=False, timeout=30).status_code == 200


def test_an_upload_that_trickles_is_dropped_and_one_that_keeps_coming_is_not(service, http, monkeypatch):
    monkeypatch.setattr(http_body, "UPLOAD_SECONDS", 1)
    trickle(raw := start_upload(service, "none", 1 << 20, b" " * (1 << 17)))
    assert read_to_the_end(raw).startswith(b"HTTP/1.1 408")

    def steadily():
        for _ in range(15):
            yield b" " * (1 << 16)
            threading.Event().wait(0.1)
        yield json.dumps({"prompt": "a"}).encode()

    assert http.post("/v1/completions", content=steadily()).status_code == 200
    monkeypatch.setattr(http_body, "_WHOLE_UPLOAD_SECONDS", 0)
    assert read_to_the_end(start_upload(service, "none", 1 << 20, b" " * (1 << 17))).startswith(b"HTTP/1.1 408")


@contextmanager
def call_without_a_message(address, key):
    ended = threading.Event()

    def withheld():
        ended.wait(60)
        yield b""

    with grpc.insecure_channel(address, OWN_CONNECTION) as channel:
        try:
            yield channel.stream_stream(GENERATE)(withheld(), timeout=30, metadata=[("authorization", f"Bearer {key}")])
        finally:
            ended.set()


def test_a_grpc_message_is_waited_for_only_after_its_key_and_not_for_long(pool, monkeypatch):
    monkeypatch.setattr(grpc_service, "UPLOAD_SECONDS", 0.2)
    with serving(pool, keys=Keys(["one"])) as service:
        with call_without_a_message(service.address, "wrong") as call:
            assert call.code() == grpc.StatusCode.UNAUTHENTICATED
        with call_without_a_message(service.address, "one") as call:
            assert call.code() == grpc.StatusCode.UNAVAILABLE and "did not arrive within 0.2 s" in call.details()


def test_one_keys_grpc_calls_leave_connections_for_health_and_for_another_key(pool, few_connections):
    with serving(pool, keys=Keys(["one", "two"])) as service, ExitStack() as stack:
        calls = [stack.enter_context(call_without_a_message(service.address, "one")) for _ in range(10)]
        wait_until(lambda: service._grpc._connections._busy.total == 10)
        with call_without_a_message(service.address, "one") as call:
            assert call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert_healthy(service.address, service.http_url)
        with Client(service.address, api_key="two") as client:
            assert client.submit("a", greedy(2)).result().error is None
        assert not any(call.done() for call in calls)
        stack.close()
        wait_until(lambda: service._grpc._connections._busy.total == 0)


def test_the_limits_leave_the_driver_descriptors_of_its_own(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, 1024))
    monkeypatch.setattr(psutil.Process, "num_fds", lambda _: 88)
    assert max_connections(2, has_http=True) == (200, 600)
    assert max_connections(2, has_http=False)[0] == 800


@pytest.mark.slow
def test_a_server_with_1024_descriptors_answers_and_recovers_among_2200_silent_connections(tiny):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    serve = [Path(sys.executable).with_name("shardstep"), "serve", tiny("llama"), "--port", "0", "--http-port", "0"]
    command = ["sh", "-c", 'ulimit -n 1024 && exec "$@"', "sh", *serve]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=plain_environment()) as server:
        try:
            url = next(line for line in server.stderr if "HTTP is at" in line).split()[-1]
            address = next(server.stderr).split()[-1]
            silent = [connect(each, b"P" * (number % 2)) for each in (url, address) for number in range(1100)]
            assert_healthy(address, url)
            assert psutil.Process(server.pid).num_fds() < 1024 - 100
            with Client(address) as client:
                psutil.Process(client.status().workers[0].pid).kill()
                assert client.submit("a", greedy(3)).result().error is None and client.status().restarts == 1
            for raw in silent:
                read_to_the_end(raw)
        finally:
            server.terminate()
