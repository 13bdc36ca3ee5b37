"""Creates the optional request observers that the settings ask for: the tracer and the request log."""

from collections.abc import Callable

from shoal.actors.gateway.telemetry.context import RequestObserver
from shoal.actors.gateway.telemetry.request_log import RequestLog
from shoal.configs.errors import StartupError
from shoal.configs.settings import Settings


def import_tracer() -> Callable[[str], RequestObserver]:
    """Returns the tracer's class. Raises StartupError if OpenTelemetry, an optional dependency, is not installed."""
    try:
        from shoal.actors.gateway.telemetry.tracing import RequestTracer
    except ImportError:
        raise StartupError("--otlp-traces-endpoint needs OpenTelemetry: pip install '.[tracing]'") from None
    return RequestTracer


def create_observers(settings: Settings) -> list[RequestObserver]:
    """Returns the observers in the order in which they must run: the tracer sets the trace id that the log records."""
    observers = []
    if settings.otlp_traces_endpoint:
        create_tracer = import_tracer()
        observers.append(create_tracer(settings.otlp_traces_endpoint))
    if settings.request_log:
        observers.append(RequestLog(settings.request_log))
    return observers
