"""A call as OpenTelemetry spans.

The gateway writes them all when the call ends, those of the engines from when their outputs came and the wait that they
report. So a replica that is killed takes no span with it, no clocks need to agree, and a step pays nothing.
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

MAX_TRACED_STREAMS = 16  # of one call, that get spans. A call for embeddings can have thousands

_FAULTS = ("lost", "frozen", "not_finite")


class RequestTracer:
    def __init__(self, endpoint: str) -> None:
        named = "OTEL_SERVICE_NAME" in os.environ or "service.name=" in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", "")
        resource = Resource.create({} if named else {"service.name": "shoal"})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("shoal")

    def on_request_end(self, visit: RequestContext) -> None:
        parent = TraceContextTextMapPropagator().extract(visit.headers, Context())
        root = self._tracer.start_span(visit.route, parent, trace.SpanKind.SERVER, start_time=visit.arrival_unix_ns)
        if not root.is_recording():
            return
        visit.trace_id = trace.format_trace_id(root.get_span_context().trace_id)
        root.set_attributes({key: value for key, value in _describe(visit).items() if value is not None})
        if visit.status >= 500:
            root.set_status(trace.StatusCode.ERROR)
        for stream in visit.streams[:MAX_TRACED_STREAMS]:
            self._add_stream(visit, root, stream)
        root.end(_nanoseconds(visit, visit.end_time))

    def close(self) -> None:
        self._provider.shutdown()

    def _add_stream(self, visit: RequestContext, root: trace.Span, stream: RequestStream) -> None:
        def add(name: str, parent: trace.Span, began: float, ended: float, leg: Attempt | None = None) -> trace.Span:
            context = trace.set_span_in_context(parent, Context())
            span = self._tracer.start_span(name, context, start_time=_nanoseconds(visit, began))
            if leg:
                span.set_attributes(_describe_leg(leg))
                span.set_status(trace.StatusCode.ERROR if leg.outcome in _FAULTS else trace.StatusCode.UNSET)
            span.end(_nanoseconds(visit, ended))
            return span

        waiting = stream.arrival_time
        for leg in stream.attempts:
            if leg.start_time > waiting:
                add("gateway.queue", root, waiting, leg.start_time)
            replica = add("replica", root, leg.start_time, waiting := leg.end_time, leg)
            if leg.first_output_time:
                started = min(leg.start_time + leg.queue_seconds, leg.first_output_time)
                add("engine.queue", replica, leg.start_time, started)
                add("engine.prefill", replica, started, leg.first_output_time)
                if leg.num_output_tokens > 1:
                    add("engine.decode", replica, leg.first_output_time, leg.last_output_time)
        if not stream.attempts or stream.attempts[-1].outcome not in ("finished", "aborted"):
            add("gateway.queue", root, waiting, visit.end_time)


def _exporter(endpoint: str) -> SpanExporter:
    """A user and password in the URL become a header, since the exporters log their endpoint when they fail."""
    url = urlsplit(endpoint)
    credentials, _, address = url.netloc.rpartition("@")
    headers = None
    if credentials:
        user, _, password = credentials.partition(":")
        token = base64.b64encode(unquote_to_bytes(f"{user}:{password}")).decode()
        given = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_HEADERS", os.environ.get("OTEL_EXPORTER_OTLP_HEADERS", ""))
        headers = {**parse_env_headers(given, liberal=True), "authorization": f"Basic {token}"}
    if url.scheme.startswith("grpc"):
        return GrpcExporter(address, insecure=url.scheme == "grpc", headers=headers)
    path = url.path if url.path.strip("/") else "/v1/traces"
    return HttpExporter(url._replace(netloc=address, path=path).geturl(), headers=headers)


def _nanoseconds(visit: RequestContext, moment: float) -> int:
    return visit.arrival_unix_ns + round((moment - visit.arrival_time) * 1e9)


def _describe(visit: RequestContext) -> dict[str, Any]:
    method, _, path = visit.route.partition(" ")
    protocol = {"http.request.method": method, "http.route": path} if path else {"rpc.method": method}
    known: dict[str, Any] = protocol | {
        "http.response.status_code" if path else "shoal.status": visit.status,
        "error.type": visit.error and (visit.error.code or str(visit.status)),
        "shoal.request_id": visit.id,
        "shoal.tenant": visit.tenant,
    }
    if not (job := visit.job):
        return known
    usage = visit.usage()
    return known | {
        "gen_ai.request.model": job.model_name,
        "gen_ai.response.id": job.id,
        "gen_ai.response.finish_reasons": visit.finish_reasons(),
        "gen_ai.usage.input_tokens": usage["prompt_tokens"],
        "gen_ai.usage.output_tokens": usage["completion_tokens"],
        "gen_ai.latency.time_to_first_token": visit.time_to_first_token(),
        "shoal.cached_tokens": usage["cached_tokens"],
    }


def _describe_leg(leg: Attempt) -> dict[str, Any]:
    return {
        "shoal.replica": leg.replica_id,
        "shoal.node": leg.node,
        "shoal.outcome": leg.outcome,
        "shoal.tokens": leg.num_output_tokens,
        "shoal.cached_tokens": leg.num_cached_tokens,
    }
