"""Writing pieces into a buffer, as the safetensors file that the fleet takes."""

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

_TYPES: dict[torch.dtype, Any] = {getattr(torch, name): short for short, name in FLOAT_TYPES.items()}
_ENTRY_BYTES = 512  # of a header, for one tensor, at most, without its name

DeltaBaseline = dict[tuple[object, ...], RawBits]  # a copy of each piece as the fleet now has it


class BucketBuffer:
    """It grows to fit. A `shared` one has a name that a gateway on this host can open, and goes with this process."""

    def __init__(self, shared: bool) -> None:
        self.name, self._file, self._memory = "", -1, np.empty(0, np.uint8)
        if shared:
            self._file = os.memfd_create(own := f"shoal-{secrets.token_hex(16)}")
            self.name = f"{own}:{os.getpid()}:{self._file}"
            weakref.finalize(self, os.close, self._file)

    def reserve(self, size: int) -> RawBits:
        if size > len(self._memory):
            if self.name:
                os.ftruncate(self._file, size)
            self._memory = np.frombuffer(mmap.mmap(self._file, size), np.uint8)
        return self._memory[:size]


@dataclass(frozen=True)
class PackedBucket:
    file: RawBits
    data: RawBits  # the end of that, after the header
    entries: dict[str, tuple[str, tuple[int, ...]]]
    metadata_json: str


def pack_bucket(pieces: list[TensorPiece], buffer: BucketBuffer, sent: DeltaBaseline | None) -> PackedBucket:
    """With `sent`, a piece that is there goes as a delta, if that is smaller. It is brought up to date."""
    start = end = sum(_ENTRY_BYTES + 4 * len(json.dumps(piece.name)) for piece in pieces) // 64 * 64 + 128
    memory = buffer.reserve(start + sum(piece.num_bytes for piece in pieces))
    entries: dict[str, tuple[str, tuple[int, ...]]] = {}
    notes = {}
    for piece in pieces:
        dtype, shape = _TYPES[piece.dtype], tuple(piece.tensor.shape)
        bits = memory[end : end + piece.num_bytes].view(f"<u{piece.dtype.itemsize}").reshape(shape)
        torch.from_numpy(bits).view(piece.dtype).copy_(piece.tensor)
        entries[piece.name], note, size = (
            (dtype, shape),
            BucketTensorMetadata(compute_checksum(bits), piece.start),
            piece.num_bytes,
        )
        if sent is not None and (old := sent.get(key := (piece.name, piece.start, dtype, shape))) is not None:
            delta = encode_delta(bits, old)
            old[...] = bits
            if len(delta) < size:
                memory[end : end + (size := len(delta))] = np.frombuffer(delta, np.uint8)
                entries[piece.name], note = (
                    ("U8", (size,)),
                    BucketTensorMetadata(note.checksum, note.start, TensorDeltaInfo(dtype, shape)),
                )
        elif sent is not None:
            sent[key] = bits.copy()
        notes[piece.name], end = note, end + size
    text = msgspec.json.encode(BucketMetadata(1, notes)).decode()
    memory[:start] = np.frombuffer(encode_header(entries, {BUCKET_METADATA_KEY: text}, start), np.uint8)
    return PackedBucket(memory[:end], memory[start:end], entries, text)
