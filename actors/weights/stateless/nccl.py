"""A NCCL communicator that is made from a unique id, as vLLM makes its own. torch offers no such way to make one."""

import ctypes

import torch
from torch import Tensor

UNIQUE_ID_BYTES = 128

# From nccl.h:
_UINT8 = 1
_FLOAT32 = 7
_SUM = 0


class _NcclUniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * UNIQUE_ID_BYTES),)


class NcclCommunicator:
    """One rank of a NCCL communicator, on the current GPU. Its methods raise RuntimeError if NCCL fails."""

    def __init__(self, unique_id: bytes, rank: int, world_size: int) -> None:
        """Joins the communicator, and blocks until all its ranks have."""
        self.device = torch.device("cuda", torch.cuda.current_device())
        number = torch.zeros(1, device=self.device)  # this also makes the CUDA context, which NCCL needs
        self._library = _load_library()
        self._handle = ctypes.c_void_p()
        identifier = _NcclUniqueId.from_buffer_copy(unique_id)
        self._check(self._library.ncclCommInitRank(ctypes.byref(self._handle), world_size, identifier, rank))
        # Each of vLLM's ranks begins by summing one number, and waits for all the others to do so.
        address = number.data_ptr()
        stream = torch.cuda.current_stream(self.device)
        self._check(self._library.ncclAllReduce(address, address, 1, _FLOAT32, _SUM, self._handle, stream.cuda_stream))
        stream.synchronize()

    def broadcast(self, tensor: Tensor, src: int) -> None:
        """Queues a broadcast on the current stream. NCCL moves only bytes, so the ranks' dtypes may differ."""
        address = tensor.data_ptr()
        with torch.cuda.device(self.device):  # a new thread has no current context
            stream = torch.cuda.current_stream().cuda_stream
            self._check(self._library.ncclBroadcast(address, address, tensor.nbytes, _UINT8, src, self._handle, stream))

    def _check(self, result: int) -> None:
        if result:
            raise RuntimeError(f"NCCL failed: {self._library.ncclGetErrorString(result).decode()}")


def _load_library() -> ctypes.CDLL:
    """Returns the NCCL library that torch has loaded, with the types of the functions that are used here."""
    library = ctypes.CDLL("libnccl.so.2")
    pointer = ctypes.c_void_p
    integer = ctypes.c_int
    library.ncclCommInitRank.argtypes = [ctypes.POINTER(pointer), integer, _NcclUniqueId, integer]
    # The arguments: source, destination, count, type, operation or root, communicator, stream.
    for collective in (library.ncclAllReduce, library.ncclBroadcast):
        collective.argtypes = [pointer, pointer, ctypes.c_size_t, integer, integer, pointer, pointer]
    library.ncclGetErrorString.argtypes = [integer]
    library.ncclGetErrorString.restype = ctypes.c_char_p
    return library
