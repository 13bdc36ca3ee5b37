"""Cuts a rank's slice out of a quantized matrix while it is still packed, so that the rank reads no other bytes."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.models.loading.headers import MappedFiles, RawBits, as_floats
from shoal.models.quantization.tensors import QuantizedHeader, StoredGrid

Indices = NDArray[np.int64]
Selection = slice | Indices  # a slice wherever the indices are consecutive, since that needs no gather


class PackedGrid(NamedTuple):
    """The items of a `StoredGrid` that a slice needs."""

    grid: StoredGrid
    items: RawBits  # contiguous, with its axes in the stored order
    rows: Selection  # which of the items' values are wanted, along the outputs
    columns: Selection  # and along the inputs


class PackedSlice(NamedTuple):
    """A slice of one quantized matrix, in host memory and packed as it was published."""

    header: QuantizedHeader
    codes: PackedGrid
    scales: PackedGrid
    zeros: PackedGrid | None
    tensor_scale: float

    def arrays(self) -> list[np.ndarray]:
        """Returns all that was read from the files, for hashing."""
        items = [packed.items for packed in (self.codes, self.scales, self.zeros) if packed]
        return [*items, np.array([self.tensor_scale])]


def cut_matrix(
    files: MappedFiles,
    header: QuantizedHeader,
    stack_index: tuple[int, ...],
    outputs: Indices,
    inputs: range,
    group: int | None = None,
) -> PackedSlice:
    """Returns those `outputs` and `inputs` of the matrix at `stack_index`, which is () if `header` is no stack.

    The slice has a scale for each `group` inputs, and its inputs are in `input_order`. Without a `group`, its inputs
    stay in their own order, and its groups are as small as that makes necessary.
    """
    stored = header.stored
    group_size = header.quant_form.group_size
    columns = np.arange(inputs.start, inputs.stop)
    if stored.input_groups and not group:
        groups = files.raw_bits(stored.input_groups)[columns].astype(np.int64)
    else:
        groups = columns[:: group or math.gcd(group_size, inputs.start, len(inputs))] // group_size
    if stored.input_groups and group:
        columns = input_order(files, header)[columns]

    def cut(grid: StoredGrid, wanted_columns: Indices) -> PackedGrid:
        return _cut_grid(files, header, grid, stack_index, outputs, wanted_columns)

    zeros = cut(stored.zeros, groups) if stored.zeros else None
    tensor_scale = _read_tensor_scale(files, header, stack_index)
    return PackedSlice(header, cut(stored.codes, columns), cut(stored.scales, groups), zeros, tensor_scale)


def input_order(files: MappedFiles, header: QuantizedHeader) -> Indices:
    """Returns the order of the inputs that makes each group a run of neighbours."""
    if not header.stored.input_groups:
        return np.arange(header.matrix_shape[1])
    return np.argsort(files.raw_bits(header.stored.input_groups), kind="stable")


def _cut_grid(
    files: MappedFiles,
    header: QuantizedHeader,
    grid: StoredGrid,
    stack_index: tuple[int, ...],
    outputs: Indices,
    columns: Indices,
) -> PackedGrid:
    """Takes from one matrix's items those that hold the values for the `outputs`, in the grid's `columns`."""
    item_rows, value_rows = _locate(outputs // grid.block[0], grid.packing[0])
    item_columns, value_columns = _locate(columns, grid.packing[1])
    first, second = (item_columns, item_rows) if grid.inputs_first else (item_rows, item_columns)
    rows = range(first.start, first.stop) if isinstance(first, slice) else range(first[0], first[-1] + 1)
    if grid.header.numel == 1:  # it serves every matrix of the stack
        stack_index = (0,) * len(stack_index)
    needed = [*(range(index, index + 1) for index in stack_index), rows]
    items = files.raw_bits(header.grid_header(grid), needed)[stack_index]
    # Where the second axis is a slice it is applied at once, so that a gather along the first copies no more than that.
    items = items[first, second] if isinstance(second, slice) else items[first].take(second, 1)
    return PackedGrid(grid, np.ascontiguousarray(items), value_rows, value_columns)


def _locate(wanted: Indices, values_per_item: int) -> tuple[Selection, Selection]:
    """Returns the items that hold the `wanted` values along one axis, and the places of those among their values."""
    if _is_consecutive(wanted):
        first_item, skipped = divmod(int(wanted[0]), values_per_item)
        return slice(first_item, int(wanted[-1]) // values_per_item + 1), slice(skipped, skipped + len(wanted))
    items, item_places = np.unique(wanted // values_per_item, return_inverse=True)
    places = item_places * values_per_item + wanted % values_per_item
    return (slice(int(items[0]), int(items[-1]) + 1) if _is_consecutive(items) else items), places


def _is_consecutive(indices: Indices) -> bool:
    return len(indices) > 0 and bool((indices[1:] == indices[:-1] + 1).all())


def _read_tensor_scale(files: MappedFiles, header: QuantizedHeader, stack_index: tuple[int, ...]) -> float:
    """Returns the factor for the whole of one matrix, which is 1 if it has none."""
    stored = header.stored
    if not stored.tensor_scale:
        return 1.0
    values = as_floats(files.raw_bits(stored.tensor_scale).ravel(), stored.tensor_scale.dtype)
    value = float(np.resize(values, header.shape[:-2])[stack_index])
    return 1 / value if stored.inverts_tensor_scale else value
