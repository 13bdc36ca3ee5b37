"""What ranks say to each other about pages."""

import msgspec

from shoal.actors.protocol.engine_messages import KVEndpoint


class PinPages(msgspec.Struct, tag=True):
    """To another lane's leader, which answers with the pages of the leading keys; or with none, unless it has that
    hash and kin. They stay pinned until the link ends."""

    keys: list[bytes]
    model_hash: bytes = b""
    kv_compat_hash: bytes = b""  # of an asker whose own hash is another


class PinHybridPages(PinPages, tag=True):
    """Likewise, for what it takes to resume after as many of those pages as can be, if that is more than `after`. The
    answer begins with that number."""

    after_pages: int = 0


class PinKVSnapshot(msgspec.Struct, tag=True):
    """Likewise, for a request's `Estate`, as its tokens, the number of its main pages, and then all its pages."""

    request_id: str
    model_hash: bytes


class ReadPages(msgspec.Struct, tag=True):
    """To another lane's rank, which answers with the bytes of each layer in turn."""

    layers: list[int]
    pages: list[int]
    heads: tuple[int, int] | None  # None for all that it has
    transport: str
    hybrid: bool


class BufferReceived(msgspec.Struct, tag=True):
    """For a carrier that must know when its buffer is free."""


# The rest go from a leader to each of its own ranks.


class PullPages(msgspec.Struct, tag=True):
    """Answered by the bytes that it got, or None."""

    sources: tuple[KVEndpoint, ...]
    source_pages: list[int]
    target_pages: list[int]
    shareable: bool = False  # they are full, and others will share them
    timeout_seconds: float | None = None  # that it may take
    hybrid: bool = False


class StoreLookup(msgspec.Struct, tag=True):
    """Answered as by `Store.look_up`, or by None after those seconds."""

    keys: list[bytes]
    num_cached_pages: int
    timeout_seconds: float


class StoreContains(msgspec.Struct, tag=True):
    """Answered by whether its store has each, or by None after those seconds."""

    keys: list[bytes]
    timeout_seconds: float


class StorePrefetch(msgspec.Struct, tag=True):
    keys: list[bytes]


class StoreLoad(msgspec.Struct, tag=True):
    """Answered by the number of leading pages that it has filled."""

    keys: list[bytes]
    pages: list[int]
    compute_seconds: float | None


class StoreStage(msgspec.Struct, tag=True):
    """Out of the pool, to wait for `Save`."""

    keys: list[bytes]
    pages: list[int]


class StoreSave(msgspec.Struct, tag=True):
    """Those of the last copies whose pages did not change hands meanwhile."""

    keys: list[bytes]


StoreCommand = StoreLookup | StoreContains | StorePrefetch | StoreLoad | StoreStage | StoreSave
PageServerMessage = PinPages | PinHybridPages | PinKVSnapshot | ReadPages | BufferReceived | PullPages | StoreCommand
