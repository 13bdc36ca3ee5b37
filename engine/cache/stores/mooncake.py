"""A tier in a Mooncake store: memory that its clients lend, and that a master deals out and evicts from."""

import importlib
import os
import socket
import threading
from collections.abc import Callable
from typing import Any

from shoal.configs.errors import StartupError
from shoal.configs.stores import KVStoreUrl
from shoal.engine.cache.stores.tier import StorageTier, namespaced_key

NO_METADATA_SERVER = "P2PHANDSHAKE"

_BUFFER = 256 << 20  # through which values pass
_NO_ROOM = -200  # until the master's next round of eviction


def import_mooncake(module: str) -> Any:
    # Its setup holds the GIL, and by default tries for a minute and a half.
    for name, value in {"MC_STORE_CLIENT_SETUP_RETRIES": "1", "MC_RPC_CONNECT_TIMEOUT_MS": "1000"}.items():
        os.environ.setdefault(name, value)
    try:
        return importlib.import_module(f"mooncake.{module}")
    except ImportError as error:
        raise StartupError(f"Mooncake needs the `mooncake` extra and libibverbs: {error}") from None


class MooncakeTier(StorageTier):
    def __init__(self, url: KVStoreUrl, host: str, warn: Callable[[str], None]) -> None:
        super().__init__(url, host, warn)
        self._new_client = import_mooncake("store").MooncakeDistributedStore
        self._client: Any = None
        self._opening = threading.Lock()

    def open(self) -> None:
        """A client that has been set up finds a new master by itself."""
        url = self.url
        self._knock()
        with self._opening:
            if self._client is None:
                client, protocol = self._new_client(), "rdma" if url.devices else "tcp"
                devices = "" if url.devices == "auto" else url.devices
                _check(client.setup(self.host, NO_METADATA_SERVER, url.size, _BUFFER, protocol, devices, url.location))
                self._client = client

    def has(self, keys: list[bytes]) -> list[bool]:
        return [_check(answer) == 1 for answer in self._client.batch_is_exist(_names(keys))]

    def get(self, keys: list[bytes]) -> list[bytes | None]:
        return [value or None for value in self._client.get_batch(_names(keys))]

    def put(self, values: dict[bytes, bytes]) -> None:
        if (answer := self._client.put_batch(_names(list(values)), list(values.values()))) == _NO_ROOM:
            raise OSError("it has no room until its master has evicted")
        _check(answer)

    def delete(self, keys: list[bytes]) -> None:
        self._client.batch_remove(_names(keys), True)

    def _knock(self) -> None:
        """A master that is alive hangs up on a caller with nothing to say. A frozen one would freeze our setup."""
        host, _, port = self.url.location.rpartition(":")
        with socket.create_connection((host.strip("[]"), int(port)), self.url.timeout) as caller:
            caller.shutdown(socket.SHUT_WR)
            caller.recv(1)


def _names(keys: list[bytes]) -> list[str]:
    return list(map(namespaced_key, keys))


def _check(answer: int) -> int:
    if answer < 0:
        raise OSError(f"Mooncake's error {answer}")
    return answer
