"""Opens a trainer's storages on this node, and writes their tensors to a bucket file."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from shoal.actors.storage.files import create_file
from shoal.actors.weights.handles.bucket import CudaStorage, HostStorage, SharedStorage, TensorHandle, shared_path
from shoal.api.errors import quote_for_error
from shoal.api.protocol.weight_buckets import BUCKET_METADATA_KEY
from shoal.configs.errors import RefusedError, make_fleet_error
from shoal.models.loading.headers import ITEM_BYTES, encode_header

_HOST_STORAGE_HEADER_BYTES = 64  # torch keeps a shared storage's reference count there
_COPY_BYTES = 64 << 20  # the most that leaves a GPU at once


class HandleReader:
    """Copies tensors out of a trainer's memory. After any error but a ShoalError, CUDA may be unusable."""

    def __init__(self) -> None:
        self._pinned_buffer: Tensor | None = None

    def write_bucket(
        self, tensors: Mapping[str, TensorHandle], storages: Collection[SharedStorage], notes: str | None, path: Path
    ) -> None:
        """Writes the tensors to a safetensors file, and releases all the `storages`, among which are theirs."""
        entries = {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}
        header = encode_header(entries, {BUCKET_METADATA_KEY: notes} if notes else None)
        opened: dict[SharedStorage, Tensor] = {}  # torch releases each when its tensor is freed
        try:
            with create_file(path, len(header) + sum(tensor.num_bytes for tensor in tensors.values())) as file:
                file.write(header)
                for tensor in tensors.values():
                    if tensor.storage not in opened:
                        opened[tensor.storage] = _open_storage(tensor.storage)
                    file.writelines(self._host_chunks(_bytes_of(tensor, opened[tensor.storage])))
        except OSError as error:
            raise make_fleet_error(f"the bucket could not be stored: {error}", error) from None
        finally:
            self.release([storage for storage in storages if storage not in opened])
            opened.clear()

    def release(self, storages: Collection[SharedStorage]) -> None:
        """Tells the trainer that these storages will not be read, so that it can free them."""
        for storage in storages:
            if isinstance(storage, CudaStorage):
                torch.UntypedStorage._release_ipc_counter_cuda(storage.shared_file.encode(), storage.counter_index)
            else:
                with contextlib.suppress(RefusedError):
                    _open_host_storage(storage)

    def _host_chunks(self, data: Tensor) -> Iterator[memoryview]:
        """Yields a tensor's bytes in host memory. Each part is valid until the next is asked for."""
        if not data.is_cuda:
            yield data.numpy().data
            return
        with torch.cuda.device(data.device):  # or pinning would make a context on the first GPU
            if self._pinned_buffer is None:
                self._pinned_buffer = torch.empty(_COPY_BYTES, dtype=torch.uint8, pin_memory=True)
            for part in data.split(_COPY_BYTES):
                yield self._pinned_buffer[: len(part)].copy_(part).numpy().data


def _bytes_of(tensor: TensorHandle, storage: Tensor) -> Tensor:
    """Returns a tensor's bytes in row-major order. They are never viewed as its dtype, since they may be unaligned."""
    item_bytes = ITEM_BYTES[tensor.dtype]
    strides = [stride * item_bytes for stride in tensor.strides]
    return storage.as_strided((*tensor.shape, item_bytes), (*strides, 1), tensor.offset_bytes).contiguous().view(-1)


def _open_storage(storage: SharedStorage) -> Tensor:
    """Returns a storage's bytes, as a tensor."""
    opened = _open_cuda_storage(storage) if isinstance(storage, CudaStorage) else _open_host_storage(storage)
    return torch.empty(0, dtype=torch.uint8, device=opened.device).set_(opened)


def _open_host_storage(storage: HostStorage) -> torch.UntypedStorage:
    """Maps shared memory, and takes over the reference that the trainer added when it pickled the handle."""
    path = shared_path(storage)
    if not path.is_file() or path.stat().st_size != _HOST_STORAGE_HEADER_BYTES + storage.size_bytes:
        raise RefusedError(f"there is no shared memory {storage.shared_file} of {storage.size_bytes} bytes")
    # With no manager's socket, torch starts a manager for this process.
    opened = torch.UntypedStorage._new_shared_filename_cpu(b"", storage.shared_file.encode(), storage.size_bytes)
    opened._shared_decref()
    return opened


def _open_cuda_storage(storage: CudaStorage) -> torch.UntypedStorage:
    index = _find_gpu(storage.gpu)
    with torch.cuda.device(index):
        opened: torch.UntypedStorage = torch.UntypedStorage._new_shared_cuda(
            index,
            storage.memory_handle,
            storage.size_bytes,
            storage.offset_bytes,
            storage.shared_file.encode(),
            storage.counter_index,
            storage.event_handle,
            storage.waits_for_event,
        )
    return opened


def _find_gpu(gpu: int | str) -> int:
    """Returns this process's index for the GPU with that index or UUID. Looking it up initializes CUDA."""
    for index in range(torch.cuda.device_count()):
        if gpu in (index, str(torch.cuda.get_device_properties(index).uuid)):
            return index
    raise RefusedError(f"the fleet sees no GPU {quote_for_error(str(gpu))} on the trainer's node")
