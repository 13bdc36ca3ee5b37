"""A KV store tier in Mooncake, whose clients contribute memory that a master allocates and evicts from."""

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

_BUFFER_BYTES = 256 << 20  # the size of the client's transfer buffer
_NO_ROOM = -200  # Mooncake's code for a store that is full until the master's next round of eviction


def import_mooncake(module: str) -> Any:
    """Imports a module of the optional `mooncake` package, or raises StartupError."""
    # Its setup holds the GIL, and by default tries for a minute and a half.
    for name, value in {"MC_STORE_CLIENT_SETUP_RETRIES": "1", "MC_RPC_CONNECT_TIMEOUT_MS": "1000"}.items():
        os.environ.setdefault(name, value)
    try:
        return importlib.import_module(f"mooncake.{module}")
    except ImportError as error:
        raise StartupError(f"Mooncake needs the `mooncake` extra and libibverbs: {error}") from None


class MooncakeTier(StorageTier):
    """Keeps values in a Mooncake distributed store."""

    def __init__(self, url: KVStoreUrl, host: str, warn: Callable[[str], None]) -> None:
        super().__init__(url, host, warn)
        self._new_client = import_mooncake("store").MooncakeDistributedStore
        self._client: Any = None
        self._opening = threading.Lock()

    def open(self) -> None:
        """Sets up the client, once. A client that has been set up finds a new master by itself."""
        url = self.url
        self._check_master_is_alive()
        with self._opening:
            if self._client is None:
                client = self._new_client()
                protocol = "rdma" if url.devices else "tcp"
                devices = "" if url.devices == "auto" else url.devices
                _check(
                    client.setup(
                        self.host, NO_METADATA_SERVER, url.size, _BUFFER_BYTES, protocol, devices, url.location
                    )
                )
                self._client = client

    def has(self, keys: list[bytes]) -> list[bool]:
        return [_check(code) == 1 for code in self._client.batch_is_exist(_names(keys))]

    def get(self, keys: list[bytes]) -> list[bytes | None]:
        return [value or None for value in self._client.get_batch(_names(keys))]

    def put(self, values: dict[bytes, bytes]) -> None:
        code = self._client.put_batch(_names(list(values)), list(values.values()))
        if code == _NO_ROOM:
            raise OSError("it has no room until its master has evicted")
        _check(code)

    def delete(self, keys: list[bytes]) -> None:
        self._client.batch_remove(_names(keys), True)

    def _check_master_is_alive(self) -> None:
        """Raises OSError unless the master responds. A frozen one would block the setup, which holds the GIL.

        A master that is alive hangs up on a caller that sends nothing.
        """
        host, _, port = self.url.location.rpartition(":")
        with socket.create_connection((host.strip("[]"), int(port)), self.url.timeout) as connection:
            connection.shutdown(socket.SHUT_WR)
            connection.recv(1)


def _names(keys: list[bytes]) -> list[str]:
    return list(map(namespaced_key, keys))


def _check(code: int) -> int:
    if code < 0:
        raise OSError(f"Mooncake's error {code}")
    return code
