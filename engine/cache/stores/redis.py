"""A KV store tier in Redis or Valkey. The server's `maxmemory` is the cap, and the server's policy evicts."""

import contextlib
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from shoal.engine.cache.stores.tier import StorageTier, namespaced_key


class RedisTier(StorageTier):
    """Keeps each value under a Redis key whose TTL is renewed at each use."""

    def open(self) -> None:
        file = self.url.password_file
        self._client = redis.Redis.from_url(
            self.url.location,
            password=Path(file).read_text("utf-8-sig").strip("\r\n") if file else None,
            protocol=2,  # which every server and proxy has
            socket_timeout=self.url.timeout,
            socket_connect_timeout=self.url.timeout,
            retry=Retry(NoBackoff(), 0),
        )
        self._client.ping()
        with contextlib.suppress(redis.ResponseError):  # a user may not be allowed to ask
            memory = self._client.info("memory")
            if not memory.get("maxmemory", True) or memory.get("maxmemory_policy") == "noeviction":
                self.warn("evicts a page only when its ttl ends; give the server a maxmemory and allkeys-lru")

    def has(self, keys: list[bytes]) -> list[bool]:
        batch = self._client.pipeline(transaction=False)
        for key in keys:
            batch.expire(namespaced_key(key), self.url.ttl)
        return list(map(bool, batch.execute()))

    def get(self, keys: list[bytes]) -> list[bytes | None]:
        return [value if isinstance(value, bytes) else None for value in self._client.mget(map(namespaced_key, keys))]

    def put(self, values: dict[bytes, bytes]) -> None:
        batch = self._client.pipeline(transaction=False)
        for key, value in values.items():
            batch.set(namespaced_key(key), value, ex=self.url.ttl)
        for reply in batch.execute(raise_on_error=False):  # the error that the client raises would quote the page
            if isinstance(reply, Exception):
                raise reply

    def delete(self, keys: list[bytes]) -> None:
        self._client.delete(*map(namespaced_key, keys))
