"""Who is told of each call, as the settings have it."""

from collections.abc import Callable

from shoal.actors.gateway.request_log import RequestLog
from shoal.actors.gateway.visit import Witness
from shoal.configs.errors import StartupError
from shoal.configs.settings import Settings


def find_tracing() -> Callable[[str], Witness]:
    try:
        from shoal.actors.gateway.tracing import Tracing
    except ImportError:
        raise StartupError("--otlp-traces-endpoint needs OpenTelemetry: pip install '.[tracing]'") from None
    return Tracing


def open_witnesses(settings: Settings) -> list[Witness]:
    """Traces come first, since the log names them."""
    witnesses = [find_tracing()(settings.otlp_traces_endpoint)] if settings.otlp_traces_endpoint else []
    return [*witnesses, RequestLog(settings.request_log)] if settings.request_log else witnesses
