"""Starts and stops replicas through Ray Serve, and reads what Ray knows of the cluster. Every call blocks.

Each replica is a Serve application of its own. Within one deployment Serve would pick which to stop, and could
neither keep a replica off a node nor give it other bundles than the other replicas have.
"""

import logging
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray
from ray import serve
from ray.exceptions import ActorDiedError

from shoal.actors import ray_internals
from shoal.actors.controller.resources import RayResources, ResourcePlan
from shoal.actors.replica.deployment import Replica
from shoal.actors.replica.placement import ReplicaPlacement
from shoal.configs.layout import read_parallel_layout

_PREFILL_SUFFIX = ".prefill"
_GRACEFUL_SHUTDOWN_SECONDS = 120  # well over what a gateway takes to move a replica's requests


class ReplicaID(NamedTuple):
    """A replica's identity. Its application's name holds all of it, so that a new controller can take it over."""

    model_tag: str  # the `short_hash` of the model's name
    revision: str  # a hash of the settings that the replica started with
    id: str
    is_prefill: bool = False


@dataclass(frozen=True)
class AppStatus:
    """What Serve and Ray know of one replica's application."""

    status: str  # Serve's status, such as "RUNNING"
    message: str
    is_placed: bool | None  # whether its placement group has found room; None before there is one
    process_died: bool = False  # whether Serve has seen the replica's process die

    @property
    def has_placement_group(self) -> bool:
        return self.is_placed is not None


@dataclass(frozen=True)
class ClusterNode:
    """A living node of the Ray cluster, with its total resources."""

    id: str
    address: str
    resources: RayResources


@dataclass(frozen=True)
class ClusterSnapshot:
    """The fleet's applications and the cluster's nodes at one moment."""

    gateway_status: str | None  # the status of the gateway's application, if there is one
    replicas: dict[ReplicaID, AppStatus]
    nodes: list[ClusterNode]


def list_nodes() -> list[ClusterNode]:
    return [
        ClusterNode(node["NodeID"], node["NodeManagerAddress"], node["Resources"])
        for node in ray.nodes()
        if node["Alive"]
    ]


class ServeDeployer:
    """Deploys and deletes one fleet's replicas as Serve applications."""

    def __init__(self, fleet: str, controller: Any) -> None:
        """`fleet` is the fleet's name, which is also that of its gateway's application."""
        self._fleet = fleet
        self._controller = controller
        self._app_name_pattern = re.compile(
            re.escape(fleet) + r"\.([0-9a-f]{8})" * 3 + f"({re.escape(_PREFILL_SUFFIX)})?"
        )
        logging.getLogger("ray.serve").setLevel(logging.WARNING)

    def snapshot(self) -> ClusterSnapshot:
        """Returns the status of the fleet's applications, and the living nodes."""
        apps = _applications()
        replica_apps = {}
        for name, app in apps.items():
            if match := self._app_name_pattern.fullmatch(name):
                replica_apps[ReplicaID(match[1], match[2], match[3], bool(match[4]))] = app
        all_running = all(app.status == "RUNNING" for app in replica_apps.values())
        groups_by_app = {} if all_running else ray_internals.placement_groups_by_app()
        statuses = {}
        for replica_id, app in replica_apps.items():
            groups = groups_by_app.get(self._app_name(replica_id))
            is_placed = any(group.is_placed for group in groups) if groups else None
            message = "\n".join([app.message, *(deployment.message for deployment in app.deployments.values())])
            died = ray_internals.reports_actor_death(message)
            statuses[replica_id] = AppStatus(app.status.value, message, app.status == "RUNNING" or is_placed, died)
        gateway_status = apps[self._fleet].status.value if self._fleet in apps else None
        return ClusterSnapshot(gateway_status, statuses, list_nodes())

    def start(self, replicas: dict[ReplicaID, ResourcePlan], cordoned: frozenset[str]) -> bool:
        """Begins to deploy replicas on the nodes that are not cordoned, and returns whether it did.

        It does not once the gateway is being deleted, since deploying would bring back a Serve that has been shut
        down.
        """
        gateway = _applications().get(self._fleet)
        if gateway is None or gateway.status == "DELETING":
            return False
        targets = [
            serve.RunTarget(
                self._application(replica_id, plan, cordoned), name=self._app_name(replica_id), route_prefix=None
            )
            for replica_id, plan in replicas.items()
        ]
        serve.run_many(targets, wait_for_ingress_deployment_creation=False, wait_for_applications_running=False)
        return True

    def stop(self, replica_id: ReplicaID, gracefully: bool) -> None:
        """Begins to remove a replica. Unless that is to be graceful, all its ranks end at once, even a frozen one."""
        name = self._app_name(replica_id)
        ray_internals.begin_deleting_app(name)
        if not gracefully:
            for group in ray_internals.placement_groups_by_app().get(name, []):
                ray_internals.kill_placement_group(group)

    def stop_all(self) -> None:
        """Begins to remove every replica, and the gateways on other nodes."""
        for replica_id, app in self.snapshot().replicas.items():
            self.stop(replica_id, gracefully=app.status == "RUNNING")
        extra_gateways = extra_gateways_app_name(self._fleet)
        if extra_gateways in _applications():
            ray_internals.begin_deleting_app(extra_gateways)

    def _app_name(self, replica_id: ReplicaID) -> str:
        name = ".".join([self._fleet, replica_id.model_tag, replica_id.revision, replica_id.id])
        return name + _PREFILL_SUFFIX if replica_id.is_prefill else name

    def _application(self, replica_id: ReplicaID, plan: ResourcePlan, cordoned: frozenset[str]) -> serve.Application:
        model = plan[0].for_pool(replica_id.is_prefill)
        placement = self._placement(replica_id, plan, cordoned)
        deployment = serve.deployment(
            Replica,
            # With no runtime_env, or Serve would not pass on the controller's.
            ray_actor_options=placement.actor_options(0),
            placement_group_bundles=list(placement.bundles),
            placement_group_strategy="PACK",
            placement_group_bundle_label_selector=list(placement.label_selectors),
            max_constructor_retry_count=1,  # the controller decides when and where to try again
            graceful_shutdown_wait_loop_s=0.01,  # Serve's own handles carry no request to wait for
            graceful_shutdown_timeout_s=_GRACEFUL_SHUTDOWN_SECONDS,
        )
        return deployment.bind(replica_id.id, replica_id.is_prefill, model, placement, self._controller)

    def _placement(self, replica_id: ReplicaID, plan: ResourcePlan, cordoned: frozenset[str]) -> ReplicaPlacement:
        """Returns a placement in which each rank reserves all that it needs, on any node that is not cordoned."""
        model, needs = plan
        num_ranks = read_parallel_layout(model.for_pool(replica_id.is_prefill)).world_size
        label_selector = {"ray.io/node-id": f"!in({','.join(sorted(cordoned))})"} if cordoned else {}
        return ReplicaPlacement((needs,) * num_ranks, (label_selector,) * num_ranks)


def extra_gateways_app_name(fleet: str) -> str:
    """Returns the name of the application of the gateways that may run on any node."""
    return f"{fleet}.gateways"


def _applications() -> dict[str, serve.schema.ApplicationStatusOverview]:
    try:
        return serve.status().applications
    except ActorDiedError:  # Serve has been shut down
        return {}
