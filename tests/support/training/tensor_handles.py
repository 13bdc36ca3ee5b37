"""Pickles of tensor handles, in the forms that SGLang's and vLLM's trainers send."""

import base64
import contextlib
import sys
import types
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from unittest import mock

import torch
import torch.multiprocessing

_SGLANG_MODULE = "sglang.srt.weight_sync.tensor_bucket"


@dataclass
class FlattenedTensorMetadata:
    __module__ = _SGLANG_MODULE

    name: str
    shape: torch.Size
    dtype: torch.dtype
    start_idx: int
    end_idx: int
    numel: int


@contextlib.contextmanager
def sharing_by_name():
    """Has torch share CPU tensors as files in /dev/shm."""
    before = torch.multiprocessing.get_sharing_strategy()
    torch.multiprocessing.set_sharing_strategy("file_system")
    try:
        yield
    finally:
        torch.multiprocessing.set_sharing_strategy(before)


def serialize(content):
    """Returns the pickle in base64. Its tensors move to shared memory."""
    module = types.SimpleNamespace(FlattenedTensorMetadata=FlattenedTensorMetadata)
    with sharing_by_name(), mock.patch.dict(sys.modules, {"sglang": module, _SGLANG_MODULE: module}):
        return base64.b64encode(ForkingPickler.dumps(content)).decode()


def flatten(tensors):
    """Returns a flattened bucket of tensors by name."""
    entries = []
    start = 0
    for name, tensor in tensors.items():
        end = start + tensor.nbytes
        entries.append(FlattenedTensorMetadata(name, tensor.shape, tensor.dtype, start, end, tensor.nbytes))
        start = end
    parts = [tensor.flatten().view(torch.uint8) for tensor in tensors.values()]
    return {"flattened_tensor": torch.cat([torch.empty(0, dtype=torch.uint8), *parts]), "metadata": entries}
