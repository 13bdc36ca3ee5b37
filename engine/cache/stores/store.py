"""One rank's pages in a stack of tiers, the fastest first. Whatever goes wrong, a page is only missing."""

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

# By name, since each imports its own client.
TIERS = {
    "memory": "shoal.engine.cache.stores.memory:MemoryTier",
    "file": "shoal.engine.cache.stores.folder:FolderTier",
    "redis": "shoal.engine.cache.stores.redis:RedisTier",
    "mooncake": "shoal.engine.cache.stores.mooncake:MooncakeTier",
}

BATCH_BYTES = 8 << 20  # that one call to a tier moves
MIN_TIER_PAGES = 8  # that a cap must have room for

_LOOK_UP_KEYS = 256  # in one call to a tier
_PROMOTIONS = 32  # runs that may wait to be written to faster tiers

T = TypeVar("T")


class TieredKVStore:
    def __init__(
        self,
        urls: list[KVStoreUrl],
        share: bytes,
        page_bytes: Sequence[int],
        item_bytes: int,
        host: str,
        warn: Callable[[str], None],
    ) -> None:
        """`share` names the part of each page that this rank has, and `page_bytes` is that of each pool. The keys of
        one call are all of one pool. Raises StartupError."""
        self._share, self._page_bytes = hash_parts(str(FORMAT_VERSION).encode(), share), page_bytes
        self._promotions = BackgroundTasks()
        self._tier_clients: list[TierClient] = []
        for url in urls:
            least = MIN_TIER_PAGES * max(*page_bytes, 16 << 10)
            if url.size < least and (url.size or url.kind in ("memory", "file")):
                raise StartupError(f"the size of the {url.name} store must be at least {least:,} bytes for this model")
            tier = pkgutil.resolve_name(TIERS[url.kind])(
                url, host, lambda text, n=url.name: warn(f"the {n} store {text}")
            )
            self._tier_clients.append(TierClient(tier, page_bytes[0], item_bytes))

    async def open(self) -> None:
        await asyncio.gather(*(level.open() for level in self._tier_clients))

    def close(self) -> None:
        for level in self._tier_clients:
            level.close()

    def metrics(self) -> TierMetrics:
        return {name: value for level in self._tier_clients for name, value in level.metrics().items()}

    def pages_per_batch(self, keys: list[bytes]) -> int:
        """How many of those one call to a tier moves."""
        return min(_LOOK_UP_KEYS, max(1, BATCH_BYTES // (self._size(keys) or 1)))

    async def has(self, keys: list[bytes]) -> list[bool]:
        there: list[bool] = []
        for run in _runs(self._own(keys), _LOOK_UP_KEYS):
            answers = await asyncio.gather(*(level.has(run) for level in self._tier_clients))
            there += map(any, zip(*answers, strict=True))
        return there

    async def look_up(self, keys: list[bytes], held: int = 0) -> tuple[list[float], list[int]]:
        """Of a prefix, whose first `held` pages the caller has. Gives the seconds that each further page would take to
        load, up to the first that no tier has; and those of the held that some tier lacks.

        The held are looked up too, or a prefix that is always in use would be the first to be evicted."""
        costs: list[float] = []
        lacking: list[int] = []
        levels, missed = [level for level in self._tier_clients if level.is_up], False
        for level in levels:
            level.add_metric("queries", len(keys) - held)
        for numbers in _runs(range(len(keys)), _LOOK_UP_KEYS):
            own = self._own([keys[number] for number in numbers])
            answers = await asyncio.gather(*(level.has(own) for level in levels))
            for number, *there in zip(numbers, *answers, strict=True):
                if number < held:
                    lacking += [] if all(there) else [number]
                elif not (missed := missed or not any(there)):
                    levels[there.index(True)].add_metric("hits", 1)
                    costs.append(levels[there.index(True)].load_seconds_per_page)
            if missed:
                break
        return costs, lacking

    async def load(self, keys: list[bytes]) -> list[PageData]:
        """As many leading pages as there are, of at most `run_pages`. The faster tiers get a copy."""
        own, pages = self._own(keys), dict[bytes, PageData]()
        for depth, level in enumerate(self._tier_clients):
            if wanted := [key for key in own if key not in pages]:
                pages |= (found := await level.get(wanted, self._size(keys)))
                for faster in self._tier_clients[:depth] if found and len(self._promotions) < _PROMOTIONS else ():
                    self._promotions.start(faster.put(found))
        count = next((number for number, key in enumerate(own) if key not in pages), len(own))
        return [pages[key] for key in own[:count]]

    async def prefetch(self, keys: list[bytes]) -> None:
        """To the first tier, as far as half of that holds. If it is the only one, it makes them ready as it can."""
        first = self._tier_clients[0]
        room = first.tier.url.size // 2 // (self._size(keys) or 1) or len(keys)
        for run in _runs(keys[:room], self.pages_per_batch(keys)):
            there = await first.has(own := self._own(run))
            await first.prefetch(own)
            if not all(there):
                await self.load([key for key, present in zip(run, there, strict=True) if not present])

    async def save(self, keys: list[bytes], pages: list[PageData]) -> None:
        """To every tier that lacks them."""

        async def fill(level: TierClient) -> None:
            for run in _runs(pairs, self.pages_per_batch(keys)):
                await level.put(dict(run))

        pairs = list(zip(self._own(keys), pages, strict=True))
        await asyncio.gather(*map(fill, self._tier_clients))

    def _size(self, keys: list[bytes]) -> int:
        return self._page_bytes[any(map(is_hybrid_key, keys[:1]))]

    def _own(self, keys: Sequence[bytes]) -> list[bytes]:
        return [hash_parts(self._share, key) for key in keys]


def _runs(items: Sequence[T], size: int) -> Iterator[list[T]]:
    return (list(items[start : start + size]) for start in range(0, len(items), size))
