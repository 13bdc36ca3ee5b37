"""Exports each call as OpenTelemetry spans.

The gateway writes all the spans when the call ends. It derives the engines' spans from when their outputs arrived and
from the queue time that they report. So a killed replica loses no span, no clocks need to agree, and an engine step
pays nothing. A replica that sent no output has no `engine.*` spans.

A request's `traceparent` header or gRPC metadata makes it part of the caller's trace, and decides whether it is
sampled.
"""

import base64
import os
from typing import Any
from urllib.parse import unquote_to_bytes, urlsplit

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from opentelemetry.util.re import parse_env_headers

from shoal.actors.gateway.routing.stream import Attempt, RequestStream
from shoal.actors.gateway.telemetry.context import RequestContext

MAX_TRACED_STREAMS = 16  # streams of one call that get spans; a call for embeddings can have thousands

_FAULT_OUTCOMES = ("lost", "frozen", "not_finite")


class RequestTracer:
    """The `RequestObserver` that sends spans to an OTLP endpoint, in batches from a background thread."""

    def __init__(self, endpoint: str) -> None:
        has_service_name = "OTEL_SERVICE_NAME" in os.environ or "service.name=" in os.environ.get(
            "OTEL_RESOURCE_ATTRIBUTES", ""
        )
        resource = Resource.create({} if has_service_name else {"service.name": "shoal"})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_create_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("shoal")

    def on_request_end(self, context: RequestContext) -> None:
        """Writes the call's root span and its streams' spans, if the call is sampled."""
        parent = TraceContextTextMapPropagator().extract(context.headers, Context())
        root = self._tracer.start_span(context.route, parent, trace.SpanKind.SERVER, start_time=context.arrival_unix_ns)
        if not root.is_recording():
            return
        context.trace_id = trace.format_trace_id(root.get_span_context().trace_id)
        root.set_attributes({key: value for key, value in _call_attributes(context).items() if value is not None})
        if context.status >= 500:
            root.set_status(trace.StatusCode.ERROR)
        for stream in context.streams[:MAX_TRACED_STREAMS]:
            self._add_stream(context, root, stream)
        root.end(_to_unix_ns(context, context.end_time))

    def close(self) -> None:
        """Sends the buffered spans, and stops the exporter."""
        self._provider.shutdown()

    def _add_stream(self, context: RequestContext, root: trace.Span, stream: RequestStream) -> None:
        """Writes a span for each of a stream's waits at the gateway and each of its attempts on a replica."""

        def add_span(
            name: str, parent: trace.Span, start: float, end: float, attempt: Attempt | None = None
        ) -> trace.Span:
            parent_context = trace.set_span_in_context(parent, Context())
            span = self._tracer.start_span(name, parent_context, start_time=_to_unix_ns(context, start))
            if attempt:
                span.set_attributes(_attempt_attributes(attempt))
                span.set_status(
                    trace.StatusCode.ERROR if attempt.outcome in _FAULT_OUTCOMES else trace.StatusCode.UNSET
                )
            span.end(_to_unix_ns(context, end))
            return span

        waiting_since = stream.arrival_time
        for attempt in stream.attempts:
            if attempt.start_time > waiting_since:
                add_span("gateway.queue", root, waiting_since, attempt.start_time)
            replica = add_span("replica", root, attempt.start_time, attempt.end_time, attempt)
            waiting_since = attempt.end_time
            if attempt.first_output_time:
                started = min(attempt.start_time + attempt.queue_seconds, attempt.first_output_time)
                add_span("engine.queue", replica, attempt.start_time, started)
                add_span("engine.prefill", replica, started, attempt.first_output_time)
                if attempt.num_output_tokens > 1:
                    add_span("engine.decode", replica, attempt.first_output_time, attempt.last_output_time)
        if not stream.attempts or stream.attempts[-1].outcome not in ("finished", "aborted"):
            add_span("gateway.queue", root, waiting_since, context.end_time)


def _create_exporter(endpoint: str) -> SpanExporter:
    """Returns the gRPC or HTTP exporter for an endpoint's URL.

    A user and password in the URL become a header, since the exporters log their endpoint when they fail.
    """
    url = urlsplit(endpoint)
    credentials, _, address = url.netloc.rpartition("@")
    headers = None
    if credentials:
        user, _, password = credentials.partition(":")
        token = base64.b64encode(unquote_to_bytes(f"{user}:{password}")).decode()
        env_headers = os.environ.get(
            "OTEL_EXPORTER_OTLP_TRACES_HEADERS", os.environ.get("OTEL_EXPORTER_OTLP_HEADERS", "")
        )
        headers = {**parse_env_headers(env_headers, liberal=True), "authorization": f"Basic {token}"}
    if url.scheme.startswith("grpc"):
        return GrpcExporter(address, insecure=url.scheme == "grpc", headers=headers)
    path = url.path if url.path.strip("/") else "/v1/traces"
    return HttpExporter(url._replace(netloc=address, path=path).geturl(), headers=headers)


def _to_unix_ns(context: RequestContext, moment: float) -> int:
    """Converts a monotonic time during the call to Unix nanoseconds."""
    return context.arrival_unix_ns + round((moment - context.arrival_time) * 1e9)


def _call_attributes(context: RequestContext) -> dict[str, Any]:
    """Returns the root span's attributes, some of which may be None."""
    method, _, path = context.route.partition(" ")
    protocol = {"http.request.method": method, "http.route": path} if path else {"rpc.method": method}
    attributes: dict[str, Any] = protocol | {
        "http.response.status_code" if path else "shoal.status": context.status,
        "error.type": (context.error.code or str(context.status)) if context.error else None,
        "shoal.request_id": context.id,
        "shoal.tenant": context.tenant,
    }
    processor = context.output_processor
    if not processor:
        return attributes
    usage = context.usage()
    return attributes | {
        "gen_ai.request.model": processor.model_name,
        "gen_ai.response.id": processor.id,
        "gen_ai.response.finish_reasons": context.finish_reasons(),
        "gen_ai.usage.input_tokens": usage["prompt_tokens"],
        "gen_ai.usage.output_tokens": usage["completion_tokens"],
        "gen_ai.latency.time_to_first_token": context.time_to_first_token(),
        "shoal.cached_tokens": usage["cached_tokens"],
    }


def _attempt_attributes(attempt: Attempt) -> dict[str, Any]:
    return {
        "shoal.replica": attempt.replica_id,
        "shoal.node": attempt.node,
        "shoal.outcome": attempt.outcome,
        "shoal.tokens": attempt.num_output_tokens,
        "shoal.cached_tokens": attempt.num_cached_tokens,
    }
