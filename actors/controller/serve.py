"""The controller's hands: Ray Serve, and what Ray knows of the cluster. Every call here blocks.

Each replica is a Serve application of its own. Within one deployment Serve would pick its own victims, and
could neither keep a replica off a node nor give it other bundles than its fellows have.
"""

import contextlib
import logging
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray
from ray import serve
from ray._private.state import available_resources_per_node
from ray.exceptions import ActorDiedError
from ray.util.placement_group import PlacementGroup

from shoal.actors.controller.resources import RayResources, ResourcePlan, actor_options
from shoal.actors.protocol.controller_client import AnyActorHandle
from shoal.actors.replica.deployment import Replica
from shoal.configs.layout import read_parallel_layout

_SERVE_NAMESPACE = "serve"
_PREFILL = ".prefill"
_LEAVING_SECONDS = 120  # well over what a gateway takes to move a replica's requests


class ReplicaID(NamedTuple):
    """All that a replica's application is named for, so that a new controller can take it over."""

    model_tag: str  # a tag
    revision: str
    id: str
    is_prefill: bool = False


@dataclass(frozen=True)
class AppStatus:
    status: str  # Serve's
    message: str
    is_placed: bool | None  # whether its placement group has found room; None before there is one


@dataclass(frozen=True)
class ClusterNode:
    id: str
    address: str
    resources: RayResources


@dataclass(frozen=True)
class ClusterSnapshot:
    gateway_status: str | None  # the status of its application, if there is one
    replicas: dict[ReplicaID, AppStatus]
    nodes: list[ClusterNode]


def list_nodes() -> list[ClusterNode]:
    return [
        ClusterNode(node["NodeID"], node["NodeManagerAddress"], node["Resources"])
        for node in ray.nodes()
        if node["Alive"]
    ]


def free_resources() -> dict[str, RayResources]:
    free: dict[str, RayResources] = available_resources_per_node()
    return free


class ServeDeployer:
    def __init__(self, fleet: str, controller: AnyActorHandle) -> None:
        """The fleet has the name of its gateway's application."""
        self._fleet, self._controller = fleet, controller
        self._pattern = re.compile(re.escape(fleet) + r"\.([0-9a-f]{8})" * 3 + f"({re.escape(_PREFILL)})?")
        logging.getLogger("ray.serve").setLevel(logging.WARNING)

    def snapshot(self) -> ClusterSnapshot:
        apps = _applications()
        own = {_post(match): app for name, app in apps.items() if (match := self._pattern.fullmatch(name))}
        groups = {} if all(app.status == "RUNNING" for app in own.values()) else self._groups()
        posts = {}
        for post, app in own.items():
            placed = any(group["state"] == "CREATED" for group in groups[post]) if post in groups else None
            message = "\n".join([app.message, *(deployment.message for deployment in app.deployments.values())])
            posts[post] = AppStatus(app.status.value, message, app.status == "RUNNING" or placed)
        return ClusterSnapshot(apps[self._fleet].status.value if self._fleet in apps else None, posts, list_nodes())

    def start(self, replicas: dict[ReplicaID, ResourcePlan], cordoned: frozenset[str]) -> bool:
        """Not once the gateway is going: deploying would bring back a Serve that has been shut down."""
        gateway = _applications().get(self._fleet)
        if gateway is None or gateway.status == "DELETING":
            return False
        targets = [
            serve.RunTarget(self._application(post, plan, cordoned), name=self._name(post), route_prefix=None)
            for post, plan in replicas.items()
        ]
        serve.run_many(targets, wait_for_ingress_deployment_creation=False, wait_for_applications_running=False)
        return True

    def stop(self, replica_id: ReplicaID, gracefully: bool) -> None:
        """Otherwise it goes at once, with its placement group and every rank in that, even one that is frozen."""
        serve.delete(self._name(replica_id), _blocking=False)
        for group in [] if gracefully else self._groups().get(replica_id, []):
            with contextlib.suppress(ValueError):  # Serve would wait out its grace for an actor that has not begun
                ray.kill(ray.get_actor(group["name"], _SERVE_NAMESPACE))
            ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(group["placement_group_id"])))

    def stop_all(self) -> None:
        survey = self.snapshot()
        for post, sighting in survey.replicas.items():
            self.stop(post, gracefully=sighting.status == "RUNNING")
        if (more := extra_gateways_app_name(self._fleet)) in _applications():
            serve.delete(more, _blocking=False)

    def _name(self, post: ReplicaID) -> str:
        return ".".join([self._fleet, post.model_tag, post.revision, post.id]) + _PREFILL * post.is_prefill

    def _groups(self) -> dict[ReplicaID, list[dict[str, Any]]]:
        """Serve names a placement group after its replica's actor, and that after its application."""
        groups: dict[ReplicaID, list[dict[str, Any]]] = {}
        for entry in ray.util.placement_group_table().values():
            if entry["state"] != "REMOVED" and (match := self._pattern.search(entry["name"])):
                groups.setdefault(_post(match), []).append(entry)
        return groups

    def _application(self, post: ReplicaID, plan: ResourcePlan, barred: frozenset[str]) -> serve.Application:
        model, needs = plan[0].for_pool(post.is_prefill), plan[1]
        options, ranks = actor_options(needs), read_parallel_layout(model).world_size
        elsewhere = {"ray.io/node-id": f"!in({','.join(sorted(barred))})"} if barred else {}
        deployment = serve.deployment(
            Replica,
            ray_actor_options=options,  # with no runtime_env, or Serve would not pass on the controller's
            placement_group_bundles=[needs] * ranks,
            placement_group_strategy="PACK",
            placement_group_bundle_label_selector=[elsewhere] * ranks,
            max_constructor_retry_count=1,  # the controller decides when and where to try again
            graceful_shutdown_wait_loop_s=0.01,  # Serve's own handles carry no request to wait for
            graceful_shutdown_timeout_s=_LEAVING_SECONDS,
        )
        return deployment.bind(post.id, post.is_prefill, model, options, self._controller)


def extra_gateways_app_name(fleet: str) -> str:
    """The application of the gateways that may be on any node."""
    return f"{fleet}.gateways"


def _post(name: re.Match[str]) -> ReplicaID:
    return ReplicaID(name[1], name[2], name[3], bool(name[4]))


def _applications() -> dict[str, serve.schema.ApplicationStatusOverview]:
    try:
        return serve.status().applications
    except ActorDiedError:  # Serve has been shut down
        return {}
