"""Cuts a trainer's weights into the pieces that this process sends, and groups them into buckets."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from shoal.client.merged_weights import merged_state_dict
from shoal.models.loading.names import LM_HEAD_WEIGHT
from shoal.models.loading.normalization import normalize_name

NamedTensors = Iterable[tuple[str, Tensor]]

_SMALL_BUCKET_DIVISOR = 2  # small tensors fill half a bucket: the fleet begins sooner, but each bucket costs some 7 ms
# The endings of the names of the matrices that a 16-bit fleet may keep more precisely.
_FLOAT32_MATRICES = (
    ".gate.weight",  # MoE routers
    "conv1d.weight",  # short convolutions
    *(".fn", "_fn"),  # hyper-connections
    *(".position_bias", ".ape", "_ape"),  # biases by position in a pool of keys
)


@dataclass(frozen=True)
class TensorPiece:
    """A tensor, or a rectangular part of one, that is sent in one go."""

    name: str
    tensor: Tensor
    dtype: torch.dtype  # the dtype that it is sent in
    start: tuple[int, ...] | None = None  # the index of its first element in the whole tensor; None if it is whole

    @property
    def num_bytes(self) -> int:
        return self.tensor.numel() * self.dtype.itemsize


def get_named_tensors(weights: Any) -> tuple[NamedTensors, bool]:
    """Returns the (name, tensor) pairs of a model, mapping or iterable, and whether they are sharded.

    An iterator stays lazy, so only its first pair is checked.
    """
    if isinstance(weights, nn.Module):
        weights = {name: tensor for name, tensor in merged_state_dict(weights).items() if _is_float(tensor)}
    if isinstance(weights, Mapping | list | tuple):
        seen = rest = list(weights.items() if isinstance(weights, Mapping) else weights)
    elif isinstance(weights, Iterable) and not isinstance(weights, Tensor):
        remaining = iter(weights)
        seen = list(itertools.islice(remaining, 1))
        rest = itertools.chain(seen, remaining)  # type: ignore[assignment]
    else:
        raise TypeError(f"weights must be a model, named tensors or a folder, not a {type(weights).__name__}")
    if not seen:
        raise ValueError("there are no tensors to send")
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str) for pair in seen):
        raise TypeError("each tensor must come with its name, as from named_parameters()")
    return rest, any(isinstance(tensor, DTensor) for _, tensor in seen)


def iter_tensor_pieces(
    named: NamedTensors, dtype: torch.dtype, tied: bool, is_leader: bool, gather: bool
) -> Iterator[TensorPiece]:
    """Yields the pieces that this process is to send.

    Matrices are rounded to the fleet's `dtype` here, as the fleet would round them. Vectors and `_FLOAT32_MATRICES`
    are not. The leader sends what is not sharded, and with `gather` it sends everything. With `tied` embeddings, an
    LM head that shares the embedding's storage is skipped.
    """
    embedding = None
    for wrapped_name, tensor in named:
        name = normalize_name(wrapped_name)
        if ".base_layer." in name:  # its name does not say whether the adapter has been merged into it
            raise ValueError(f"{name} is from a PEFT model; call merge_adapter() and pass the model itself")
        if not _is_float(tensor):
            raise TypeError(f"{name} is no tensor of floating-point numbers")
        if tensor.is_meta:
            raise ValueError(f"{name} has no data: it is on the meta device")
        local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
        if tied and name == LM_HEAD_WEIGHT and embedding is not None and local.is_set_to(embedding):
            continue
        if "embed_tokens" in name:
            embedding = local
        wire_dtype = _choose_wire_dtype(name, tensor, dtype)
        if not isinstance(tensor, DTensor):
            if is_leader:
                yield TensorPiece(name, tensor.detach(), wire_dtype)
        elif gather or any(type(placement) not in (Shard, Replicate) for placement in tensor.placements):
            whole = tensor.full_tensor().detach()  # a collective, so every process calls it
            if is_leader:
                yield TensorPiece(name, whole, wire_dtype)
        elif local.numel():
            start = _start_of_shard(tensor)
            if start is not None:
                yield TensorPiece(name, local.detach(), wire_dtype, start)


def _choose_wire_dtype(name: str, tensor: Tensor, fleet_dtype: torch.dtype) -> torch.dtype:
    if tensor.dtype in (torch.bfloat16, torch.float16):
        return tensor.dtype
    return fleet_dtype if tensor.dim() > 1 and not name.endswith(_FLOAT32_MATRICES) else torch.float32


def group_into_buckets(
    pieces: Iterable[TensorPiece],
    limit: int,
    borrowed: bool = False,
    destination: Callable[[str], int] = lambda name: 0,
) -> Iterator[list[TensorPiece]]:
    """Groups the pieces into buckets of at most `limit` bytes. Each must be packed before the next is asked for.

    A `borrowed` tensor may be written over once the next is asked for, as by an iterator that gathers each tensor into
    one buffer. So a large piece is yielded at once, and a small one is copied while it waits for others. All the pieces
    of a bucket have the same `destination`.
    """
    bucket: dict[str, TensorPiece] = {}
    size = 0
    for piece in (part for whole in pieces for part in _split_piece(whole, limit)):
        is_full = size + piece.num_bytes > limit // _SMALL_BUCKET_DIVISOR
        if bucket and (is_full or piece.name in bucket or destination(piece.name) != destination(next(iter(bucket)))):
            yield list(bucket.values())
            bucket = {}
            size = 0
        if piece.num_bytes > limit // _SMALL_BUCKET_DIVISOR:
            yield [piece]
            continue
        bucket[piece.name] = replace(piece, tensor=piece.tensor.to(piece.dtype, copy=True)) if borrowed else piece
        size += piece.num_bytes
    if bucket:
        yield list(bucket.values())


def _is_float(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.dtype.itemsize > 1


def _start_of_shard(tensor: DTensor) -> tuple[int, ...] | None:
    """Returns the index at which this process's shard begins, or None if it has none or another process sends it."""
    coordinates = tensor.device_mesh.get_coordinate()
    if coordinates is None:
        return None
    start = [0] * tensor.dim()
    sizes = list(tensor.shape)
    for placement, index, count in zip(tensor.placements, coordinates, tensor.device_mesh.shape, strict=True):
        if isinstance(placement, Shard):
            shard_size = math.ceil(sizes[placement.dim] / count)
            start[placement.dim] += index * shard_size
            sizes[placement.dim] = min(shard_size, sizes[placement.dim] - index * shard_size)
        elif index:
            return None
    return tuple(start)


def _split_piece(piece: TensorPiece, limit: int) -> Iterator[TensorPiece]:
    """Yields parts of at most `limit` bytes, cutting along the first dimension that can be cut."""
    if piece.num_bytes <= limit:
        yield piece
        return
    shape = piece.tensor.shape
    start = list(piece.start or [0] * piece.tensor.dim())
    dim = next(dim for dim, size in enumerate(shape) if size > 1)
    for part in piece.tensor.split(max(1, limit // (piece.num_bytes // shape[dim])), dim):
        yield from _split_piece(TensorPiece(piece.name, part, piece.dtype, tuple(start)), limit)
        start[dim] += part.shape[dim]
