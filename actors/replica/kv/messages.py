"""The messages that ranks send to each other's KV page servers."""

import msgspec

from shoal.actors.protocol.engine_messages import KVEndpoint


class PinPages(msgspec.Struct, tag=True):
    """Asks another engine's leader to pin the pages of as many leading keys as it has, until the connection ends.

    The reply is the page numbers. It is empty unless that engine has these hashes.
    """

    keys: list[bytes]
    model_hash: bytes = b""
    kv_compat_hash: bytes = b""  # set by a sender whose model hash differs from the receiver's


class PinHybridPages(PinPages, tag=True):
    """Asks for the hybrid pages that it takes to resume as late as possible among the keys, and after `after_pages`.

    The reply is the number of pages that can then be skipped, followed by the pinned page numbers.
    """

    after_pages: int = 0


class PinKVSnapshot(msgspec.Struct, tag=True):
    """Asks another engine's leader to pin a request's `KVSnapshot`, until the connection ends.

    The reply is the number of computed tokens, the number of full-attention pages, and then all the page numbers.
    """

    request_id: str
    model_hash: bytes


class ReadPages(msgspec.Struct, tag=True):
    """Asks a rank of another engine for pinned pages. It replies with the bytes of each layer in turn."""

    layers: list[int]
    pages: list[int]
    heads: tuple[int, int] | None  # a range of KV heads, or None for all that the rank has
    transport: str
    hybrid: bool


class BufferReceived(msgspec.Struct, tag=True):
    """Tells the sender that its buffer has been read, for a transport that must know when to free it."""


# The remaining messages go from a leader to each rank of its engine.


class PullPages(msgspec.Struct, tag=True):
    """Tells a rank to copy its share of pages from another engine. The reply is the bytes copied, or None."""

    sources: tuple[KVEndpoint, ...]
    source_pages: list[int]
    target_pages: list[int]
    shareable: bool = False  # the pages are full and will enter the prefix cache, so they are checked for NaN
    timeout_seconds: float | None = None  # the time limit for the whole copy
    hybrid: bool = False


class StoreLookup(msgspec.Struct, tag=True):
    """Asks for the result of `TieredKVStore.look_up`. The reply is None if the time runs out."""

    keys: list[bytes]
    num_cached_pages: int
    timeout_seconds: float


class StoreContains(msgspec.Struct, tag=True):
    """Asks whether the rank's store has each key. The reply is None if the time runs out."""

    keys: list[bytes]
    timeout_seconds: float


class StorePrefetch(msgspec.Struct, tag=True):
    """Tells a rank to start moving pages to its fastest tier."""

    keys: list[bytes]


class StoreLoad(msgspec.Struct, tag=True):
    """Tells a rank to fill pages from its store. The reply is the number of leading pages that it filled."""

    keys: list[bytes]
    pages: list[int]
    compute_seconds: float | None


class StoreStage(msgspec.Struct, tag=True):
    """Tells a rank to copy pages out of its pool, and to keep the copies for the next `StoreSave`."""

    keys: list[bytes]
    pages: list[int]


class StoreSave(msgspec.Struct, tag=True):
    """Tells a rank to store the staged copies with these keys, whose pages were not reused during the copy."""

    keys: list[bytes]


StoreCommand = StoreLookup | StoreContains | StorePrefetch | StoreLoad | StoreStage | StoreSave
PageServerMessage = PinPages | PinHybridPages | PinKVSnapshot | ReadPages | BufferReceived | PullPages | StoreCommand
