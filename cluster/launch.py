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
from shoal.cluster.daemons import RayDaemon
from shoal.cluster.supervisor import SupervisorClient, leave_signals_to_supervisor, supervise
from shoal.configs.errors import StartupError, first_line
from shoal.configs.settings import Settings

PrintLine = Callable[[str], None]


def serve(settings: Settings, print_line: PrintLine) -> None:
    """Runs a fleet until a signal comes, or with --detach until it is ready. Raises StartupError if it fails."""
    with contextlib.nullcontext() if settings.ray_address else embedded.cluster_folder() as folder:
        signalled = supervise(functools.partial(_serve, settings, print_line, folder))
    if not settings.detach:
        print_line("stopped")
    elif signalled:  # the fleet may not have its new settings yet, so a script must not go on as if it had
        raise KeyboardInterrupt


def stop(ray_address: str, port: int, print_line: PrintLine) -> None:
    """Drains and removes a detached fleet."""
    if supervise(functools.partial(_stop, ray_address, port, print_line)):
        raise KeyboardInterrupt
    print_line("stopped")


def _serve(settings: Settings, print_line: PrintLine, folder: Path | None, supervisor: SupervisorClient) -> None:
    """Does the work of `shoal serve` in the driver. `folder` is an embedded cluster's, or None to join a cluster."""
    start_time = time.monotonic()
    from shoal.cluster.preflight import preflight  # here, so that the supervisor stays small and has no threads

    with preflight(settings, print_line) as settings:
        if folder:
            print_line("starting Ray")
            supervisor.report(logs=embedded.ray_logs_folder(folder))
            embedded.start_ray(folder)
            leave_signals_to_supervisor()  # Ray has put in its own handler
            supervisor.redirect_ray_output()
            print_line(f"Ray's logs are in {embedded.ray_logs_folder(folder)}")
        else:
            print_line("joining Ray")
            _join_cluster(settings.ray_address or "auto", supervisor)
        from shoal.cluster.foreground import ForegroundLauncher

        ForegroundLauncher(settings, print_line, supervisor).run(start_time)


def _stop(ray_address: str, port: int, print_line: PrintLine, supervisor: SupervisorClient) -> None:
    """Does the work of `shoal stop` in the driver."""
    _join_cluster(ray_address, supervisor)
    from shoal.cluster.application import FleetApplication, detached_fleet_name

    app = FleetApplication.find(detached_fleet_name(port))
    if not app:
        supervisor.report(logs=None)  # Ray's logs have nothing to add to this error
        raise StartupError(f"the cluster has no detached fleet for port {port}")
    print_line("draining")
    try:
        app.drain()
        while not app.is_drained():
            time.sleep(0.2)
    finally:
        app.remove()


def _join_cluster(address: str, supervisor: SupervisorClient) -> None:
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
    from shoal.actors.ray_internals import HEAD_NODE_RESOURCES

    context = ray.get_runtime_context()
    host, _, port = context.gcs_address.rpartition(":")
    daemons = [RayDaemon("Ray's GCS", host.strip("[]"), int(port))]
    supervisor.report(logs=Path(context.get_temp_dir(), context.get_session_name(), "logs"), daemons=tuple(daemons))
    supervisor.redirect_ray_output()
    for node in ray.nodes():
        is_needed = node["NodeID"] == context.get_node_id() or HEAD_NODE_RESOURCES.keys() <= node["Resources"].keys()
        if node["Alive"] and is_needed:
            daemons.append(RayDaemon("Ray's raylet", node["NodeManagerAddress"], node["NodeManagerPort"]))
    supervisor.report(daemons=tuple(daemons))
