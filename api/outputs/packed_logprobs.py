"""Keeps many tokens' logprobs in little memory."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import overload

import msgspec

from shoal.engine.request import Logprob

_Pairs = list[tuple[int, float]]

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(tuple[float, int, _Pairs, bytes, bytes, _Pairs]).decode


def pack_logprob(entry: Logprob) -> bytes:
    """Returns one token's logprobs as MessagePack."""
    return _encode(
        (
            entry.logprob,
            entry.rank,
            entry.top_logprobs,
            entry.allowed_token_ids,
            entry.routed_experts,
            entry.token_id_logprobs,
        )
    )


def estimate_logprob_bytes(num_alternatives: int, num_entries: int = 1) -> int:
    """Returns about how many bytes of memory some packed `Logprob`s take, with that many alternatives in all."""
    return 72 * num_entries + 16 * num_alternatives


def _unpack(packed: bytes) -> Logprob:
    return Logprob(*_decode(packed))


class PackedLogprobs(Sequence[Logprob]):
    """A list that holds each `Logprob` as one `bytes`.

    A `Logprob` with 20 top logprobs is otherwise 60 objects. Those take eight times the memory, and millions of them
    halt the event loop when they are received, searched by the garbage collector or freed.
    """

    __slots__ = ("_packed",)

    def __init__(self, packed: Iterable[bytes] = ()) -> None:
        self._packed = list(packed)

    def append(self, entry: Logprob) -> None:
        self._packed.append(pack_logprob(entry))

    def extend(self, entries: Sequence[Logprob], wanted: Iterable[bool]) -> None:
        """Appends the entries that are wanted, without decoding those that are packed."""
        packed = entries._packed if isinstance(entries, PackedLogprobs) else map(pack_logprob, entries)
        self._packed += itertools.compress(packed, wanted)

    def __len__(self) -> int:
        return len(self._packed)

    def __iter__(self) -> Iterator[Logprob]:
        return map(_unpack, self._packed)

    @overload
    def __getitem__(self, index: int) -> Logprob: ...

    @overload
    def __getitem__(self, index: slice) -> "PackedLogprobs": ...

    def __getitem__(self, index: int | slice) -> "Logprob | PackedLogprobs":
        if isinstance(index, slice):
            return PackedLogprobs(self._packed[index])
        return _unpack(self._packed[index])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)
