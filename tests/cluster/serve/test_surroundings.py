"""Proxy variables and OpenTelemetry's variables, against a proxy and collectors of the tests' own."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from shardstep import Client, Unavailable
from shardstep.cluster.serve.common.tracing import Tracing
from shardstep.cluster.transport.proxies import is_loopback


@contextmanager
def recording():
    """An HTTP server that forwards nothing. It keeps the target and the body of each request."""

    class Recorder(BaseHTTPRequestHandler):
        def do_POST(self):
            server.seen.append((self.path, self.rfile.read(int(self.headers.get("content-length", 0)))))
            self.send_response(200 if self.command == "POST" else 502)
            self.end_headers()

        do_CONNECT = do_POST

    with ThreadingHTTPServer(("127.0.0.1", 0), Recorder) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture(autouse=True)
def proxy(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith("OTEL_"):
            monkeypatch.delenv(name)
    with recording() as server:
        for name in ("http_proxy", "https_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, server.url)
        yield server


@pytest.fixture
def collector(monkeypatch):
    with recording() as server:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", server.url)
        yield server


@pytest.fixture
def grpc_server():
    """Answers every call with an empty message, and keeps the names of the methods."""
    methods = []

    class Handler(grpc.GenericRpcHandler):
        def service(self, details):
            methods.append(details.method.rpartition("/")[2])
            return grpc.unary_unary_rpc_method_handler(lambda *_: b"")

    server = grpc.server(ThreadPoolExecutor(1), [Handler()])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield port, methods
    server.stop(0).wait()


def send_a_span():
    tracing = Tracing("model")
    with tracing.span("route", {}):
        pass
    tracing.close()


def test_loopback_is_told_from_other_hosts_in_every_spelling():
    here = ["127.0.0.1:1", "127.9.9.9:1", "LOCALHOST:1", "localhost.", "a.localhost:1", "[::1]:1", "0.0.0.0:1"]
    here += ["[::ffff:127.0.0.1]:1", "dns:///localhost:1", "dns:localhost:1", "ipv6:[::1]:1", "https://localhost/v1"]
    elsewhere = ["192.0.2.1:1", "localhost.example:1", "127.0.0.1.example:1", "http://localhost@a.example", "[", ""]
    assert [address for address in here + elsewhere if is_loopback(address)] == here


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "ipv4:127.0.0.1"])
def test_a_client_reaches_loopback_directly(proxy, grpc_server, host):
    port, methods = grpc_server
    with Client(f"{host}:{port}") as client:
        client.status()
    assert (methods, proxy.seen) == (["GetStatus"], [])


def test_other_hosts_are_left_to_the_proxy(proxy, monkeypatch):
    with Client("pool.invalid:50051") as client, pytest.raises(Unavailable):
        client.status()
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://collector.invalid:4318")
    send_a_span()
    assert {target for target, _ in proxy.seen} == {"pool.invalid:50051", "http://collector.invalid:4318/v1/traces"}


def test_spans_reach_a_collector_on_loopback_directly(proxy, collector, grpc_server, monkeypatch):
    send_a_span()
    port, methods = grpc_server
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    send_a_span()
    assert (len(collector.seen), methods, proxy.seen) == (1, ["Export"], [])


@pytest.mark.parametrize(
    ("name", "value", "num_exports"),
    [
        *(("TRACES_EXPORTER", value, 0) for value in ("none", " None", "console", "zipkin")),
        *(("TRACES_EXPORTER", value, 1) for value in ("", "otlp", "zipkin, otlp")),
        *(("SDK_DISABLED", "TRUE", 0), ("SDK_DISABLED", "false", 1), ("TRACES_SAMPLER", "always_off", 0)),
    ],
)
def test_the_sdks_variables_decide_whether_spans_are_sent(collector, monkeypatch, name, value, num_exports):
    monkeypatch.setenv(f"OTEL_{name}", value)
    send_a_span()
    assert len(collector.seen) == num_exports


def test_the_sdks_variables_name_the_service(collector, monkeypatch):
    send_a_span()
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "service.name=listed,team=a")
    send_a_span()
    monkeypatch.setenv("OTEL_SERVICE_NAME", "named")
    send_a_span()
    resources = [ExportTraceServiceRequest.FromString(body).resource_spans[0].resource for _, body in collector.seen]
    found = [{each.key: each.value.string_value for each in resource.attributes} for resource in resources]
    assert [(each["service.name"], each.get("team")) for each in found] == [
        ("shardstep", None),
        ("listed", "a"),
        ("named", "a"),
    ]
