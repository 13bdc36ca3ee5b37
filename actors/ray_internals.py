"""Every use of Ray's private or experimental names, and of the way in which Serve names what it creates.

`tests/actors/controller/test_ray_internals.py` checks them against the installed Ray. Serve is imported inside the
functions that need it, so that the actors which do not use it stay small.
"""

import concurrent.futures
import inspect
import re
import threading
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import ray
from ray._private.gc_collect_manager import PythonGCThread
from ray._private.state import available_resources_per_node
from ray.experimental import internal_kv
from ray.util.placement_group import PlacementGroup

from shoal.actors.protocol.remote_methods import find_actor

HEAD_NODE_RESOURCES = {"node:__internal_head__": 0.001}  # an actor that asks for these runs on Ray's head
SERVE_NAMESPACE = "serve"
SERVE_CONTROLLER_NAME = "SERVE_CONTROLLER_ACTOR"

T = TypeVar("T")


class ServePlacementGroup(NamedTuple):
    """The placement group of one Serve replica."""

    id: str
    actor_name: str  # Serve gives the group and the replica's actor the same name
    is_placed: bool


def temp_dir_option(folder: Path) -> dict[str, Any]:
    """Returns the argument of `ray.init` that puts Ray's files in a folder."""
    return {"_temp_dir": str(folder)}


def free_resources_by_node() -> dict[str, dict[str, float]]:
    """Returns the resources that are not reserved, by node id."""
    free: dict[str, dict[str, float]] = available_resources_per_node()
    return free


def stop_gc_thread() -> None:
    """Stops the thread in which Ray runs a full garbage collection whenever its object store fills."""
    for thread in threading.enumerate():
        if isinstance(thread, PythonGCThread):
            thread.stop()


def actor_id(handle: Any) -> str:
    """Returns the id of a handle's actor, which stays the same when Ray restarts the actor."""
    return str(handle._actor_id.hex())


async def ping_actor(handle: Any) -> None:
    """Returns once the actor answers. Raises RayError if it is dead or cannot be reached."""
    await handle.__ray_ready__.remote()


def run_in_actor(handle: Any, function: Callable[[], T]) -> "ray.ObjectRef[T]":
    """Calls a function in the process of any actor."""
    result: ray.ObjectRef[T] = handle.__ray_call__.remote(lambda _: function())
    return result


def kv_get(namespace: str, key: str) -> bytes | None:
    """Reads a value from the key-value store in the memory of Ray's head."""
    data: bytes | None = internal_kv._internal_kv_get(key, namespace=namespace)
    return data


def kv_put(namespace: str, key: str, data: bytes) -> None:
    """Writes a value to the key-value store in the memory of Ray's head."""
    internal_kv._internal_kv_put(key, data, namespace=namespace)


def kv_delete_prefix(namespace: str, prefix: str) -> None:
    """Deletes every key that starts with a prefix."""
    internal_kv._internal_kv_del(prefix, del_by_prefix=True, namespace=namespace)


def surge_option() -> dict[str, Any]:
    """Returns the option with which Serve starts a deployment's new replicas before it stops the old, if it has one."""
    from ray import serve

    return {"max_surge_percent": 100} if "max_surge_percent" in inspect.signature(serve.deployment).parameters else {}


def worker_bundle_index(rank: int) -> int:
    """Returns the bundle of a replica's placement group that a rank other than 0 is to ask for.

    Before Ray 2.57, Serve puts the replica itself in any bundle, so the others ask for any that is free, which is -1.
    """
    return rank if tuple(map(int, ray.__version__.split(".")[:2])) >= (2, 57) else -1


def begin_deleting_app(name: str) -> None:
    """Tells Serve to delete an application, and returns before its replicas have stopped."""
    from ray import serve

    serve.delete(name, _blocking=False)


def try_deleting_apps(names: Collection[str], timeout_seconds: float) -> None:
    """Tells Serve's controller, if there is one, to delete applications. It returns in time even if that is frozen."""
    if serve_controller := find_actor(SERVE_CONTROLLER_NAME, SERVE_NAMESPACE):
        deleted = serve_controller.delete_apps.remote(list(names))
        concurrent.futures.wait([deleted.future()], timeout=timeout_seconds)


def deployment_init_args(app: str, deployment: str) -> tuple[Any, ...]:
    """Returns the arguments with which Serve constructs a deployment's replicas."""
    info, _ = _serve_client().get_deployment_info(deployment, app)
    return tuple(info.replica_config.init_args)


def serve_grpc_options() -> dict[str, Any]:
    """Returns the gRPC options with which Serve was started on this cluster."""
    return _serve_client().get_serve_details().get("grpc_options") or {}


def reports_actor_death(serve_message: str) -> bool:
    """Returns whether Serve's message says that a replica's process died. Serve has no field for that."""
    return "ActorDiedError" in serve_message


def replica_process_title_prefix(app: str) -> str:
    """Returns the start of the process title of each of an application's replicas."""
    return f"ray::ServeReplica:{app}:"


def app_of_replica_actor(actor_name: str) -> str | None:
    """Returns the application that a Serve replica's actor belongs to, or None if the name is not a replica's."""
    match = re.match(r"SERVE_REPLICA::([^#]+)#", actor_name)
    return match[1] if match else None


def replica_actors_by_app() -> dict[str, list[str]]:
    """Returns the names of Serve's replica actors, by application. It asks only Ray's GCS."""
    actors: dict[str, list[str]] = {}
    for actor in ray.util.list_named_actors(all_namespaces=True):
        if app := app_of_replica_actor(actor["name"]):
            actors.setdefault(app, []).append(actor["name"])
    return actors


def placement_groups_by_app() -> dict[str, list[ServePlacementGroup]]:
    """Returns the placement groups of Serve's replicas, by application. It asks only Ray's GCS."""
    groups: dict[str, list[ServePlacementGroup]] = {}
    for entry in ray.util.placement_group_table().values():
        app = app_of_replica_actor(entry["name"])
        if app and entry["state"] != "REMOVED":
            group = ServePlacementGroup(entry["placement_group_id"], entry["name"], entry["state"] == "CREATED")
            groups.setdefault(app, []).append(group)
    return groups


def kill_replica_actor(actor_name: str) -> None:
    """Kills a Serve replica's actor, if it exists."""
    if actor := find_actor(actor_name, SERVE_NAMESPACE):
        ray.kill(actor)


def kill_placement_group(group: ServePlacementGroup) -> None:
    """Ends a Serve replica at once, with every actor in its placement group, even one that is frozen."""
    kill_replica_actor(group.actor_name)  # Serve would wait out its grace period for an actor that has not begun
    ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(group.id)))


def _serve_client() -> Any:
    from ray.serve.context import _get_global_client

    return _get_global_client()
