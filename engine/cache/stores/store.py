"""Keeps one rank's share of KV pages in a stack of tiers, the fastest first. Any failure only makes a page missing."""

import asyncio
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from shoal.configs.errors import StartupError
from shoal.configs.stores import KVStoreUrl
from shoal.engine.background_tasks import BackgroundTasks
from shoal.engine.cache.allocator import hash_parts
from shoal.engine.cache.hybrid import is_hybrid_key
from shoal.engine.cache.stores.format import FORMAT_VERSION, PageData
from shoal.engine.cache.stores.tier_client import TierClient, TierMetrics

# The classes are given by name, so that a tier's client library is imported only if the tier is used.
TIERS = {
    "memory": "shoal.engine.cache.stores.memory:MemoryTier",
    "file": "shoal.engine.cache.stores.folder:FolderTier",
    "redis": "shoal.engine.cache.stores.redis:RedisTier",
    "mooncake": "shoal.engine.cache.stores.mooncake:MooncakeTier",
}

BATCH_BYTES = 8 << 20  # the most that one call to a tier moves
MIN_TIER_PAGES = 8  # a tier's cap must have room for this many pages

_MAX_LOOKUP_KEYS = 256  # the most keys in one call to a tier
_MAX_PROMOTIONS = 32  # the most batches that may wait to be copied to faster tiers

T = TypeVar("T")


class TieredKVStore:
    """Looks up, loads and saves pages across several tiers. The keys of one call must all be of one pool."""

    def __init__(
        self,
        urls: list[KVStoreUrl],
        shard_id: bytes,
        page_bytes: Sequence[int],
        item_bytes: int,
        host: str,
        warn: Callable[[str], None],
    ) -> None:
        """`shard_id` names the part of each page that this rank has, and `page_bytes` is that part's size in each pool.

        Raises StartupError if a tier is too small or cannot be used.
        """
        self._shard_id = hash_parts(str(FORMAT_VERSION).encode(), shard_id)
        self._page_bytes = page_bytes
        self._promotions = BackgroundTasks()
        self._tier_clients: list[TierClient] = []
        for url in urls:
            min_bytes = MIN_TIER_PAGES * max(*page_bytes, 16 << 10)
            if url.size < min_bytes and (url.size or url.kind in ("memory", "file")):
                raise StartupError(
                    f"the size of the {url.name} store must be at least {min_bytes:,} bytes for this model"
                )
            tier = pkgutil.resolve_name(TIERS[url.kind])(
                url, host, lambda text, n=url.name: warn(f"the {n} store {text}")
            )
            self._tier_clients.append(TierClient(tier, page_bytes[0], item_bytes))

    async def open(self) -> None:
        await asyncio.gather(*(client.open() for client in self._tier_clients))

    def close(self) -> None:
        for client in self._tier_clients:
            client.close()

    def metrics(self) -> TierMetrics:
        return {name: value for client in self._tier_clients for name, value in client.metrics().items()}

    def pages_per_batch(self, keys: list[bytes]) -> int:
        """Returns how many pages of the keys' pool one call to a tier moves."""
        return min(_MAX_LOOKUP_KEYS, max(1, BATCH_BYTES // (self._page_size_bytes(keys) or 1)))

    async def has(self, keys: list[bytes]) -> list[bool]:
        """Returns, for each key, whether some tier has it."""
        is_stored: list[bool] = []
        for batch in _batches(self._storage_keys(keys), _MAX_LOOKUP_KEYS):
            answers = await asyncio.gather(*(client.has(batch) for client in self._tier_clients))
            is_stored += map(any, zip(*answers, strict=True))
        return is_stored

    async def look_up(self, keys: list[bytes], num_cached: int = 0) -> tuple[list[float], list[int]]:
        """Looks up a prefix whose first `num_cached` pages the caller has already.

        Returns the seconds that each further page would take to load, up to the first that no tier has, and the indices
        of the cached pages that some tier lacks. Those are looked up too, or else a prefix that is always in use would
        be the first that the tiers evict.
        """
        costs: list[float] = []
        lacking: list[int] = []
        clients = [client for client in self._tier_clients if client.is_up]
        missed = False
        for client in clients:
            client.add_metric("queries", len(keys) - num_cached)
        for indices in _batches(range(len(keys)), _MAX_LOOKUP_KEYS):
            storage_keys = self._storage_keys([keys[index] for index in indices])
            answers = await asyncio.gather(*(client.has(storage_keys) for client in clients))
            for index, *is_stored in zip(indices, *answers, strict=True):
                if index < num_cached:
                    if not all(is_stored):
                        lacking.append(index)
                elif missed or not any(is_stored):
                    missed = True
                else:
                    fastest = clients[is_stored.index(True)]
                    fastest.add_metric("hits", 1)
                    costs.append(fastest.load_seconds_per_page)
            if missed:
                break
        return costs, lacking

    async def load(self, keys: list[bytes]) -> list[PageData]:
        """Returns as many leading pages as are stored, and copies them to the faster tiers in the background.

        It takes at most `pages_per_batch` keys.
        """
        storage_keys = self._storage_keys(keys)
        pages = dict[bytes, PageData]()
        for depth, client in enumerate(self._tier_clients):
            if wanted := [key for key in storage_keys if key not in pages]:
                found = await client.get(wanted, self._page_size_bytes(keys))
                pages |= found
                if found and len(self._promotions) < _MAX_PROMOTIONS:
                    for faster in self._tier_clients[:depth]:
                        self._promotions.start(faster.put(found))
        count = next((index for index, key in enumerate(storage_keys) if key not in pages), len(storage_keys))
        return [pages[key] for key in storage_keys[:count]]

    async def prefetch(self, keys: list[bytes]) -> None:
        """Copies pages to the first tier, up to half of its size, and tells that tier that they will be read soon."""
        first = self._tier_clients[0]
        max_pages = first.tier.url.size // 2 // (self._page_size_bytes(keys) or 1) or len(keys)
        for batch in _batches(keys[:max_pages], self.pages_per_batch(keys)):
            storage_keys = self._storage_keys(batch)
            is_stored = await first.has(storage_keys)
            await first.prefetch(storage_keys)
            if not all(is_stored):
                await self.load([key for key, present in zip(batch, is_stored, strict=True) if not present])

    async def save(self, keys: list[bytes], pages: list[PageData]) -> None:
        """Writes the pages to every tier that lacks them."""

        async def fill(client: TierClient) -> None:
            for batch in _batches(pairs, self.pages_per_batch(keys)):
                await client.put(dict(batch))

        pairs = list(zip(self._storage_keys(keys), pages, strict=True))
        await asyncio.gather(*map(fill, self._tier_clients))

    def _page_size_bytes(self, keys: list[bytes]) -> int:
        return self._page_bytes[any(map(is_hybrid_key, keys[:1]))]

    def _storage_keys(self, keys: Sequence[bytes]) -> list[bytes]:
        """Returns the keys under which this rank's part of those pages is stored."""
        return [hash_parts(self._shard_id, key) for key in keys]


def _batches(items: Sequence[T], size: int) -> Iterator[list[T]]:
    return (list(items[start : start + size]) for start in range(0, len(items), size))
