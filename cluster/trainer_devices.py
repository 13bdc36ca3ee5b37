"""Finds the nodes and GPUs that a trainer holds, from the bundles of its placement group or from its actors."""

from collections.abc import Sequence
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from shoal.actors import ray_internals
from shoal.actors.controller.colocation import TrainerDevice
from shoal.configs.errors import StartupError, first_line

_PROBE_GPUS = 0.0001  # the smallest share that Ray grants. It tells a bundle's GPU only to a task that has a share
_PROBE_SECONDS = 60


def devices_of_bundles(group: PlacementGroup, bundles: Sequence[int]) -> tuple[TrainerDevice, ...]:
    """Returns the device of each bundle, after waiting for Ray to place the group. Raises StartupError."""
    specs = group.bundle_specs
    if len(set(bundles)) < len(bundles) or not set(bundles) <= set(range(len(specs))):
        raise StartupError(f"bundles must be different indexes below {len(specs)}, and they are {list(bundles)}")
    if any(specs[bundle].get("GPU", 0) > 1 for bundle in bundles):
        raise StartupError("a bundle holds one rank, so it may have one GPU at most; pass the trainer's actors instead")
    task: Any = ray.remote(TrainerDevice.for_this_process)
    probes = []
    try:
        ray.get(group.ready())
        for bundle in bundles:
            num_gpus = _PROBE_GPUS if specs[bundle].get("GPU") else 0
            strategy = PlacementGroupSchedulingStrategy(group, bundle)
            probes.append(task.options(num_cpus=0, num_gpus=num_gpus, scheduling_strategy=strategy).remote())
        return tuple(ray.get(probes, timeout=_PROBE_SECONDS))
    except GetTimeoutError:
        for probe in probes:
            ray.cancel(probe)
        raise StartupError(
            "the trainer's actors have taken the whole of a bundle's GPU, so Ray does not say which it is; "
            "pass those actors instead, or start the fleet before them"
        ) from None
    except RayError as error:
        raise StartupError(f"the placement group cannot be used: {first_line(error)}") from None


def devices_of_actors(actors: Sequence[Any]) -> tuple[TrainerDevice, ...]:
    """Returns the device of each actor, which must be free to answer a call. Raises StartupError."""
    try:
        return tuple(ray.get([ray_internals.run_in_actor(actor, TrainerDevice.for_this_process) for actor in actors]))
    except RayError as error:
        raise StartupError(f"one of the trainer's actors did not answer: {first_line(error)}") from None
