"""Unpacks a slice of a published matrix to its codes and scales, or to its weights, with torch on any device."""

import torch
from torch import Tensor

from shoal.kernels.interface.dense import QuantizedWeight
from shoal.kernels.reference.rounding import dequantize_weight
from shoal.models.loading.headers import FLOAT_TYPES
from shoal.models.loading.pinned import to_device
from shoal.models.quantization.slicing import PackedGrid, PackedSlice, Selection

CPU = torch.device("cpu")

_SIGNED_TYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32}  # by their bytes
_INTERLEAVED_FIELDS = (0, 4, 1, 5, 2, 6, 3, 7)  # where each of eight outputs is in one of AWQ's words


def unpack_weight(packed: PackedSlice, device: torch.device) -> QuantizedWeight:
    """Moves the packed bytes to `device`, and returns their exact codes and scales, each contiguous."""
    stored = packed.header.stored
    codes = _unpack_integers(packed.codes, device)
    if stored.codes.header.dtype == "I8" and packed.header.quant_form.kind != "fp4":
        codes = codes ^ 128  # which adds 128 to a signed byte
    scales = _unpack_scales(packed.scales, device)
    if packed.zeros:
        max_code = 2 ** _field_bits(packed.codes) - 1
        zeros = (_unpack_integers(packed.zeros, device) + stored.zero_offset) & max_code
    else:
        zeros = torch.full_like(scales, stored.zero_offset, dtype=torch.uint8)
    return QuantizedWeight(codes, scales, zeros, scales.new_full((len(scales),), packed.tensor_scale))


def fold_output_scales(weight: QuantizedWeight) -> QuantizedWeight:
    """Returns the weight with its output scales multiplied into its other scales."""
    scales = weight.scales * weight.output_scales[:, None]
    return weight._replace(scales=scales, output_scales=torch.ones_like(weight.output_scales))


def dequantize_slice(packed: PackedSlice, device: torch.device = CPU) -> Tensor:
    """Returns the slice's weights on `device` in float32: [outputs, inputs], or the reverse if its header is so."""
    matrix = dequantize_weight(packed.header.quant_form.kind, unpack_weight(packed, device))
    return matrix.T if packed.header.is_transposed else matrix


def _upload(packed: PackedGrid, device: torch.device) -> Tensor:
    """Returns the items on `device` as signed integers, with the outputs first. It may share the file's memory."""
    items = to_device(torch.from_numpy(packed.items.view(f"<i{packed.items.itemsize}")), device)
    if not packed.grid.inputs_first:
        return items
    # Transposing whole words moves up to eight codes at once. `contiguous` would keep the strides of a single row.
    return items.new_empty(items.shape[::-1]).copy_(items.T)


def _field_bits(packed: PackedGrid) -> int:
    """Returns the bits of one value."""
    return 8 * packed.items.itemsize // max(packed.grid.packing)


def _unpack_integers(packed: PackedGrid, device: torch.device) -> Tensor:
    """Returns the wanted codes or zero points as uint8 [outputs, columns]."""
    items = _upload(packed, device)
    bits = _field_bits(packed)
    if packed.grid.packing[0] > 1:
        values = _split_into_rows(items, bits, packed.grid.interleaved)
    else:
        values = _split_into_columns(items.view(torch.uint8), bits)
    return _select(values, packed.rows, packed.columns)


def _split_into_rows(words: Tensor, bits: int, interleaved: bool) -> Tensor:
    """Gives each field of int32 `words` [rows, columns] a row of its own: uint8 [rows * fields, columns]."""
    fields = _INTERLEAVED_FIELDS if interleaved else range(32 // bits)
    values = words.new_empty((len(words), len(fields), words.shape[1]), dtype=torch.uint8)
    shifted = torch.empty_like(words)
    for row, field in enumerate(fields):
        torch.bitwise_right_shift(words, field * bits, out=shifted)
        values[:, row] = shifted  # the conversion keeps the lowest byte
    return values.bitwise_and_(2**bits - 1).flatten(0, 1)


def _split_into_columns(packed_bytes: Tensor, bits: int) -> Tensor:
    """Gives each field of uint8 `packed_bytes` [rows, columns] a byte of its own: uint8 [rows, columns * fields]."""
    fields = 8 // bits
    if fields == 1:
        return packed_bytes
    # Each byte is widened to one byte for each field, and shifted copies of it put a field at the bottom of each.
    wide = packed_bytes.to(_SIGNED_TYPES[fields])
    for _ in range(fields - 1):
        wide |= wide << (8 - bits)
    return wide.view(torch.uint8).bitwise_and_(2**bits - 1)


def _unpack_scales(packed: PackedGrid, device: torch.device) -> Tensor:
    """Returns the wanted scales as float32 [outputs, groups]. Those that are neither floats nor E4M3 are E8M0."""
    items = _upload(packed, device)
    dtype = packed.grid.header.dtype
    if dtype in FLOAT_TYPES:
        scales = items.view(getattr(torch, FLOAT_TYPES[dtype])).float()
    elif dtype == "F8_E4M3":
        scales = items.view(torch.float8_e4m3fn).float()
    else:
        # An E8M0 byte is a float32's exponent, except that 0 stands for the subnormal 2 ** -127.
        scales = (items.view(torch.uint8).int() << 23).clamp_(min=1 << 22).view(torch.float32)
    return _select(scales, packed.rows, packed.columns)


def _select(values: Tensor, rows: Selection, columns: Selection) -> Tensor:
    """Returns those `rows` and `columns` of `values`, contiguous."""
    if isinstance(columns, slice):
        values = values[:, columns]
    else:
        values = values.gather(1, torch.from_numpy(columns).to(values.device).expand(len(values), -1))
    if isinstance(rows, slice):
        return values[rows].contiguous()
    return values.index_select(0, torch.from_numpy(rows).to(values.device))
