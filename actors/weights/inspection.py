"""Inspects the weights that a model serves. They are read from the store, which each rank checks as it loads."""

import functools
import hashlib
import math
from typing import Any

import numpy as np

from shoal.actors.weights.coordinator import WeightCoordinator
from shoal.actors.weights.staging import TensorHeaders
from shoal.api.errors import quote_for_error
from shoal.api.protocol.weight_buckets import compute_checksum
from shoal.configs.errors import FleetError, RefusedError
from shoal.models.loading.headers import MappedFiles, TensorHeader, as_floats
from shoal.models.loading.names import list_weight_targets
from shoal.models.loading.normalization import normalize_name, rename
from shoal.models.quantization.schemes import merge_quantized_headers
from shoal.models.quantization.slicing import cut_matrix
from shoal.models.quantization.tensors import Floats, QuantizedHeader

MAX_PEEK_ELEMENTS = 2**22


class WeightInspector:
    """Answers /get_weights_by_name and /weights_checker for one model."""

    def __init__(self, coordinator: WeightCoordinator) -> None:
        self._coordinator = coordinator
        self._weight_store = coordinator.weight_store
        self._snapshot: dict[str, str] | None = None
        self._tensors_at_reset: TensorHeaders = {}

    async def peek(self, name: str, rows: int) -> Any:
        """Returns the first rows of a tensor, as nested lists of floats."""
        model_config = await self._coordinator.import_checkpoint()
        target = list_weight_targets(model_config).get(rename(normalize_name(name), model_config.spec.names.renames))
        tensors = await self._tensors()
        if not target:
            raise RefusedError(f"the model has no tensor {quote_for_error(name)}")
        if target.rows:
            raise RefusedError(f"the checkpoint holds that tensor within {target.parts[0]}; ask for that")
        if target.is_transposed:
            raise RefusedError(f"the checkpoint holds that tensor expert by expert; ask for {target.parts[0]}")
        count = min(rows, target.shape[0]) * math.prod(target.shape[1:])
        if count > MAX_PEEK_ELEMENTS:
            raise RefusedError(f"that would be more than {MAX_PEEK_ELEMENTS} numbers; lower truncate_size")

        read = functools.partial(_read_rows, [tensors[part] for part in target.parts], count, target.shape)
        return await self._weight_store.read_tensors(self._weight_store.state.current, read)

    async def check(self, action: str) -> dict[str, Any]:
        """Carries out an action of /weights_checker: `checksum`, `snapshot`, `reset_tensors` or `compare`.

        `reset_tensors` changes no weights. It only makes `compare` fail until every tensor has been sent again.
        """
        tensors = await self._tensors()
        if action == "reset_tensors":
            self._tensors_at_reset = tensors
            return {"message": "Each tensor must now be sent again."}
        compute = functools.partial(_compute_checksums, tensors)
        checksums = await self._weight_store.read_tensors(self._weight_store.state.current, compute)
        if action == "checksum":
            whole = hashlib.sha256(repr(sorted(checksums.items())).encode()).hexdigest()
            return {"message": "Success.", "ranks": [{"checksums": checksums}], "per_engine_checksum": whole}
        if action == "snapshot":
            self._snapshot = checksums
            self._tensors_at_reset = {}
        elif self._snapshot is None:
            raise RefusedError("there is no snapshot to compare with")
        elif unsent := [name for name, header in self._tensors_at_reset.items() if tensors[name] == header]:
            raise RefusedError(f"{len(unsent)} tensors have not been sent since the reset, such as {min(unsent)}")
        elif changed := [name for name in checksums if checksums[name] != self._snapshot[name]]:
            raise RefusedError(f"{len(changed)} tensors differ from the snapshot, such as {min(changed)}")
        return {"message": "Success."}

    async def _tensors(self) -> TensorHeaders:
        model_config = await self._coordinator.import_checkpoint()
        tensors = self._weight_store.tensors(self._weight_store.state.current)
        if not tensors:
            cause = self._weight_store.current_damage or "their checkpoint has been written over"
            raise FleetError(f"the weights cannot be read: {cause}")
        return await self._weight_store.run_in_thread(
            merge_quantized_headers, model_config.quantization_config, tensors
        )


def leading_floats(files: MappedFiles, header: TensorHeader, count: int) -> Floats:
    """Returns the first `count` numbers of a tensor, dequantized if need be."""
    if not isinstance(header, QuantizedHeader):
        return as_floats(files.raw_bits(header).ravel()[:count], header.dtype)
    from shoal.models.quantization.unpacking import dequantize_slice  # here, since it imports torch

    outputs, inputs = header.matrix_shape
    pieces = [np.empty(0, np.float32)]
    for _, stack_index in zip(range(0, count, outputs * inputs), np.ndindex(header.shape[:-2]), strict=False):
        packed = cut_matrix(files, header, stack_index, np.arange(outputs), range(inputs))
        pieces.append(dequantize_slice(packed).numpy().ravel())
    return np.concatenate(pieces)[:count]


def _read_rows(parts: list[TensorHeader], count: int, shape: tuple[int, ...], files: MappedFiles) -> Any:
    """Returns the first `count` numbers of the tensor that has those parts and that shape, as nested lists."""
    numbers = np.empty(0, np.float32)
    for header in parts:
        if len(numbers) < count:
            numbers = np.append(numbers, leading_floats(files, header, count - len(numbers)))
    return numbers.reshape(-1, *shape[1:]).tolist()


def _compute_checksums(tensors: TensorHeaders, files: MappedFiles) -> dict[str, str]:
    """Returns a checksum of each tensor's values as float32, whatever type they are stored in."""
    return {
        name: compute_checksum(leading_floats(files, header, header.numel).view(np.uint32))
        for name, header in tensors.items()
    }
