"""`shoal serve`: bring a fleet up, and either leave it running or take it down on a signal."""

import contextlib
import logging
import signal
import socket
import time
from collections.abc import Callable, Iterator

from shoal.cluster.embedded import embedded_cluster
from shoal.cluster.preflight import preflight
from shoal.configs.errors import StartupError, first_line
from shoal.configs.settings import Settings

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def serve(settings: Settings, say: Callable[[str], None]) -> None:
    began = time.monotonic()
    with preflight(settings, say) as settings:
        _run(settings, say, began)


def _run(settings: Settings, say: Callable[[str], None], began: float) -> None:
    signals: list[int] = []

    def count_signals() -> None:
        for number in _SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # nohup means it
                signal.signal(number, lambda number, _: signals.append(number))

    count_signals()
    say("joining Ray" if settings.ray_address else "starting Ray")
    with _joined(settings.ray_address) if settings.ray_address else embedded_cluster() as logs:
        from shoal.cluster.foreground import Foreground  # imports Ray, which had to wait until now

        count_signals()  # Ray has put in its own handler
        if logs:
            say(f"Ray's logs are in {logs}")
        Foreground(settings, say, signals).run(began)
    if not settings.detach:
        say("stopped")


def stop(ray_address: str, port: int, say: Callable[[str], None]) -> None:
    """Drains and removes a detached fleet."""
    with _joined(ray_address):
        from shoal.cluster.application import Application, detached_name

        if not (app := Application.find(detached_name(port))):
            raise StartupError(f"the cluster has no detached fleet for port {port}")
        say("draining")
        app.drain()
        while not app.drained():
            time.sleep(0.2)
        app.remove()
    say("stopped")


@contextlib.contextmanager
def _joined(address: str) -> Iterator[None]:
    import ray

    try:
        host, _, port = address.rpartition(":")
        if port.isdigit() and "://" not in host:  # Ray would retry for minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:  # Ray raises a different class for each way that this can fail
        raise StartupError(f"cannot join Ray at {address}: {first_line(error)}") from None
    try:
        yield
    finally:
        ray.shutdown()
