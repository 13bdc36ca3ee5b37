"""Deploys a fleet's replicas on devices that a trainer has reserved from Ray.

Serve makes a placement group for each replica, and cannot use one that exists. So a colocated replica's own group only
pins each rank to its device's node, and the rank is told which GPU to use. The trainer's reservation keeps other jobs
off that GPU.
"""

import threading
from dataclasses import dataclass, replace
from typing import Any

import ray

from shoal.actors import ray_internals
from shoal.actors.controller import serve
from shoal.actors.controller.resources import ResourcePlan
from shoal.actors.controller.serve import AppStatus, ClusterSnapshot, ReplicaID, ServeDeployer
from shoal.actors.protocol.remote_methods import find_actor
from shoal.actors.replica.placement import ReplicaPlacement
from shoal.configs.layout import read_parallel_layout

_WAITING_FOR_DEVICES = AppStatus("DEPLOYING", "", is_placed=False)
_JUST_DEPLOYED = AppStatus("DEPLOYING", "", is_placed=None)


@dataclass(frozen=True)
class TrainerDevice:
    """The place for one rank: a node, and the trainer's GPU there if it has one."""

    node_id: str
    node_address: str
    gpu_id: str | None  # as CUDA_VISIBLE_DEVICES takes it

    @staticmethod
    def for_this_process() -> "TrainerDevice":
        """Returns the node of the calling task or actor, and the first GPU that Ray has given it."""
        context = ray.get_runtime_context()
        gpu_ids = context.get_accelerator_ids().get("GPU")
        return TrainerDevice(context.get_node_id(), ray.util.get_node_ip_address(), gpu_ids[0] if gpu_ids else None)


def trainer_sentinel_name(fleet: str) -> str:
    """Returns the name of the actor that ends when the trainer exits or gives up its placement group."""
    return f"{fleet}.trainer"


class ColocatedDeployer(ServeDeployer):
    """Gives each rank one of the trainer's devices, and ends the fleet when the trainer has gone.

    A replica for which too few devices are free is reported as having no room, as Ray would report it, and is deployed
    once others have stopped.
    """

    def __init__(self, fleet: str, controller: Any, devices: tuple[TrainerDevice, ...]) -> None:
        super().__init__(fleet, controller)
        self._devices = devices
        self._lock = threading.Lock()
        self._waiting: dict[ReplicaID, tuple[ResourcePlan, frozenset[str]]] = {}  # with the nodes to keep off
        self._assigned: dict[ReplicaID, tuple[int, ...]] = {}  # each deployed replica's indexes into `_devices`

    def snapshot(self) -> ClusterSnapshot:
        """Deploys the waiting replicas that now fit, and returns a snapshot that includes those which still wait."""
        with self._lock:
            snapshot = super().snapshot()
            if snapshot.gateway_status and not find_actor(trainer_sentinel_name(self._fleet)):
                self._waiting.clear()
                ray_internals.begin_deleting_app(self._fleet)  # the controller then removes the rest, and itself
            statuses = dict.fromkeys(self._waiting, _JUST_DEPLOYED)
            self._deploy_waiting(snapshot)
            statuses |= dict.fromkeys(self._waiting, _WAITING_FOR_DEVICES)
        return replace(snapshot, replicas=snapshot.replicas | statuses)

    def start(self, replicas: dict[ReplicaID, ResourcePlan], cordoned: frozenset[str]) -> bool:
        """Queues replicas for the next snapshot, which says which devices are free."""
        with self._lock:
            self._waiting |= {replica_id: (plan, cordoned) for replica_id, plan in replicas.items()}
        return True

    def stop(self, replica_id: ReplicaID, gracefully: bool) -> None:
        with self._lock:
            was_waiting = self._waiting.pop(replica_id, None)
        if not was_waiting:
            super().stop(replica_id, gracefully)

    def stop_all(self) -> None:
        with self._lock:
            self._waiting.clear()
        super().stop_all()

    def _deploy_waiting(self, snapshot: ClusterSnapshot) -> None:
        self._assigned = {replica_id: self._assigned_to(replica_id) for replica_id in snapshot.replicas}
        living_nodes = {node.id for node in snapshot.nodes}
        for replica_id, (plan, cordoned) in list(self._waiting.items()):
            taken = {index for indexes in self._assigned.values() for index in indexes}
            usable_nodes = living_nodes - cordoned
            free = [i for i, device in enumerate(self._devices) if i not in taken and device.node_id in usable_nodes]
            num_ranks = read_parallel_layout(plan[0].for_pool(replica_id.is_prefill)).world_size
            if len(free) >= num_ranks:
                self._assigned[replica_id] = tuple(free[:num_ranks])
                super().start({replica_id: plan}, cordoned)
                del self._waiting[replica_id]

    def _assigned_to(self, replica_id: ReplicaID) -> tuple[int, ...]:
        """Returns a deployed replica's devices. For one that an earlier controller deployed, Serve has the record."""
        if replica_id in self._assigned:
            return self._assigned[replica_id]
        placement: ReplicaPlacement = ray_internals.deployment_init_args(self._app_name(replica_id), "Replica")[3]
        return placement.device_indexes

    def _placement(self, replica_id: ReplicaID, plan: ResourcePlan, cordoned: frozenset[str]) -> ReplicaPlacement:
        indexes = self._assigned[replica_id]
        devices = [self._devices[index] for index in indexes]
        return ReplicaPlacement(
            # A bundle cannot be empty, so each takes a little of the resource that every node has under its address.
            bundles=tuple({f"node:{device.node_address}": 0.001} for device in devices),
            label_selectors=tuple({"ray.io/node-id": device.node_id} for device in devices),
            gpu_ids=tuple(device.gpu_id or "" for device in devices) if "GPU" in plan[1] else (),
            device_indexes=indexes,
        )


def create_deployer(fleet: str, controller: Any, trainer_devices: tuple[TrainerDevice, ...]) -> ServeDeployer:
    """Returns the deployer for a fleet on a trainer's devices, or for one that reserves its own if there are none."""
    if trainer_devices:
        return ColocatedDeployer(fleet, controller, trainer_devices)
    return serve.ServeDeployer(fleet, controller)
