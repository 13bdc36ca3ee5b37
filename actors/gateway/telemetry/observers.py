"""Who is told of each call, as the settings have it."""

from collections.abc import Callable

from shoal.actors.gateway.telemetry.context import RequestObserver
from shoal.actors.gateway.telemetry.request_log import RequestLog
from shoal.configs.errors import StartupError
from shoal.configs.settings import Settings


def import_tracer() -> Callable[[str], RequestObserver]:
    try:
        from shoal.actors.gateway.telemetry.tracing import RequestTracer
    except ImportError:
        raise StartupError("--otlp-traces-endpoint needs OpenTelemetry: pip install '.[tracing]'") from None
    return RequestTracer


def create_observers(settings: Settings) -> list[RequestObserver]:
    """Traces come first, since the log names them."""
    witnesses = [import_tracer()(settings.otlp_traces_endpoint)] if settings.otlp_traces_endpoint else []
    return [*witnesses, RequestLog(settings.request_log)] if settings.request_log else witnesses
