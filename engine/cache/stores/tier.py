"""The interface of a KV store tier. A tier keeps bytes by key, and knows nothing of pages."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from shoal.configs.stores import KVStoreUrl


def namespaced_key(key: bytes) -> str:
    """Returns a key as text with Shoal's prefix, for a server that other programs may use too."""
    return f"shoal-kv:{key.hex()}"


class StorageTier(ABC):
    """A place that stores values by key.

    Calls come from several threads at once. They may block for ever and raise anything, which `TierClient` handles.
    """

    def __init__(self, url: KVStoreUrl, host: str, warn: Callable[[str], None]) -> None:
        """`host` is this rank's address. A tier must not touch its medium yet, and may raise StartupError."""
        self.url = url
        self.host = host
        self.warn = warn

    def open(self) -> None:  # noqa: B027
        """Connects to the medium. It is called first, and again after each failure until it succeeds."""

    @abstractmethod
    def has(self, keys: list[bytes]) -> list[bool]:
        """Returns whether each key is stored. That counts as a use, which delays the key's eviction."""

    @abstractmethod
    def get(self, keys: list[bytes]) -> list[bytes | None]:
        """Returns each key's value, or None if it is not stored."""

    @abstractmethod
    def put(self, values: dict[bytes, bytes]) -> None:
        """Stores the values, evicting others to make room. No reader may see a part of a value."""

    @abstractmethod
    def delete(self, keys: list[bytes]) -> None:
        """Removes those of the keys that are stored."""

    def prefetch(self, keys: list[bytes]) -> None:  # noqa: B027
        """Takes a hint that the keys will be read soon."""
