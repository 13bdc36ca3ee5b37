"""The actor whose end tells a colocated fleet's controller that the trainer has gone."""

import threading
import time
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from shoal.actors.controller.colocation import trainer_sentinel_name
from shoal.actors.protocol.remote_methods import FLEET_NAMESPACE, kill_actor

_POLL_SECONDS = 1


class _TrainerSentinel:
    """Ray ends it with the process that started it, and it ends itself once the placement group has been removed."""

    def __init__(self, group: PlacementGroup | None) -> None:
        if group:
            handle = ray.get_runtime_context().current_actor
            threading.Thread(target=_kill_when_removed, args=(handle, group), daemon=True).start()


def _kill_when_removed(actor: object, group: PlacementGroup) -> None:
    while ray.util.placement_group_table(group)["state"] != "REMOVED":
        time.sleep(_POLL_SECONDS)
    kill_actor(actor)


def start_trainer_sentinel(fleet: str, group: PlacementGroup | None) -> object:
    """Starts a fleet's sentinel on this node, and returns its handle, which the caller must keep."""
    actor_class: Any = ray.remote(_TrainerSentinel)
    return actor_class.options(
        name=trainer_sentinel_name(fleet),
        namespace=FLEET_NAMESPACE,
        num_cpus=0,
        max_restarts=-1,
        scheduling_strategy="DEFAULT",
        label_selector={"ray.io/node-id": ray.get_runtime_context().get_node_id()},
    ).remote(group)
