"""Many tokens' logprobs, kept in little memory."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import overload

import msgspec

from shoal.engine.request import Logprob

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(tuple[float, int, list[tuple[int, float]], bytes, bytes]).decode


def pack_logprob(score: Logprob) -> bytes:
    return _encode((score.logprob, score.rank, score.top_logprobs, score.allowed_token_ids, score.routed_experts))


def estimate_logprob_bytes(alternatives: int) -> int:
    """Returns about how much memory one packed score takes."""
    return 72 + 16 * alternatives


def _unpack(packed: bytes) -> Logprob:
    return Logprob(*_decode(packed))


class PackedLogprobs(Sequence[Logprob]):
    """A list of scores that holds each as one `bytes`.

    A score with 20 alternatives is otherwise 60 objects. Those take eight times the memory, and millions of them halt
    the event loop when they are received, searched by the garbage collector or freed.
    """

    __slots__ = ("_packed",)

    def __init__(self, packed: Iterable[bytes] = ()) -> None:
        self._packed = list(packed)

    def append(self, score: Logprob) -> None:
        self._packed.append(pack_logprob(score))

    def extend(self, scores: Sequence[Logprob], wanted: Iterable[bool]) -> None:
        """Appends the scores that are wanted, without decoding those that are packed."""
        packed = scores._packed if isinstance(scores, PackedLogprobs) else map(pack_logprob, scores)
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
