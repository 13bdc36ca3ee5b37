"""A KV store tier in the host memory of the rank's process."""

import threading
from collections import OrderedDict
from collections.abc import Callable

from shoal.configs.stores import KVStoreUrl
from shoal.engine.cache.stores.tier import StorageTier


class MemoryTier(StorageTier):
    """Keeps values in a dictionary, and evicts the least recently used."""

    def __init__(self, url: KVStoreUrl, host: str, warn: Callable[[str], None]) -> None:
        super().__init__(url, host, warn)
        self._values = OrderedDict[bytes, bytes]()  # the next to be evicted first
        self._used = 0
        self._lock = threading.Lock()

    def has(self, keys: list[bytes]) -> list[bool]:
        with self._lock:
            for key in filter(self._values.__contains__, reversed(keys)):  # a prefix's end is evicted first
                self._values.move_to_end(key)
            return [key in self._values for key in keys]

    def get(self, keys: list[bytes]) -> list[bytes | None]:
        return list(map(self._values.get, keys))

    def put(self, values: dict[bytes, bytes]) -> None:
        with self._lock:
            for key, value in values.items():
                self._used += len(value) - len(self._values.pop(key, b""))
                self._values[key] = value
                while self._used > self.url.size:
                    self._used -= len(self._values.popitem(last=False)[1])

    def delete(self, keys: list[bytes]) -> None:
        with self._lock:
            self._used -= sum(len(self._values.pop(key, b"")) for key in keys)
