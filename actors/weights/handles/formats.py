"""Reads the pickled tensor handles of SGLang's and vLLM's trainers, and of `shoal.Client`. It needs no torch."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import msgspec
from pydantic import Field

from shoal.actors.weights.handles.bucket import (
    Count,
    CudaStorage,
    Dimensions,
    HandleBucket,
    HostStorage,
    TensorHandle,
)
from shoal.actors.weights.handles.unpickler import PickledCall, PickledName, read_pickle
from shoal.api.errors import quote_for_error
from shoal.api.protocol.training import PrintableName, UpdateOptions
from shoal.configs.errors import RefusedError, first_line
from shoal.models.loading.headers import FLOAT_TYPES, ITEM_BYTES

_REDUCTIONS = "torch.multiprocessing.reductions"
_DTYPES = {f"torch.{torch_name}": name for name, torch_name in (FLOAT_TYPES | {"U8": "uint8"}).items()}
_REBUILD_HOST_TENSOR = f"{_REDUCTIONS}.rebuild_tensor"
_REBUILD_CUDA_TENSOR = (
    f"{_REDUCTIONS}.rebuild_cuda_tensor",
    # SGLang's trainers replace torch's function with one that takes the GPU's UUID.
    "sglang.srt.utils.patch_torch._rebuild_cuda_tensor_modified",
    "sglang.srt.patch_torch._rebuild_cuda_tensor_modified",
)
_FLATTENED_METADATA = (
    "sglang.srt.weight_sync.tensor_bucket.FlattenedTensorMetadata",
    "sglang.srt.model_executor.model_runner.FlattenedTensorMetadata",
)
_REBUILD_TYPED_STORAGE = f"{_REDUCTIONS}.rebuild_typed_storage"
_REBUILD_NAMED_STORAGE = f"{_REDUCTIONS}.rebuild_storage_filename"
_REBUILD_EMPTY_STORAGE = f"{_REDUCTIONS}.rebuild_storage_empty"
_REBUILD_FD_STORAGE = f"{_REDUCTIONS}.rebuild_storage_fd"
_ALLOWED_NAMES = {
    *_DTYPES,
    *_REBUILD_CUDA_TENSOR,
    *_FLATTENED_METADATA,
    *(_REBUILD_HOST_TENSOR, _REBUILD_TYPED_STORAGE, _REBUILD_NAMED_STORAGE, _REBUILD_EMPTY_STORAGE),
    *(_REBUILD_FD_STORAGE, "multiprocessing.resource_sharer.DupFd"),  # only so that the refusal can give a remedy
    *("torch.Size", "torch.Tensor", "torch.nn.parameter.Parameter"),
    *("torch.storage.TypedStorage", "torch.storage.UntypedStorage"),
}
PACKED_IPC_REFUSAL = "packed IPC transfers are not supported; set packed=False"


class UpdateFromHandlesBody(UpdateOptions):
    """The JSON body of `/update_weights_from_tensor`, with a pickle from each of the trainer's GPUs."""

    serialized_named_tensors: list[str] = Field(min_length=1, max_length=4096, fail_fast=True)
    load_format: Literal["flattened_bucket"] | None = None
    gpu_uuid: PrintableName | None = None  # the GPU of the handles that give only an index
    notes: str | None = None  # a `BucketMetadata`, as JSON


def read_sglang_handles(body: UpdateFromHandlesBody) -> HandleBucket:
    """Returns the bucket that the pickles describe. Raises RefusedError.

    Each holds pairs of a name and a tensor, or else one flattened tensor with a list of the tensors in it.
    """
    bucket = HandleBucket(notes=body.notes)
    with _refusing_malformed():
        for encoded in body.serialized_named_tensors:
            content = read_pickle(encoded, _ALLOWED_NAMES)
            named: Sequence[tuple[str, TensorHandle | None]]
            if body.load_format:
                flattened = _read_tensor(content["flattened_tensor"], body.gpu_uuid, bucket)
                named = [_read_flattened_entry(entry, flattened) for entry in content["metadata"]]
            else:
                named = [(name, _read_tensor(tensor, body.gpu_uuid, bucket)) for name, tensor in content]
            _require_distinct([name for name, _ in named])
            for name, tensor in named:
                _add_copy(bucket, name, tensor)
    return bucket


def read_vllm_handles(names: Sequence[str], ipc_handles_pickled: str) -> HandleBucket:
    """Returns the bucket of an update from vLLM's `ipc` backend. Raises RefusedError.

    For each name, the pickle holds the arguments of torch's `rebuild_cuda_tensor` by the UUID of each GPU.
    """
    bucket = HandleBucket()
    content = read_pickle(ipc_handles_pickled, _ALLOWED_NAMES)
    if isinstance(content, dict):
        raise RefusedError(PACKED_IPC_REFUSAL)
    with _refusing_malformed():
        _require_distinct(names)
        for name, by_gpu in zip(names, content, strict=True):
            if not by_gpu:
                raise RefusedError(f"{quote_for_error(name)} has no handle")
            for gpu_uuid, arguments in by_gpu.items():
                _add_copy(bucket, name, _read_tensor(PickledCall(_REBUILD_CUDA_TENSOR[0], arguments), gpu_uuid, bucket))
    return bucket


