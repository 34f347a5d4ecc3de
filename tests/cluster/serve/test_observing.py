"""Metrics, the dashboard, traces and logs."""

import json
import logging
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from shardstep import Client, InvalidRequest
from shardstep.cluster.cli import logs
from shardstep.proto.v1 import generation_pb2 as pb
from support.clients import openai_client, scrape
from support.models import random_ids
from support.pools import SLOW, greedy, serving, wait_until

ROOT = Path(__file__).parents[3]


def test_the_metrics_count_what_happened(pool):
    with serving(pool) as service, Client(service.address) as client:
        results = [client.submit(random_ids(10, seed=91), greedy(5)).result() for _ in range(2)]
        with pytest.raises(InvalidRequest):
            client.submit([999])
        figures = scrape(service)
        handle = client.submit("a", SLOW)
        next(iter(handle))
        busy = scrape(service)
        handle.cancel()
        assert scrape(service)["requests_total cancelled"] == 1
    expected = {
        "requests_total length": 2,
        "refusals_total invalid_request": 1,
        "prompt_tokens_total": 20,
        "cached_tokens_total": 8,
        "prefix_hit_ratio": 0.4,
        "completion_tokens_total": 10,
        "step_prefill_tokens_sum": 12,
        "step_decode_tokens_sum": 8,
        "batch_fill_ratio_sum": 20 / 512,
        "time_between_tokens_seconds_count": 8,
        "queue_time_seconds_sum": sum(result.timings.queued for result in results),
        "time_to_first_token_seconds_sum": sum(result.timings.first_token for result in results),
        "request_latency_seconds_sum": sum(result.timings.total for result in results),
        "cache_capacity_bytes": sum(worker.cache_bytes for worker in pool.status().workers),
        "serving": 1,
    }
    assert {name: figures[name] for name in expected} == pytest.approx(expected)
    assert busy["running"] == 1 and 0 < busy["cache_used_bytes"] < busy["cache_capacity_bytes"]
    assert figures["startup_seconds load"] > 0


def test_the_dashboard_shows_every_metric_and_no_other(service):
    dashboard = json.loads((ROOT / "infra/deploy/grafana.json").read_text())
    queries = " ".join(target["expr"] for panel in dashboard["panels"] for target in panel["targets"])
    used, served = set(re.findall(r"shardstep_(\w+)", queries)), {name.split()[0] for name in scrape(service)}

    def families(names):
        return {re.sub("_(bucket|sum|count)$", "", name) for name in names if not name.startswith("process_")}

    assert used <= served and families(used) == families(served)


def test_spans_join_the_callers_trace_and_hold_no_text(pool, monkeypatch):
    bodies = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(200)
            self.end_headers()

    parents = [f"00-{digit * 32}-{digit * 16}-01" for digit in "abc"]
    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{collector.server_port}")
        with serving(pool) as service, Client(service.address) as client:
            request = pb.GenerateRequest(text="secret", sampling={"max_tokens": 3, "ignore_eos": True})
            list(client._stub.Generate(request, metadata=[("traceparent", parents[0])]))
            create = openai_client(service).completions.create
            create(model="", prompt="secret", extra_headers={"traceparent": parents[1]})
            client._stub.Generate(pb.GenerateRequest(), metadata=[("traceparent", parents[2])]).exception()
        wait_until(lambda: bodies)
        collector.shutdown()
    exported = ExportTraceServiceRequest.FromString(b"".join(bodies)).resource_spans
    spans = [span for resource in exported for scope in resource.scope_spans for span in scope.spans]
    roots = {f"00-{span.trace_id.hex()}-{span.parent_span_id.hex()}-01": span for span in spans}
    by_grpc, by_http, refused = (roots[parent] for parent in parents)
    assert (by_grpc.name, by_http.name) == ("shardstep.v1.Generation/Generate", "POST /v1/completions")
    assert {each.key: each.value.int_value for each in by_grpc.attributes}["gen_ai.usage.output_tokens"] == 3
    assert [span.name for span in spans if span.parent_span_id == by_http.span_id] == ["queue", "prefill", "decode"]
    assert refused.status.code == refused.status.STATUS_CODE_ERROR and b"secret" not in b"".join(bodies)


def test_a_log_record_is_one_line_whatever_it_quotes():
    message = "a\nshardstep: forged\x1b[2J\u2028 %s"
    record = logging.LogRecord("shardstep.x", logging.WARNING, "", 0, "%s", (message,), None)
    assert logs._Text().format(record) == r"shardstep: a\nshardstep: forged\x1b[2J\u2028 %s"
    (line,) = logs._Json().format(record).splitlines()
    assert json.loads(line).items() >= {"level": "warning", "message": message}.items()
