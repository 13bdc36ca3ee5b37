"""Keeps backups of the controller's files in Ray's key-value store, which lives in the memory of the head's GCS."""

from ray.exceptions import RayError

from shoal.actors import ray_internals
from shoal.configs.errors import FleetError, first_line

_NAMESPACE = "shoal"


class RayKVBackupStore:
    """The `BackupStore` of one controller, which keeps its id when it restarts."""

    def __init__(self, controller_id: str) -> None:
        self._prefix = f"{controller_id}:"

    def get(self, key: str) -> bytes | None:
        """Returns a file's backup, or None."""
        return ray_internals.kv_get(_NAMESPACE, self._prefix + key)

    def __setitem__(self, key: str, data: bytes) -> None:
        try:
            ray_internals.kv_put(_NAMESPACE, self._prefix + key, data)
        except RayError as error:
            raise FleetError(f"Ray's head did not take the fleet's state: {first_line(error)}") from None

    def clear(self) -> None:
        """Deletes all of this controller's backups."""
        ray_internals.kv_delete_prefix(_NAMESPACE, self._prefix)
