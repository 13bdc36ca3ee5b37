"""Reads the two pickles of a stateless group as plain data. Nothing that they name is imported or called."""

import base64
import math
from typing import Any

from shoal.actors.weights.errors import TrainerGroupLostError
from shoal.actors.weights.handles.unpickler import PickledCall, PickledName, read_pickle
from shoal.actors.weights.receiver import IncomingTensor, parse_dtype
from shoal.actors.weights.stateless.nccl import UNIQUE_ID_BYTES
from shoal.configs.errors import RefusedError


class _AnyName:
    """Lets a pickle name anything, since only its structure is read, and vLLM's classes move between its modules."""

    def __contains__(self, name: object) -> bool:
        return True


def read_unique_id(pickled: bytes) -> bytes:
    """Returns the bytes of the pickled ctypes structure that holds NCCL's unique id."""
    match _read(pickled):
        case PickledCall(arguments=(_, (_, bytes(unique_id)))) if len(unique_id) == UNIQUE_ID_BYTES:
            return unique_id
    raise TrainerGroupLostError("the trainer's store holds no NCCL unique id")


def read_layer_listing(pickled: bytes) -> list[list[IncomingTensor]]:
    """Returns a layer's tensors, grouped by dtype, from prime-rl's pickle of `{dtype: [(name, shape, elements)]}`."""
    listing = _read(pickled)
    if not (isinstance(listing, dict) and all(isinstance(entries, list) for entries in listing.values())):
        raise TrainerGroupLostError("the trainer did not broadcast a list of tensors")
    return [[_read_listed_tensor(dtype, entry) for entry in entries] for dtype, entries in listing.items()]


def _read_listed_tensor(dtype: object, entry: object) -> IncomingTensor:
    match dtype, entry:
        case PickledName(dtype_name), (str(name), PickledCall(arguments=(tuple(shape),)), num_elements):
            if all(type(size) is int and size >= 0 for size in shape) and math.prod(shape) == num_elements:
                return IncomingTensor(name, parse_dtype(dtype_name), shape)
    raise TrainerGroupLostError("an entry in the trainer's list of tensors is not a name, a shape and a count")


def _read(pickled: bytes) -> Any:
    try:
        return read_pickle(base64.b64encode(pickled).decode(), _AnyName())
    except RefusedError:
        raise TrainerGroupLostError("the trainer sent a pickle that is not plain data") from None
