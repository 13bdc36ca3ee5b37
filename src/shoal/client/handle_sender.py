"""Sends buckets by their handles, so that the fleet reads them from the trainer's GPU (CUDA IPC)."""

import base64
import json
from collections.abc import Iterable
from multiprocessing.reduction import ForkingPickler

import torch
import torch.multiprocessing

from shoal.client.http_client import FleetHttpClient
from shoal.client.tensor_pieces import TensorPiece

_ALIGNMENT_BYTES = 16


def send_buckets_by_handle(http: FleetHttpClient, buckets: Iterable[list[TensorPiece]], transaction: str) -> int:
    """Sends the buckets, and returns their tensors' bytes. With no GPU, torch's shared memory can stand in."""
    total_bytes = 0
    for pieces in buckets:
        _send_bucket(http, pieces, transaction)
        total_bytes += sum(piece.num_bytes for piece in pieces)
        if torch.cuda.is_initialized():
            torch.cuda.ipc_collect()  # frees the buffers that the fleet has released
    return total_bytes


def _send_bucket(http: FleetHttpClient, pieces: list[TensorPiece], transaction: str) -> None:
    """Copies the pieces into one buffer and posts its handle. The trainer's own tensors are never shared."""
    device = pieces[0].tensor.device
    if device.type != "cuda" and torch.cuda.is_available():  # a trainer may keep some of its tensors on the host
        device = torch.device("cuda", torch.cuda.current_device())
    if device.type != "cuda" and torch.multiprocessing.get_sharing_strategy() != "file_system":
        raise ValueError(f"cuda_ipc is for tensors on a GPU, and {pieces[0].name} is on {device}")
    padded_sizes = [piece.num_bytes + -piece.num_bytes % _ALIGNMENT_BYTES for piece in pieces]
    buffer = torch.empty(sum(padded_sizes), dtype=torch.uint8, device=device)
    entries = []
    start = 0
    for piece, padded_size in zip(pieces, padded_sizes, strict=True):
        end = start + piece.num_bytes
        shape = piece.tensor.shape
        buffer[start:end].view(piece.dtype).view(shape).copy_(piece.tensor)
        entries.append({"name": piece.name, "shape": shape, "dtype": piece.dtype, "start_idx": start, "end_idx": end})
        start += padded_size

    gpu_uuid = None
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
        gpu_uuid = str(torch.cuda.get_device_properties(device).uuid)
    pickled = ForkingPickler.dumps({"flattened_tensor": buffer, "metadata": entries})
    http.post(
        "/update_weights_from_tensor",
        serialized_named_tensors=[base64.b64encode(pickled).decode()],
        load_format="flattened_bucket",
        gpu_uuid=gpu_uuid,
        notes=json.dumps({"version": 1, "tensors": {piece.name: {"start": piece.start} for piece in pieces}}),
        transaction=transaction,
    )