@contextlib.contextmanager
def _refusing_malformed() -> Iterator[None]:
    """Refuses a pickle whose content has another structure than the block expects."""
    try:
        yield
    except (msgspec.ValidationError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise RefusedError(f"the pickle is not a bucket of tensor handles: {first_line(error)}") from None


def _require_distinct(names: Sequence[Any]) -> None:
    if len(set(msgspec.convert(names, list[str]))) < len(names):
        raise RefusedError("the bucket names a tensor twice")


def _add_copy(bucket: HandleBucket, name: str, tensor: TensorHandle | None) -> None:
    if tensor is None or not tensor.num_bytes:
        raise RefusedError(f"{quote_for_error(name)} is empty")
    if tensor.end_bytes > tensor.storage.size_bytes:
        raise RefusedError(f"{quote_for_error(name)} reaches beyond its storage")
    copies = bucket.copies.setdefault(name, [])
    if copies and (copies[0].dtype, copies[0].shape) != (tensor.dtype, tensor.shape):
        raise RefusedError(f"the GPUs' copies of {quote_for_error(name)} differ in type or shape")
    copies.append(tensor)


def _read_tensor(call: Any, gpu_uuid: str | None, bucket: HandleBucket) -> TensorHandle | None:
    """Returns the tensor that a call would rebuild, or None if it has no memory. The bucket gets its storage."""
    storage: HostStorage | CudaStorage | None
    if call.name in _REBUILD_CUDA_TENSOR:
        _, shape, strides, offset, _, dtype, *storage_arguments = call.arguments
        storage = _read_cuda_storage(storage_arguments, gpu_uuid)
    else:
        _, typed_storage, (offset, shape, strides, _) = _arguments_of(call, _REBUILD_HOST_TENSOR)
        untyped_storage, dtype = _arguments_of(typed_storage, _REBUILD_TYPED_STORAGE)
        storage = _read_host_storage(untyped_storage)
    if storage is None:
        return None
    bucket.storages.add(storage)
    dtype_name = _read_dtype(dtype)
    offset_bytes = msgspec.convert(offset, Count) * ITEM_BYTES[dtype_name]
    return TensorHandle(storage, dtype_name, _read_dimensions(shape), _read_dimensions(strides), offset_bytes)


def _read_cuda_storage(arguments: list[Any], gpu_uuid: str | None) -> CudaStorage | None:
    gpu, memory_handle, size_bytes, offset_bytes, _, counter_file, counter_index, event_handle, waits = arguments
    if memory_handle is None or size_bytes == 0:
        return None
    fields = {
        "shared_file": counter_file.decode(),
        "counter_index": counter_index,
        "size_bytes": size_bytes,
        "gpu": gpu_uuid if gpu_uuid and isinstance(gpu, int) else gpu,
        "memory_handle": memory_handle,
        "offset_bytes": offset_bytes,
        "event_handle": event_handle or b"",
        "waits_for_event": waits,
    }
    return msgspec.convert(fields, CudaStorage)


def _read_host_storage(call: Any) -> HostStorage | None:
    if call.name == _REBUILD_EMPTY_STORAGE:
        return None
    if call.name == _REBUILD_FD_STORAGE:
        raise RefusedError(
            "only the trainer's own children can open a tensor that is shared by a file descriptor; "
            "call torch.multiprocessing.set_sharing_strategy('file_system')"
        )
    _, _, shared_file, size_bytes = _arguments_of(call, _REBUILD_NAMED_STORAGE)  # the second is a socket's path
    return msgspec.convert({"shared_file": shared_file.decode(), "size_bytes": size_bytes}, HostStorage)


def _read_flattened_entry(entry: Any, flattened: TensorHandle | None) -> tuple[str, TensorHandle]:
    """Returns one of the tensors in a flattened tensor. Its position is in elements of the flattened one."""
    fields = entry if isinstance(entry, dict) else entry.state
    name = msgspec.convert(fields["name"], str)
    dtype = _read_dtype(fields["dtype"])
    shape = _read_dimensions(fields["shape"])
    start, end = _read_dimensions((fields["start_idx"], fields["end_idx"]))
    if flattened is None or flattened.strides != (1,) or end > flattened.shape[0]:
        raise RefusedError(f"{quote_for_error(name)} does not lie within the flattened tensor")
    item_bytes = ITEM_BYTES[flattened.dtype]
    strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    tensor = TensorHandle(flattened.storage, dtype, shape, strides, flattened.offset_bytes + start * item_bytes)
    if tensor.num_bytes != (end - start) * item_bytes:
        raise RefusedError(f"the shape of {quote_for_error(name)} does not fit its part of the flattened tensor")
    return name, tensor


def _read_dtype(dtype: PickledName) -> str:
    return _DTYPES[dtype.name]


def _read_dimensions(value: Any) -> tuple[int, ...]:
    if isinstance(value, PickledCall):
        (value,) = _arguments_of(value, "torch.Size")
    dimensions: tuple[int, ...] = msgspec.convert(value, Dimensions)
    return dimensions


def _arguments_of(call: PickledCall, name: str) -> tuple[Any, ...]:
    if call.name != name:
        raise ValueError(f"{call.name} is where {name} should be")
    return call.arguments
