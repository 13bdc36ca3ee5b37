"""The metadata that a trainer's client may attach to a bucket's tensors: checksums, offsets and deltas.

A bucket is a safetensors file. The metadata is JSON under the file's metadata key `shoal`, and each part is optional.
"""

import math
from typing import Annotated, Literal

import msgspec
import numpy as np
import xxhash
import zstandard

from shoal.models.loading.headers import MappedFiles, RawBits, TensorHeader

BUCKET_METADATA_KEY = "shoal"
# A memfd's name, the id of its process, and its descriptor in that process.
SHARED_MEMORY_NAME_PATTERN = r"^shoal-[0-9a-f]{32}:[0-9]{1,10}:[0-9]{1,10}$"

Sizes = tuple[Annotated[int, msgspec.Meta(ge=0)], ...]


class TensorDeltaInfo(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Marks a tensor in the file as bytes from `encode_delta`, which stand for a tensor of this dtype and shape."""

    dtype: Literal["BF16", "F16", "F32"]
    shape: Sizes


class BucketTensorMetadata(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The metadata of one tensor in a bucket."""

    checksum: str | None = None  # covers the tensor's bytes; for a delta, the bytes after it is applied
    start: Sizes | None = None  # if it is a piece, the index of its first element in the whole
    delta: TensorDeltaInfo | None = None


class BucketMetadata(msgspec.Struct, frozen=True):
    """The metadata of a bucket's tensors, by name."""

    version: Literal[1]
    tensors: dict[str, BucketTensorMetadata]


def compute_checksum(bits: RawBits) -> str:
    """Returns the XXH3-128 of the bytes, in hexadecimal."""
    return xxhash.xxh3_128_hexdigest(bits.data)


def matches_checksum(header: TensorHeader, files: MappedFiles | None = None) -> bool:
    """Returns whether a stored tensor's bytes have the checksum that its header records."""
    return compute_checksum((files or MappedFiles()).raw_bits(header)) == header.checksum


def encode_delta(new: RawBits, old: RawBits) -> bytes:
    """Returns the XOR of two tensors, compressed.

    The bytes are grouped by significance first, since the high bytes hardly ever change.
    """
    flipped = (new ^ old).reshape(-1, 1).view(np.uint8)
    return zstandard.compress(np.ascontiguousarray(flipped.T).data, 1)


def apply_delta(delta: RawBits, old: RawBits) -> RawBits:
    """Returns the tensor that a delta makes of `old`. Raises ValueError if it is corrupt or for another size."""
    try:
        if zstandard.frame_content_size(delta.data) != old.nbytes:
            raise ValueError("it is for a tensor of another size")
        planes = np.frombuffer(zstandard.decompress(delta.data), np.uint8).reshape(old.itemsize, math.prod(old.shape))
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from None
    new = old.copy()
    for place, plane in enumerate(planes):
        new.reshape(-1, 1).view(np.uint8)[:, place] ^= plane
    return new
