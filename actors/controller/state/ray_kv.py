"""The copies of the controller's files, in Ray's key-value store. That lives in the memory of the head's GCS."""

from ray.exceptions import RayError
from ray.experimental import internal_kv

from shoal.configs.errors import FleetError, first_line

_NAMESPACE = "shoal"


class RayKVBackupStore:
    """The copies of one controller, which keeps its id when it restarts."""

    def __init__(self, controller_id: str) -> None:
        self._prefix = f"{controller_id}:"

    def get(self, key: str) -> bytes | None:
        data: bytes | None = internal_kv._internal_kv_get(self._prefix + key, namespace=_NAMESPACE)
        return data

    def __setitem__(self, key: str, data: bytes) -> None:
        try:
            internal_kv._internal_kv_put(self._prefix + key, data, namespace=_NAMESPACE)
        except RayError as error:
            raise FleetError(f"Ray's head did not take the fleet's state: {first_line(error)}") from None

    def clear(self) -> None:
        internal_kv._internal_kv_del(self._prefix, del_by_prefix=True, namespace=_NAMESPACE)
