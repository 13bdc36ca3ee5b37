"""What a trainer's client may say of the tensors in a bucket: checksums, places in a larger tensor, and deltas.

A bucket is a safetensors file. The notes are JSON under its metadata key `shoal`, and each is optional.
"""

import math
from typing import Annotated, Literal

import msgspec
import numpy as np
import xxhash
import zstandard

from shoal.models.loading.headers import RawBits

BUCKET_METADATA_KEY = "shoal"
SHARED_MEMORY_NAME_PATTERN = (
    r"^shoal-[0-9a-f]{32}:[0-9]{1,10}:[0-9]{1,10}$"  # a memfd's name, its process and its descriptor there
)

Sizes = tuple[Annotated[int, msgspec.Meta(ge=0)], ...]


class TensorDeltaInfo(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The tensor in the file is bytes, from `encode_delta`, and stands for one of this type and shape."""

    dtype: Literal["BF16", "F16", "F32"]
    shape: Sizes


class BucketTensorMetadata(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    checksum: str | None = None  # of the tensor's bytes; for a delta, of the result's
    start: Sizes | None = None  # if it is a piece, the index of its first element in the whole
    delta: TensorDeltaInfo | None = None


class BucketMetadata(msgspec.Struct, frozen=True):
    version: Literal[1]
    tensors: dict[str, BucketTensorMetadata]


def compute_checksum(bits: RawBits) -> str:
    return xxhash.xxh3_128_hexdigest(bits.data)


def encode_delta(new: RawBits, old: RawBits) -> bytes:
    """The bits that differ, with the numbers' low bytes before their high ones, which hardly ever do."""
    flipped = (new ^ old).reshape(-1, 1).view(np.uint8)
    return zstandard.compress(np.ascontiguousarray(flipped.T).data, 1)


def apply_delta(delta: RawBits, old: RawBits) -> RawBits:
    """Raises ValueError if it is not one for a tensor of that size."""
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
