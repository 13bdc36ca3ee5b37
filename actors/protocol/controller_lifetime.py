"""Tells a detached actor whether its fleet's controller still exists, so that it can end with the fleet."""

from ray.exceptions import RayError

from shoal.actors import ray_internals
from shoal.actors.protocol.remote_methods import find_actor


def has_controller(fleet: str, controller_id: str) -> bool:
    """Returns False once a fleet's controller has ended for good, and is not just restarting. It blocks."""
    try:
        controller = find_actor(fleet)
    except RayError:  # Ray's GCS is slow or restarting
        return True
    return controller is not None and ray_internals.actor_id(controller) == controller_id
