"""Encodes large JSON in chunks, none of which takes long or much memory.

A reply is plain dicts and lists, except that a long array is a `LazyArray`, whose items exist only while they are
written.
"""

import base64
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import msgspec

ENTRIES_PER_CHUNK = 512  # the small objects, such as logprobs, that are built in one go
PIECE_CHARACTERS = 128 << 10


class LazyArray:
    """An array whose items are made anew each time that it is read, and are encoded `batch` at a time."""

    __slots__ = ("_items", "batch")

    def __init__(self, items: Callable[[], Iterable[object]], batch: int = 1) -> None:
        self._items = items
        self.batch = batch

    def __iter__(self) -> Iterator[object]:
        return iter(self._items())


class LazyBase64:
    """A string that is the base64 of some bytes, which are made anew each time that it is read."""

    __slots__ = ("_parts",)

    def __init__(self, parts: Callable[[], Iterable[bytes]]) -> None:
        self._parts = parts

    def __iter__(self) -> Iterator[bytes]:
        rest = b""
        for part in self._parts():
            data = rest + part
            whole = len(data) - len(data) % 3  # three bytes are four characters
            rest = data[whole:]
            yield base64.b64encode(data[:whole])
        yield base64.b64encode(rest)


class LongText:
    """A string that is encoded `PIECE_CHARACTERS` at a time."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text

    def __iter__(self) -> Iterator[bytes]:
        for start in range(0, len(self.text), PIECE_CHARACTERS):
            yield encode_json(self.text[start : start + PIECE_CHARACTERS])[1:-1]


def with_long_texts(value: Any) -> Any:
    """Returns a copy of a JSON value, with a `LongText` in place of each long string.

    It is for a reply that echoes a client's strings. The writer does not look for long strings itself, since msgspec
    has no hook for a `str`, and a walk in Python over every value would slow each streamed token.
    """
    if isinstance(value, dict):
        return {key: with_long_texts(member) for key, member in value.items()}
    if isinstance(value, list):
        return list(map(with_long_texts, value))
    return LongText(value) if isinstance(value, str) and len(value) > PIECE_CHARACTERS else value


class ContainsLazyValueError(Exception):
    """The value holds a lazy part, so it must be encoded with `iter_json_chunks`."""


def _reject_unknown_type(value: object) -> NoReturn:
    if isinstance(value, LazyArray | LazyBase64 | LongText):
        raise ContainsLazyValueError
    raise TypeError(f"{type(value).__name__} cannot be written as JSON")


encode_json = msgspec.json.Encoder(enc_hook=_reject_unknown_type).encode  # raises ContainsLazyValueError


def build_array(items: Callable[[], Iterable[object]], count: int, entries_each: int = 1) -> list[object] | LazyArray:
    """Returns the `count` items as a list if that is quick, or else lazily.

    Each holds about `entries_each` small objects.
    """
    if count * entries_each <= ENTRIES_PER_CHUNK:
        return list(items())
    return LazyArray(items, max(1, ENTRIES_PER_CHUNK // entries_each))


def iter_json_chunks(value: object) -> Iterator[bytes]:
    """Yields the value's JSON in chunks."""
    try:
        whole = encode_json(value)
    except ContainsLazyValueError:
        pass
    else:
        yield whole
        return
    if isinstance(value, dict):
        for number, (key, member) in enumerate(value.items()):
            yield (b"," if number else b"{") + encode_json(key) + b":"
            yield from iter_json_chunks(member)
        yield b"}"
    elif isinstance(value, LazyBase64 | LongText):
        yield b'"'
        yield from value
        yield b'"'
    else:
        assert isinstance(value, LazyArray | list | tuple)
        yield b"["
        yield from _iter_item_chunks(iter(value), value.batch if isinstance(value, LazyArray) else 1)
        yield b"]"


def _iter_item_chunks(items: Iterator[object], batch: int) -> Iterator[bytes]:
    comma = b""
    while group := list(itertools.islice(items, batch)):
        try:
            encoded = encode_json(group)
        except ContainsLazyValueError:
            encoded = b""
        if encoded:
            yield comma + encoded[1:-1]
        else:
            for number, item in enumerate(group):
                yield b"," if number else comma
                yield from iter_json_chunks(item)
        comma = b","


def materialize(value: Any) -> Any:
    """Returns the value with each lazy part built, for a caller that wants it all in memory."""
    if isinstance(value, dict):
        return {key: materialize(member) for key, member in value.items()}
    if isinstance(value, LazyBase64):
        return b"".join(value).decode()
    if isinstance(value, LongText):
        return value.text
    if isinstance(value, LazyArray) or (isinstance(value, list) and value and not isinstance(value[0], int | float)):
        return list(map(materialize, value))
    return value
