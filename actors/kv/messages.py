"""What ranks say to each other about pages."""

import msgspec

from shoal.actors.wire import PagePort


class Pin(msgspec.Struct, tag=True):
    """To another lane's leader, which answers with the pages of the leading keys; or with none, unless it has that
    hash and kin. They stay pinned until the link ends."""

    keys: list[bytes]
    model_hash: bytes = b""
    kin: bytes = b""  # of an asker whose own hash is another


class PinAnnex(Pin, tag=True):
    """Likewise, for what it takes to resume after as many of those pages as can be, if that is more than `after`. The
    answer begins with that number."""

    after: int = 0


class PinInexact(msgspec.Struct, tag=True):
    """Likewise, for a request's `Estate`, as its tokens, the number of its main pages, and then all its pages."""

    request: str
    model_hash: bytes


class Read(msgspec.Struct, tag=True):
    """To another lane's rank, which answers with the bytes of each layer in turn."""

    layers: list[int]
    pages: list[int]
    heads: tuple[int, int] | None  # None for all that it has
    transport: str
    annex: bool


class Taken(msgspec.Struct, tag=True):
    """For a carrier that must know when its buffer is free."""


# The rest go from a leader to each of its own ranks.


class Pull(msgspec.Struct, tag=True):
    """Answered by the bytes that it got, or None."""

    sources: tuple[PagePort, ...]
    theirs: list[int]
    ours: list[int]
    keyed: bool = False  # they are full, and others will share them
    seconds: float | None = None  # that it may take
    annex: bool = False


class LookUp(msgspec.Struct, tag=True):
    """Answered as by `Store.look_up`, or by None after those seconds."""

    keys: list[bytes]
    held: int
    seconds: float


class Has(msgspec.Struct, tag=True):
    """Answered by whether its store has each, or by None after those seconds."""

    keys: list[bytes]
    seconds: float


class Prefetch(msgspec.Struct, tag=True):
    keys: list[bytes]


class Restore(msgspec.Struct, tag=True):
    """Answered by the number of leading pages that it has filled."""

    keys: list[bytes]
    pages: list[int]
    compute_seconds: float | None


class Copy(msgspec.Struct, tag=True):
    """Out of the pool, to wait for `Save`."""

    keys: list[bytes]
    pages: list[int]


class Save(msgspec.Struct, tag=True):
    """Those of the last copies whose pages did not change hands meanwhile."""

    keys: list[bytes]


ForStore = LookUp | Has | Prefetch | Restore | Copy | Save
ToRank = Pin | PinAnnex | PinInexact | Read | Taken | Pull | ForStore
