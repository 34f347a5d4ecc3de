"""OpenTelemetry spans of requests, if the standard OTEL_* variables name an endpoint. No span holds a user's text."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from shardstep.cluster.api.errors import InvalidOption, ShardstepError
from shardstep.cluster.api.handle import Handle

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.trace import Span


class Tracing:
    def __init__(self, model: str) -> None:
        self._model = model
        self._provider = _make_provider(protocol) if (protocol := choose_protocol()) else None

    @contextmanager
    def span(self, route: str, headers: Mapping[str, str]) -> Iterator[Callable[[Handle], None]]:
        """Under the caller's `traceparent`, if any. Yields a function that takes the request once it has ended."""
        if self._provider is None:
            yield lambda _: None
            return
        from opentelemetry.trace import SpanKind
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        parent = TraceContextTextMapPropagator().extract({"traceparent": headers.get("traceparent", "")})
        span = self._provider.get_tracer("shardstep").start_span(route, parent, SpanKind.SERVER)
        span.set_attribute("gen_ai.request.model", self._model)
        began = time.time_ns()
        try:
            yield lambda handle: self._describe(span, handle, began)
        except ShardstepError as error:
            _mark_failed(span, error.code)
            raise
        finally:
            span.end()

    def close(self) -> None:
        if self._provider:
            self._provider.shutdown()

    def _describe(self, span: "Span", handle: Handle, began: int) -> None:
        from opentelemetry.trace import set_span_in_context

        assert self._provider and handle._summary
        usage, timings, error = handle._summary.usage, handle._summary.timings, handle._summary.error
        span.set_attributes(
            {
                "gen_ai.response.id": handle.request_id,
                "gen_ai.response.finish_reasons": [str(log.finish_reason) for log in handle._logs],
                "gen_ai.usage.input_tokens": usage.prompt_tokens,
                "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
                "gen_ai.usage.output_tokens": usage.completion_tokens,
            }
        )
        if error:
            _mark_failed(span, error.code)
        tracer, within = self._provider.get_tracer("shardstep"), set_span_in_context(span)
        for name, start, end in (
            ("queue", 0.0, timings.queued),
            ("prefill", timings.queued, timings.first_token),
            ("decode", timings.first_token, timings.total),
        ):
            if start is not None:
                part = tracer.start_span(name, within, start_time=began + int(start * 1e9))
                part.end(began + int((timings.total if end is None else end) * 1e9))


def choose_protocol() -> str | None:
    """None without an endpoint."""

    def setting(name: str) -> str | None:
        return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")

    if not (endpoint := setting("ENDPOINT")):
        return None
    protocol = setting("PROTOCOL") or ("grpc" if endpoint.rstrip("/").endswith(":4317") else "http/protobuf")
    if protocol not in ("grpc", "http/protobuf"):
        raise InvalidOption(f"The OTLP protocol must be grpc or http/protobuf, not {protocol}.")
    return protocol


def _make_provider(protocol: str) -> "TracerProvider":
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    resource = Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME") or "shardstep"})
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    exporter = over_grpc.OTLPSpanExporter() if protocol == "grpc" else over_http.OTLPSpanExporter()
    provider.add_span_processor(BatchSpanProcessor(exporter))
    return provider


def _mark_failed(span: "Span", code: str) -> None:
    """By the code alone: a message may quote the request."""
    from opentelemetry.trace import StatusCode

    span.set_attribute("error.type", code)
    span.set_status(StatusCode.ERROR)
