"""A trainer's weights, as the pieces that this process is to send, in buckets."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from shoal.models.loading.names import LM_HEAD_WEIGHT

NamedTensors = Iterable[tuple[str, Tensor]]

# What DDP, torch.compile, FSDP and activation checkpointing put into a name.
WRAPPER_PREFIX_PATTERN = re.compile(
    r"^((module|_orig_mod)\.)+|\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
_FILL = 8  # small tensors fill one part in this many of a bucket, so that the fleet can begin early


@dataclass(frozen=True)
class TensorPiece:
    name: str
    tensor: Tensor
    dtype: torch.dtype  # to send it in
    start: tuple[int, ...] | None = None  # within the whole, unless it is that

    @property
    def num_bytes(self) -> int:
        return self.tensor.numel() * self.dtype.itemsize


def get_named_tensors(weights: Any) -> tuple[NamedTensors, bool]:
    """And whether they are sharded. Of an iterator, only the first is looked at."""
    if isinstance(weights, nn.Module):
        weights = {name: tensor for name, tensor in weights.state_dict().items() if _is_float(tensor)}
    if isinstance(weights, Mapping | list | tuple):
        seen = rest = list(weights.items() if isinstance(weights, Mapping) else weights)
    elif isinstance(weights, Iterable) and not isinstance(weights, Tensor):
        seen = list(itertools.islice(remaining := iter(weights), 1))
        rest = itertools.chain(seen, remaining)  # type: ignore[assignment]
    else:
        raise TypeError(f"weights must be a model, named tensors or a folder, not a {type(weights).__name__}")
    if not seen:
        raise ValueError("there are no tensors to send")
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str) for pair in seen):
        raise TypeError("each tensor must come with its name, as from named_parameters()")
    return rest, any(isinstance(tensor, DTensor) for _, tensor in seen)


def iter_tensor_pieces(
    named: NamedTensors, dtype: torch.dtype, tied: bool, leads: bool, gather: bool
) -> Iterator[TensorPiece]:
    """Matrices are rounded to the fleet's `dtype` here, as it would; it keeps vectors in float32. The process that
    `leads` sends what is not sharded, and with `gather` everything."""
    embedding = None
    for given, tensor in named:
        name = WRAPPER_PREFIX_PATTERN.sub("", given)
        if not _is_float(tensor):
            raise TypeError(f"{name} is no tensor of floating-point numbers")
        if tensor.is_meta:
            raise ValueError(f"{name} has no data: it is on the meta device")
        local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
        if tied and name == LM_HEAD_WEIGHT and embedding is not None and local.is_set_to(embedding):
            continue
        embedding = local if "embed_tokens" in name else embedding
        wire = dtype if tensor.dim() > 1 else torch.float32
        wire = tensor.dtype if tensor.dtype in (torch.bfloat16, torch.float16) else wire
        if not isinstance(tensor, DTensor):
            yield from [TensorPiece(name, tensor.detach(), wire)] if leads else []
        elif gather or any(type(placement) not in (Shard, Replicate) for placement in tensor.placements):
            whole = tensor.full_tensor().detach()
            yield from [TensorPiece(name, whole, wire)] if leads else []
        elif local.numel() and (start := _start_of_shard(tensor)) is not None:
            yield TensorPiece(name, local.detach(), wire, start)


def group_into_buckets(
    pieces: Iterable[TensorPiece], limit: int, borrowed: bool = False
) -> Iterator[list[TensorPiece]]:
    """Groups the pieces. Each bucket must be packed before the next is asked for.

    A `borrowed` tensor may be written over once the next is asked for, as by an iterator that gathers each tensor
    into one buffer. So a large piece is yielded at once, and a small one is copied while it waits for others.
    """
    bucket: dict[str, TensorPiece] = {}
    size = 0
    for piece in (part for whole in pieces for part in _split(whole, limit)):
        if bucket and (size + piece.num_bytes > limit // _FILL or piece.name in bucket):
            yield list(bucket.values())
            bucket, size = {}, 0
        if piece.num_bytes > limit // _FILL:
            yield [piece]
            continue
        bucket[piece.name] = replace(piece, tensor=piece.tensor.to(piece.dtype, copy=True)) if borrowed else piece
        size += piece.num_bytes
    if bucket:
        yield list(bucket.values())


def _is_float(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.dtype.itemsize > 1


def _start_of_shard(tensor: DTensor) -> tuple[int, ...] | None:
    """None if another process is to send it, which has the same."""
    if (coordinates := tensor.device_mesh.get_coordinate()) is None:
        return None
    start, sizes = [0] * tensor.dim(), list(tensor.shape)
    for placement, index, count in zip(tensor.placements, coordinates, tensor.device_mesh.shape, strict=True):
        if isinstance(placement, Shard):
            each = math.ceil(sizes[placement.dim] / count)
            start[placement.dim] += index * each
            sizes[placement.dim] = min(each, sizes[placement.dim] - index * each)
        elif index:
            return None
    return tuple(start)


def _split(piece: TensorPiece, limit: int) -> Iterator[TensorPiece]:
    if piece.num_bytes <= limit:
        yield piece
        return
    shape, start = piece.tensor.shape, list(piece.start or [0] * piece.tensor.dim())
    dim = next(dim for dim, size in enumerate(shape) if size > 1)
    for part in piece.tensor.split(max(1, limit // (piece.num_bytes // shape[dim])), dim):
        yield from _split(TensorPiece(piece.name, part, piece.dtype, tuple(start)), limit)
        start[dim] += part.shape[dim]
