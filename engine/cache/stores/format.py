"""The format in which every tier keeps a page: a header, a checksum, and the payload.

Version 1 is little-endian. It has 4 bytes `SHKV`; 2 bytes of version; 2 bytes with the size of one number if the
payload is compressed, or else 0; the 32-byte key, which covers the version and the rank's layers and heads; 8 bytes
with the length of the data; 16 bytes of XXH3-128 over all that and the payload; and then the payload.

The data is the rank's K and V for one page of tokens, as its kernels keep them. Under a hybrid key, it is those of its
sliding-window layers, or its recurrent states after those tokens.
"""

import struct
from typing import TypeAlias

import numpy as np
import xxhash
import zstandard

FORMAT_VERSION = 1

PageData: TypeAlias = bytes | memoryview

_MAGIC = b"SHKV"
_HEADER = struct.Struct("<4sHH32sQ")  # magic, version, planes, key, and the data's length
_PAYLOAD_OFFSET = _HEADER.size + 16


def encode_page(key: bytes, data: PageData, planes: int = 0) -> bytes:
    """Returns a page in the stored format. To compress it, pass the size in bytes of one number as `planes`.

    A compressed payload is a Zstandard frame of all first bytes, then all second bytes, and so on. Signs and exponents
    shrink that way, though mantissas do not.
    """
    header = _HEADER.pack(_MAGIC, FORMAT_VERSION, planes, key, len(data))
    if planes:
        compressor = zstandard.ZstdCompressor(level=1).compressobj(len(data))
        byte_planes = np.frombuffer(data, np.uint8).reshape(-1, planes).T
        blocks = (
            compressor.compress(plane.tobytes()) + compressor.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
            for plane in byte_planes
        )
        data = b"".join(blocks) + compressor.flush()
    return b"".join((header, _checksum(header, data), data))


def decode_page(key: bytes, encoded: bytes, size: int) -> PageData | None:
    """Returns a stored page's data, or None unless it is intact, of this version, and has that key and size."""
    if len(encoded) < _PAYLOAD_OFFSET:
        return None
    magic, version, planes, stored_key, length = _HEADER.unpack_from(encoded)
    payload = memoryview(encoded)[_PAYLOAD_OFFSET:]
    if (magic, version, stored_key, length) != (_MAGIC, FORMAT_VERSION, key, size):
        return None
    if encoded[_HEADER.size : _PAYLOAD_OFFSET] != _checksum(encoded[: _HEADER.size], payload):
        return None
    if not planes:
        return payload if len(payload) == size else None
    try:
        if zstandard.frame_content_size(payload) != size:
            return None
        byte_planes = np.frombuffer(zstandard.ZstdDecompressor().decompress(payload), np.uint8).reshape(planes, -1)
    except (zstandard.ZstdError, ValueError):
        return None
    return np.stack(list(byte_planes), axis=1).reshape(-1).data


def _checksum(header: bytes, payload: PageData) -> bytes:
    checksum = xxhash.xxh3_128(header)
    checksum.update(payload)
    return checksum.digest()
