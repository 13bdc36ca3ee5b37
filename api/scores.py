"""Many tokens' logprobs, kept in little memory."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import overload

import msgspec

from shoal.engine.request import Score

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(tuple[float, int, list[tuple[int, float]], bytes, bytes]).decode


def pack(score: Score) -> bytes:
    return _encode((score.logprob, score.rank, score.top, score.allowed, score.experts))


def score_bytes(alternatives: int) -> int:
    """Returns about how much memory one packed score takes."""
    return 72 + 16 * alternatives


def _unpack(packed: bytes) -> Score:
    return Score(*_decode(packed))


class PackedScores(Sequence[Score]):
    """A list of scores that holds each as one `bytes`.

    A score with 20 alternatives is otherwise 60 objects. Those take eight times the memory, and millions of them halt
    the event loop when they are received, searched by the garbage collector or freed.
    """

    __slots__ = ("_packed",)

    def __init__(self, packed: Iterable[bytes] = ()) -> None:
        self._packed = list(packed)

    def append(self, score: Score) -> None:
        self._packed.append(pack(score))

    def extend(self, scores: Sequence[Score], wanted: Iterable[bool]) -> None:
        """Appends the scores that are wanted, without decoding those that are packed."""
        packed = scores._packed if isinstance(scores, PackedScores) else map(pack, scores)
        self._packed += itertools.compress(packed, wanted)

    def __len__(self) -> int:
        return len(self._packed)

    def __iter__(self) -> Iterator[Score]:
        return map(_unpack, self._packed)

    @overload
    def __getitem__(self, index: int) -> Score: ...

    @overload
    def __getitem__(self, index: slice) -> "PackedScores": ...

    def __getitem__(self, index: int | slice) -> "Score | PackedScores":
        if isinstance(index, slice):
            return PackedScores(self._packed[index])
        return _unpack(self._packed[index])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)
