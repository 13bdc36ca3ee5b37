"""Decodes large JSON in chunks. One call of the decoder holds the GIL, which for 32 MB would halt the event loop."""

import gc
import re
from typing import Any

import msgspec
import numpy as np

from shoal.api import memory_quota

DECODE_CHUNK_BYTES = 48 << 10  # about a millisecond of decoding, which is how long a thread may keep the GIL

_GC_INTERVAL_BYTES = 2 << 20
_MAX_DEPTH = 255  # a comma's depth must fit in a byte
_SPACE = re.compile(rb"[ \t\r\n]*")
_KEY = re.compile(rb'[ \t\r\n]*("(?:[^"\\]++|\\.)*+")[ \t\r\n]*:', re.DOTALL)
_CLOSING = {b"[": b"]", b"{": b"}"}
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")] = 1
_DEPTH_CHANGE[list(b"]}")] = -1


def decode(text: bytes | bytearray, chunk_bytes: int = DECODE_CHUNK_BYTES) -> Any:
    """Returns what `msgspec.json.decode` would, and raises as it would."""
    if len(text) <= chunk_bytes:
        return msgspec.json.decode(text)
    return _ChunkedJsonDecoder(text, chunk_bytes).decode_value(0, len(text), 1)


def _comma_depths(text: bytes | bytearray, chunk_bytes: int) -> bytearray:
    """Returns a byte for each of the text's: for a comma outside a string the number of open brackets, or else 0."""
    depths = bytearray()
    depth = 0
    in_string = False
    escaped = False  # the last chunk ended with a backslash that escapes this one's first byte
    for start in range(0, len(text), chunk_bytes):
        part = text[start : start + chunk_bytes]
        if escaped:
            part = b"_" + part[1:]
        part = part.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        escaped = part.endswith(b"\\")
        codes = np.frombuffer(part, np.uint8)
        outside = np.logical_xor.accumulate(codes == ord('"')) == in_string
        levels = depth + np.cumsum(_DEPTH_CHANGE[codes] * outside, dtype=np.int32)
        commas = (codes == ord(",")) & outside & (levels <= _MAX_DEPTH) & (levels > 0)
        depths += (levels * commas).astype(np.uint8).tobytes()
        depth = int(levels[-1])
        in_string = not outside[-1]
    return depths


class _ChunkedJsonDecoder:
    """Cuts a long array or object at its own commas. The decoder sees every other byte, so it finds every mistake."""

    def __init__(self, text: bytes | bytearray, chunk_bytes: int) -> None:
        self._text = text
        self._view = memoryview(text)
        self._chunk_bytes = chunk_bytes
        self._collected_up_to = 0  # the values before this byte have left the garbage collector's young generations
        self._depths = _comma_depths(text, chunk_bytes)

    def decode_value(self, start: int, end: int, depth: int) -> Any:
        """Decodes the value between those bytes, whose own commas have that depth."""
        if depth > _MAX_DEPTH:
            raise RecursionError
        first = self._skip_space(start, end)
        opening = bytes(self._view[first : first + 1])
        if end - first <= self._chunk_bytes or opening not in _CLOSING:
            return self._decode(self._view[first:end], first)
        last = self._text.rfind(_CLOSING[opening], first, end)
        if last < 0 or self._skip_space(last + 1, end) < end:
            raise msgspec.DecodeError(f"the bracket at byte {first} is not closed where its value ends")
        container: Any = [] if opening == b"[" else {}
        if self._skip_space(first + 1, last) == last:
            return container
        add = container.extend if opening == b"[" else container.update
        position = first + 1
        while position <= last:
            memory_quota.reserve_scratch(0)  # raises if the client has stopped waiting
            cut = self._next_cut(position, last, depth)
            add(self._decode_members(opening, position, cut, depth))
            position = cut + 1
            if (
                position - self._collected_up_to > _GC_INTERVAL_BYTES
            ):  # or else one later collection would go through them all
                gc.collect(1)
                self._collected_up_to = position
        return container

    def _next_cut(self, start: int, end: int, depth: int) -> int:
        """Returns the end of as many members as fit in a chunk, or else of the first member."""
        if end - start <= self._chunk_bytes:
            return end
        cut = self._depths.rfind(depth, start, start + self._chunk_bytes)
        if cut < 0:
            cut = self._depths.find(depth, start, end)
        return end if cut < 0 else cut

    def _decode_members(self, opening: bytes, start: int, end: int, depth: int) -> Any:
        if self._skip_space(start, end) == end:
            raise msgspec.DecodeError(f"a value is missing at byte {start}")
        if end - start <= self._chunk_bytes:
            return self._decode(opening + self._view[start:end] + _CLOSING[opening], start - 1)
        if opening == b"[":
            return [self.decode_value(start, end, depth + 1)]
        key = _KEY.match(self._text, start, end)
        if not key:
            raise msgspec.DecodeError(f"a key is missing at byte {start}")
        return {self._decode(key[1], key.start(1)): self.decode_value(key.end(), end, depth + 1)}

    def _skip_space(self, start: int, end: int) -> int:
        space = _SPACE.match(self._text, start, end)
        assert space
        return space.end()

    def _decode(self, part: bytes | bytearray | memoryview, start: int) -> Any:
        try:
            return msgspec.json.decode(part)
        except msgspec.DecodeError as error:
            raise msgspec.DecodeError(f"{error}, counted from byte {start}") from None
