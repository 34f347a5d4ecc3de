"""OpenTelemetry spans of requests, if the standard OTEL_* variables ask for them. No span holds a user's text."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context

from shardstep.cluster.api.errors import InvalidOption, ShardstepError
from shardstep.cluster.api.handle import Handle
from shardstep.cluster.transport.proxies import grpc_proxy_options, is_loopback

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SpanExporter

logger = logging.getLogger(__name__)


class Tracing:
    def __init__(self, model: str) -> None:
        self._model = model
        self._provider = _make_provider(exporters) if (exporters := _make_exporters()) else None

    @contextmanager
    def span(self, route: str, headers: Mapping[str, str]) -> Iterator[Callable[[Handle], None]]:
        """A span under the caller's `traceparent`, if any. Yields a function that records the ended request in it."""
        if self._provider is None:
            yield lambda _: None
            return
        from opentelemetry.propagate import extract

        span = self._provider.get_tracer("shardstep").start_span(route, extract(headers), SpanKind.SERVER)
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

    def _describe(self, span: Span, handle: Handle, began: int) -> None:
        summary = handle.buffer.summary
        assert self._provider and summary
        usage, timings, error = summary.usage, summary.timings, summary.error
        span.set_attributes(
            {
                "gen_ai.response.id": handle.request_id,
                "gen_ai.response.finish_reasons": [str(log.finish_reason) for log in handle.buffer.logs],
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
    """The OTLP protocol, or None if no spans are to be sent by OTLP."""
    if "otlp" not in _exporter_names():
        return None
    is_grpc_port = _otlp_setting("ENDPOINT").rstrip("/").endswith(":4317")
    protocol = _otlp_setting("PROTOCOL") or ("grpc" if is_grpc_port else "http/protobuf")
    if protocol not in ("grpc", "http/protobuf"):
        raise InvalidOption(f"The OTLP protocol must be grpc or http/protobuf, not {protocol}.")
    return protocol


def _otlp_setting(name: str) -> str:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")


def _exporter_names() -> set[str]:
    """The SDK's default is OTLP to localhost. A server sends nothing unless it is given an endpoint or an exporter."""
    names = set(os.environ.get("OTEL_TRACES_EXPORTER", "").lower().replace(",", " ").split())
    if "none" in names or os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return set()
    return names or ({"otlp"} if _otlp_setting("ENDPOINT") else set())


def _make_exporters() -> "list[SpanExporter]":
    names = _exporter_names()
    exporters = [_make_otlp_exporter(protocol)] if (protocol := choose_protocol()) else []
    if "console" in names:
        from opentelemetry.sdk.trace.export import ConsoleSpanExporter

        exporters.append(ConsoleSpanExporter())
    for name in sorted(names - {"otlp", "console"}):
        logger.warning("OTEL_TRACES_EXPORTER names %s, which gets no spans: use otlp, console or none.", name)
    return exporters


def _make_otlp_exporter(protocol: str) -> "SpanExporter":
    import requests
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    endpoint = _otlp_setting("ENDPOINT") or "localhost"
    if protocol == "grpc":
        options: Any = grpc_proxy_options(endpoint)
        return over_grpc.OTLPSpanExporter(channel_options=options)
    if not is_loopback(endpoint):
        return over_http.OTLPSpanExporter()
    direct = requests.Session()
    direct.trust_env = False
    return over_http.OTLPSpanExporter(session=direct)


def _make_provider(exporters: "list[SpanExporter]") -> "TracerProvider":
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    try:
        import opentelemetry.propagate  # noqa: F401  It reads OTEL_PROPAGATORS as it is imported.
    except ValueError as error:
        raise InvalidOption(f"Cannot use OTEL_PROPAGATORS: {error}") from None
    name = OTELResourceDetector().detect().attributes.get("service.name") or "shardstep"
    provider = TracerProvider(resource=Resource.create({"service.name": name}), shutdown_on_exit=False)
    for exporter in exporters:
        provider.add_span_processor(BatchSpanProcessor(exporter))
    return provider


def _mark_failed(span: Span, code: str) -> None:
    """Records only the error's code, since its message may quote the request."""
    span.set_attribute("error.type", code)
    span.set_status(StatusCode.ERROR)
