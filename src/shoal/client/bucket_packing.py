"""Writes tensor pieces into a buffer as a bucket, which is the safetensors file that the fleet takes."""

import json
import mmap
import os
import secrets
import weakref
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import torch

from shoal.api.protocol.weight_buckets import (
    BUCKET_METADATA_KEY,
    BucketMetadata,
    BucketTensorMetadata,
    TensorDeltaInfo,
    compute_checksum,
    encode_delta,
)
from shoal.client.tensor_pieces import TensorPiece
from shoal.models.loading.headers import FLOAT_TYPES, RawBits, encode_header

_SAFETENSORS_DTYPES: dict[torch.dtype, Any] = {getattr(torch, name): short for short, name in FLOAT_TYPES.items()}
_MAX_HEADER_ENTRY_BYTES = 512  # the most that one tensor takes in the header, without its name

DeltaBaseline = dict[tuple[object, ...], RawBits]  # a copy of each piece as the fleet now has it


class BucketBuffer:
    """A reusable buffer that grows to fit a bucket.

    A `shared` buffer is a memfd, which a gateway on this host can open by `name`. It disappears with this process.
    """

    def __init__(self, shared: bool) -> None:
        self.name = ""
        self._fd = -1
        self._memory = np.empty(0, np.uint8)
        if shared:
            memfd_name = f"shoal-{secrets.token_hex(16)}"
            self._fd = os.memfd_create(memfd_name)
            self.name = f"{memfd_name}:{os.getpid()}:{self._fd}"
            weakref.finalize(self, os.close, self._fd)

    def reserve(self, size: int) -> RawBits:
        """Returns the first `size` bytes of the buffer. Growing it may discard its contents."""
        if size > len(self._memory):
            if self.name:
                os.ftruncate(self._fd, size)
            self._memory = np.frombuffer(mmap.mmap(self._fd, size), np.uint8)
        return self._memory[:size]


@dataclass(frozen=True)
class PackedBucket:
    """A bucket that is ready to send. Its arrays are views of a `BucketBuffer`."""

    file: RawBits  # the whole safetensors file
    data: RawBits  # the part of the file after the header
    entries: dict[str, tuple[str, tuple[int, ...]]]  # each tensor's safetensors dtype and shape, by name
    metadata_json: str  # a `BucketMetadata`


def pack_bucket(pieces: list[TensorPiece], buffer: BucketBuffer, baseline: DeltaBaseline | None) -> PackedBucket:
    """Writes the pieces into the buffer, and returns the bucket.

    With a `baseline`, a piece that the fleet already has goes as a delta if that is smaller, and the baseline is
    brought up to date.
    """
    max_entries_bytes = sum(_MAX_HEADER_ENTRY_BYTES + 4 * len(json.dumps(piece.name)) for piece in pieces)
    header_bytes = max_entries_bytes // 64 * 64 + 128
    memory = buffer.reserve(header_bytes + sum(piece.num_bytes for piece in pieces))
    entries: dict[str, tuple[str, tuple[int, ...]]] = {}
    metadata = {}
    end = header_bytes
    for piece in pieces:
        dtype = _SAFETENSORS_DTYPES[piece.dtype]
        shape = tuple(piece.tensor.shape)
        bits = memory[end : end + piece.num_bytes].view(f"<u{piece.dtype.itemsize}").reshape(shape)
        torch.from_numpy(bits).view(piece.dtype).copy_(piece.tensor)
        checksum = compute_checksum(bits)
        delta = None
        if baseline is not None:
            delta = _advance_baseline(baseline, (piece.name, piece.start, dtype, shape), bits)
        if delta is not None and len(delta) < piece.num_bytes:
            memory[end : end + len(delta)] = np.frombuffer(delta, np.uint8)
            entries[piece.name] = ("U8", (len(delta),))
            metadata[piece.name] = BucketTensorMetadata(checksum, piece.start, TensorDeltaInfo(dtype, shape))
            end += len(delta)
        else:
            entries[piece.name] = (dtype, shape)
            metadata[piece.name] = BucketTensorMetadata(checksum, piece.start)
            end += piece.num_bytes
    metadata_json = msgspec.json.encode(BucketMetadata(1, metadata)).decode()
    header = encode_header(entries, {BUCKET_METADATA_KEY: metadata_json}, header_bytes)
    memory[:header_bytes] = np.frombuffer(header, np.uint8)
    return PackedBucket(memory[:end], memory[header_bytes:end], entries, metadata_json)


def _advance_baseline(baseline: DeltaBaseline, key: tuple[object, ...], bits: RawBits) -> bytes | None:
    """Stores a copy of a piece in the baseline. Returns its delta from the previous copy, if there was one."""
    previous = baseline.get(key)
    if previous is None:
        baseline[key] = bits.copy()
        return None
    delta = encode_delta(bits, previous)
    previous[...] = bits
    return delta
