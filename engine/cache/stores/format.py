"""A page as every tier keeps it: a header, a checksum of that and the payload, and the payload."""

import struct
from typing import TypeAlias

import numpy as np
import xxhash
import zstandard

FORMAT_VERSION = 1

PageData: TypeAlias = bytes | memoryview

_MAGIC = b"SHKV"
_HEADER = struct.Struct("<4sHH32sQ")  # magic, version, planes, key, and the data's length
_PAYLOAD = _HEADER.size + 16


def encode_page(key: bytes, data: PageData, planes: int = 0) -> bytes:
    """With `planes`, the bytes in one number, the payload is a Zstandard frame of all first bytes, then all second
    bytes, and so on. Signs and exponents shrink that way, though mantissas do not."""
    header = _HEADER.pack(_MAGIC, FORMAT_VERSION, planes, key, len(data))
    if planes:
        packer = zstandard.ZstdCompressor(level=1).compressobj(len(data))
        rows = np.frombuffer(data, np.uint8).reshape(-1, planes).T
        blocks = (packer.compress(row.tobytes()) + packer.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK) for row in rows)
        data = b"".join(blocks) + packer.flush()
    return b"".join((header, _checksum(header, data), data))


def decode_page(key: bytes, sealed: bytes, size: int) -> PageData | None:
    """None unless it is whole, of this version, and that key's page of that size."""
    if len(sealed) < _PAYLOAD:
        return None
    magic, version, planes, own, length = _HEADER.unpack_from(sealed)
    payload = memoryview(sealed)[_PAYLOAD:]
    if (magic, version, own, length) != (_MAGIC, FORMAT_VERSION, key, size):
        return None
    if sealed[_HEADER.size : _PAYLOAD] != _checksum(sealed[: _HEADER.size], payload):
        return None
    if not planes:
        return payload if len(payload) == size else None
    try:
        if zstandard.frame_content_size(payload) != size:
            return None
        rows = np.frombuffer(zstandard.ZstdDecompressor().decompress(payload), np.uint8).reshape(planes, -1)
    except (zstandard.ZstdError, ValueError):
        return None
    return np.stack(list(rows), axis=1).reshape(-1).data


def _checksum(header: bytes, payload: PageData) -> bytes:
    checksum = xxhash.xxh3_128(header)
    checksum.update(payload)
    return checksum.digest()
