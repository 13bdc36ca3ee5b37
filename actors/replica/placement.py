"""Describes where a replica's ranks run, and what each reserves from Ray."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ReplicaPlacement:
    """The placement group that Serve makes for a replica. Each tuple has an entry for each bundle, or none at all."""

    bundles: tuple[dict[str, float], ...]
    label_selectors: tuple[dict[str, str], ...]
    gpu_ids: tuple[str, ...] = ()  # the trainer's GPUs, which colocated ranks use without reserving them
    device_indexes: tuple[int, ...] = ()  # which of the trainer's devices a colocated replica has

    @property
    def uses_gpus(self) -> bool:
        return bool(self.gpu_ids) or "GPU" in self.bundles[0]

    def actor_options(self, bundle: int) -> dict[str, Any]:
        """Returns Ray's options for a rank. Ranks reserve no CPU: they share a node's cores, and may outnumber them."""
        resources = dict(self.bundles[bundle])
        options = {"num_cpus": 0, "num_gpus": resources.pop("GPU", 0), "memory": resources.pop("memory", 0)}
        return options | {"resources": resources}

    def environment(self, bundle: int) -> dict[str, str]:
        """Returns the environment variables that show a colocated rank its GPU, and keep Ray from changing that."""
        if not self.gpu_ids:
            return {}
        return {"CUDA_VISIBLE_DEVICES": self.gpu_ids[bundle], "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
