"""`shoal serve` and `shoal stop`: bring a fleet up, and either leave it running or take it down.

Ray is imported only in the driver, and there only once its environment has been set.
"""

import contextlib
import functools
import logging
import socket
import time
from collections.abc import Callable
from pathlib import Path

from shoal.cluster import embedded
from shoal.cluster.daemons import Daemon
from shoal.cluster.supervisor import Supervisor, leave_signals_to_supervisor, supervise
from shoal.configs.errors import StartupError, first_line
from shoal.configs.settings import Settings

Say = Callable[[str], None]


def serve(settings: Settings, say: Say) -> None:
    with contextlib.nullcontext() if settings.ray_address else embedded.cluster_folder() as folder:
        signalled = supervise(functools.partial(_serve, settings, say, folder))
    if not settings.detach:
        say("stopped")
    elif signalled:  # the fleet may not have its new settings yet, so a script must not go on as if it had
        raise KeyboardInterrupt


def stop(ray_address: str, port: int, say: Say) -> None:
    """Drains and removes a detached fleet."""
    if supervise(functools.partial(_stop, ray_address, port, say)):
        raise KeyboardInterrupt
    say("stopped")


def _serve(settings: Settings, say: Say, folder: Path | None, supervisor: Supervisor) -> None:
    began = time.monotonic()
    from shoal.cluster.preflight import preflight  # here, so that the supervisor stays small and has no threads

    with preflight(settings, say) as settings:
        if folder:
            say("starting Ray")
            supervisor.report(logs=embedded.logs_in(folder))
            embedded.start_ray(folder)
            leave_signals_to_supervisor()  # Ray has put in its own handler
            supervisor.divert_noise()
            say(f"Ray's logs are in {embedded.logs_in(folder)}")
        else:
            say("joining Ray")
            _join(settings.ray_address or "auto", supervisor)
        from shoal.cluster.foreground import Foreground

        Foreground(settings, say, supervisor).run(began)


def _stop(ray_address: str, port: int, say: Say, supervisor: Supervisor) -> None:
    _join(ray_address, supervisor)
    from shoal.cluster.application import Application, detached_name

    if not (app := Application.find(detached_name(port))):
        supervisor.report(logs=None)  # they have nothing to add
        raise StartupError(f"the cluster has no detached fleet for port {port}")
    say("draining")
    try:
        app.drain()
        while not app.drained():
            time.sleep(0.2)
    finally:
        app.remove()


def _join(address: str, supervisor: Supervisor) -> None:
    """Joins a cluster, and tells the supervisor where its logs and daemons are."""
    import ray

    try:
        host, _, port = address.rpartition(":")
        if port.isdigit() and "://" not in host:  # Ray would retry for minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:  # Ray raises a different class for each way that this can fail
        raise StartupError(f"cannot join Ray at {address}: {first_line(error)}") from None
    leave_signals_to_supervisor()  # Ray has put in its own handler
    supervisor.before_exit = ray.shutdown  # so that the cluster records a job that ended in order
    if "://" in address:  # by way of Ray's client server, from where the daemons may be out of reach
        return
    from shoal.actors.contact import ON_THE_HEAD

    context = ray.get_runtime_context()
    host, _, port = context.gcs_address.rpartition(":")
    daemons = [Daemon("Ray's GCS", host.strip("[]"), int(port))]
    supervisor.report(logs=Path(context.get_temp_dir(), context.get_session_name(), "logs"), daemons=tuple(daemons))
    supervisor.divert_noise()
    for node in ray.nodes():
        is_needed = node["NodeID"] == context.get_node_id() or ON_THE_HEAD.keys() <= node["Resources"].keys()
        if node["Alive"] and is_needed:
            daemons.append(Daemon("Ray's raylet", node["NodeManagerAddress"], node["NodeManagerPort"]))
    supervisor.report(daemons=tuple(daemons))
