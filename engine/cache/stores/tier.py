"""What a kind of tier must do. It keeps bytes by key, and knows nothing of pages."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from shoal.configs.stores import KVStoreUrl


def namespaced_key(key: bytes) -> str:
    """For a server that others may use too."""
    return f"shoal-kv:{key.hex()}"


class StorageTier(ABC):
    """Calls come from several threads at once. They may block for ever, and raise anything."""

    def __init__(self, url: KVStoreUrl, host: str, warn: Callable[[str], None]) -> None:
        """`host` is this rank's address. A tier must not touch its medium yet, and may raise StartupError."""
        self.url, self.host, self.warn = url, host, warn

    def open(self) -> None:  # noqa: B027
        """Comes first, and again after each failure, until it succeeds."""

    @abstractmethod
    def has(self, keys: list[bytes]) -> list[bool]:
        """It counts as a use of each."""

    @abstractmethod
    def get(self, keys: list[bytes]) -> list[bytes | None]: ...

    @abstractmethod
    def put(self, values: dict[bytes, bytes]) -> None:
        """Makes room by evicting. No reader sees a part of a value."""

    @abstractmethod
    def delete(self, keys: list[bytes]) -> None: ...

    def prefetch(self, keys: list[bytes]) -> None:  # noqa: B027
        """A hint that those will soon be wanted."""
