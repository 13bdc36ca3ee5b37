"""The layouts in which published checkpoints store a quantized matrix.

Each public function checks one module's tensors and returns a `QuantizedHeader`, which unpacks them on demand.
"""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from shoal.configs.errors import StartupError
from shoal.kernels.interface.quantization import MIN_GROUP_SIZE, QuantKind
from shoal.models.loading.headers import FLOAT_TYPES, MappedFiles, TensorHeader, as_floats
from shoal.models.quantization.tensors import FP8_VALUES, CheckpointQuant, Floats, QuantizedHeader, QuantizedMatrix

Bytes = NDArray[np.uint8]
StackIndex = tuple[int, ...]

FP8 = "F8_E4M3"

_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight outputs is in its word


class ModuleTensors:
    """The tensors of one module, whose names share a prefix. `used` lists those that have been asked for."""

    def __init__(self, headers: Mapping[str, TensorHeader], prefix: str) -> None:
        self.prefix = prefix
        self._headers = headers
        self.used = list[str]()

    def has(self, suffix: str) -> bool:
        """Returns whether the checkpoint has the tensor `prefix + suffix`."""
        return self.prefix + suffix in self._headers

    def get(self, suffix: str, *dtypes: str, shape: tuple[int, ...] | None = None) -> TensorHeader:
        """Returns a tensor's header. Raises StartupError if it is missing, or lacks any given type or shape."""
        name = self.prefix + suffix
        header = self._headers.get(name)
        if not header:
            raise StartupError(f"the checkpoint has no tensor {name}, which its quantization calls for")
        if dtypes and header.dtype not in dtypes:
            raise StartupError(
                f"{name} has type {header.dtype}, where its quantization calls for {' or '.join(dtypes)}"
            )
        if shape not in (None, header.shape):
            raise StartupError(
                f"{name} has shape {list(header.shape)}, but its quantization implies {list(shape or ())}"
            )
        self.used.append(name)
        return header

    def quantized_header(
        self,
        shape: tuple[int, ...],
        form: CheckpointQuant,
        unpack: Callable[[MappedFiles, StackIndex], QuantizedMatrix],
        transposed: bool = False,
    ) -> QuantizedHeader:
        """Returns one header that stands for all the tensors used so far."""
        if form.group_size % MIN_GROUP_SIZE:
            raise StartupError(
                f"{self.used[0]} has groups of {form.group_size}; they must be multiples of {MIN_GROUP_SIZE}"
            )
        file = self._headers[self.used[0]].file
        return QuantizedHeader(
            file,
            "packed",
            shape,
            0,
            quant_form=form,
            stored_names=tuple(self.used),
            unpack=unpack,
            is_transposed=transposed,
        )


def gptq(module: ModuleTensors, bits: int, group_size: int, shifted: bool) -> QuantizedHeader:
    """Reads GPTQ's layout, whose 32-bit words run along the inputs.

    Its first version stores each zero point less one, which `shifted` undoes.
    """
    weight = module.get("qweight", "I32")
    words, outputs = weight.shape
    inputs = words * 32 // bits
    group = min(group_size, inputs) if group_size > 0 else inputs
    num_groups = math.ceil(inputs / group)
    scales = module.get("scales", *FLOAT_TYPES, shape=(num_groups, outputs))
    zeros = module.get("qzeros", "I32", shape=(num_groups, outputs * bits // 32))
    groups, order = _input_groups(module, "g_idx", inputs, group)

    def unpack(files: MappedFiles, _: StackIndex) -> QuantizedMatrix:
        zero_points = (_unpack_bits(files.raw_bits(zeros), bits) + np.uint8(shifted)) & np.uint8(2**bits - 1)
        return QuantizedMatrix(
            _kind(bits),
            _unpack_bits(files.raw_bits(weight).T, bits),
            _read_scales(files, scales).T,
            zero_points.T,
            groups(),
        )

    return module.quantized_header((outputs, inputs), CheckpointQuant(_kind(bits), group, order), unpack)


def awq(module: ModuleTensors, group_size: int) -> QuantizedHeader:
    """Reads AWQ's layout, whose 32-bit words run along the outputs."""
    weight = module.get("qweight", "I32")
    inputs, words = weight.shape
    group = min(group_size, inputs) if group_size > 0 else inputs
    scales = module.get("scales", *FLOAT_TYPES, shape=(math.ceil(inputs / group), 8 * words))
    zeros = module.get("qzeros", "I32", shape=(scales.shape[0], words))

    def unpack(files: MappedFiles, _: StackIndex) -> QuantizedMatrix:
        codes, zero_points = (
            _unpack_bits(files.raw_bits(header), 4).reshape(-1, words, 8)[:, :, _AWQ_NIBBLES].reshape(-1, 8 * words).T
            for header in (weight, zeros)
        )
        return QuantizedMatrix("int4", codes, _read_scales(files, scales).T, zero_points, np.arange(inputs) // group)

    return module.quantized_header((8 * words, inputs), CheckpointQuant("int4", group), unpack)


def pack_quantized(module: ModuleTensors) -> QuantizedHeader:
    """Reads compressed-tensors' `pack-quantized`: words along the inputs, of signed levels plus half their range."""
    weight = module.get("weight_packed", "I32")
    shape = module.get("weight_shape", "I64", "I32", shape=(2,))
    outputs, inputs = map(int, MappedFiles().raw_bits(shape))
    bits = weight.shape[1] * 32 / inputs
    if bits not in (2, 4, 8) or weight.shape[0] != outputs:
        raise StartupError(f"{module.used[0]} has {bits:.2g} bits for a weight; 2, 4 and 8 are supported")
    num_bits = int(bits)
    scales = module.get("weight_scale", *FLOAT_TYPES)
    zeros = module.get("weight_zero_point", "I32", "I8") if module.has("weight_zero_point") else None
    block = _block_shape(module, (outputs, inputs), scales, ())
    groups, order = _input_groups(module, "weight_g_idx", inputs, block[1])

    def unpack(files: MappedFiles, _: StackIndex) -> QuantizedMatrix:
        row_scales = _expand_rows(_read_scales(files, scales), outputs, block)
        zero_points = np.full(row_scales.shape, 2 ** (num_bits - 1), np.uint8)
        if zeros and zeros.dtype == "I32":
            zero_points = _unpack_bits(files.raw_bits(zeros).T, num_bits).T[:outputs]
        elif zeros:
            zero_points += _expand_rows(files.raw_bits(zeros), outputs, block)
        return QuantizedMatrix(
            _kind(num_bits), _unpack_bits(files.raw_bits(weight), num_bits), row_scales, zero_points, groups()
        )

    return module.quantized_header((outputs, inputs), CheckpointQuant(_kind(num_bits), block[1], order), unpack)


def int8_or_fp8(module: ModuleTensors, blocks: Sequence[Sequence[int]]) -> QuantizedHeader:
    """Reads int8 or fp8, with a scale for the tensor, for each output or group, or for each of one of the `blocks`."""
    weight = module.get("", "I8", FP8)
    scales = module.get("_scale_inv" if module.has("_scale_inv") else "_scale", *FLOAT_TYPES, "U8", "F8_E8M0")
    zeros = module.get("_zero_point") if module.has("_zero_point") else None
    outputs, inputs = weight.shape[-2:]
    stacked = len(weight.shape) > 2
    block = _block_shape(module, (outputs, inputs), scales, blocks, stacked)
    kind: QuantKind = "fp8" if weight.dtype == FP8 else "int8"

    def unpack(files: MappedFiles, stack_index: StackIndex) -> QuantizedMatrix:
        row_scales = _expand_rows(_read_scales(files, scales)[stack_index], outputs, block)
        codes = files.raw_bits(weight)[stack_index]
        zero_points = np.full(row_scales.shape, 128 if kind == "int8" else 0, np.uint8)
        if zeros and zeros.dtype == "I8":
            zero_points += _expand_rows(files.raw_bits(zeros)[stack_index], outputs, block)
        if kind == "int8":
            codes = codes ^ np.uint8(128)
        return QuantizedMatrix(kind, codes, row_scales, zero_points, np.arange(inputs) // block[1])

    return module.quantized_header(weight.shape, CheckpointQuant(kind, block[1]), unpack)


def fp4(
    module: ModuleTensors, codes: str, scales: str, times: str = "", over: str = "", transposed: bool = False
) -> QuantizedHeader:
    """Reads E2M1 codes, with the earlier input in the low nibble.

    The arguments are suffixes of tensor names. The scales are multiplied by the tensor `times`, or divided by the
    tensor `over`, which has one number for each matrix.
    """
    weight = module.get(codes, "U8")
    scale_header = module.get(scales, FP8, "U8", "F8_E8M0")
    global_scale = module.get(times or over, *FLOAT_TYPES) if times or over else None
    *stack, outputs, num_groups = scale_header.shape
    if weight.shape[: len(stack) + 1] != scale_header.shape[:-1] or 2 * weight.numel % scale_header.numel:
        raise StartupError(
            f"{module.used[1]} has shape {list(scale_header.shape)}, which does not fit {list(weight.shape)}"
        )
    if global_scale and global_scale.numel not in (1, math.prod(stack)):
        raise StartupError(
            f"{module.used[2]} has {global_scale.numel} numbers, where there must be one for each matrix"
        )
    group = 2 * weight.numel // scale_header.numel
    inputs = num_groups * group

    def unpack(files: MappedFiles, stack_index: StackIndex) -> QuantizedMatrix:
        factor = np.resize(_read_scales(files, global_scale), stack)[stack_index].item() if global_scale else 1.0
        group_scales = _read_scales(files, scale_header, stack_index) * np.float32(
            (1 / factor if over else factor) / 2
        )  # a level is doubled
        split = _unpack_bits(files.raw_bits(weight)[stack_index].reshape(outputs, -1), 4)
        return QuantizedMatrix(
            "fp4", split, group_scales, np.zeros(group_scales.shape, np.uint8), np.arange(inputs) // group
        )

    shape = (*stack, inputs, outputs) if transposed else (*stack, outputs, inputs)
    return module.quantized_header(shape, CheckpointQuant("fp4", group), unpack, transposed)


def _kind(bits: int) -> QuantKind:
    return "int8" if bits > 4 else "int4"


def _unpack_bits(words: NDArray[np.unsignedinteger], bits: int) -> Bytes:
    """Returns each row's fields of that many bits, the lowest first."""
    whole = np.ascontiguousarray(words).view(np.uint8)
    return np.stack([whole >> shift & (2**bits - 1) for shift in range(0, 8, bits)], -1).reshape(len(whole), -1)


def _read_scales(files: MappedFiles, header: TensorHeader, stack_index: StackIndex = ()) -> Floats:
    """Returns stored scales as float32. Those that are neither floats nor E4M3 are E8M0 exponents."""
    bits = files.raw_bits(header)[stack_index]
    if header.dtype in FLOAT_TYPES:
        return as_floats(np.asarray(bits), header.dtype)
    scales: Floats = FP8_VALUES[bits] if header.dtype == FP8 else np.ldexp(np.float32(1), bits.astype(np.int32) - 127)
    return scales


def _block_shape(
    module: ModuleTensors,
    shape: tuple[int, int],
    scales: TensorHeader,
    named: Sequence[Sequence[int]],
    stacked: bool = False,
) -> tuple[int, int]:
    """Returns how many outputs and inputs share a scale. A block that the config names need not divide the matrix."""
    counts = (*scales.shape[stacked:], 1, 1)[:2]
    exact = [size // count if size % count == 0 else 0 for size, count in zip(shape, counts, strict=True)]
    for rows, columns in (*named, exact):
        if rows and columns and (math.ceil(shape[0] / rows), math.ceil(shape[1] / columns)) == counts:
            return rows, min(columns, shape[1])
    raise StartupError(
        f"the scales of {module.used[0]} have shape {list(scales.shape)}, which does not fit {list(shape)}"
    )


def _expand_rows(values: np.ndarray, outputs: int, block: tuple[int, int]) -> np.ndarray:
    """Repeats each block's row of values, so that every output has one."""
    return np.reshape(values, (math.ceil(outputs / block[0]), -1))[np.arange(outputs) // block[0]]


def _input_groups(
    module: ModuleTensors, suffix: str, inputs: int, group: int
) -> tuple[Callable[[], NDArray[np.int64]], str]:
    """Returns a function that reads each input's group, and `CheckpointQuant.order_hash`."""
    header = module.get(suffix, "I32", shape=(inputs,)) if module.has(suffix) else None

    def read() -> NDArray[np.int64]:
        given = MappedFiles().raw_bits(header).view(np.int32).astype(np.int64) if header else None
        return np.arange(inputs) // group if given is None or (given == -1).all() else given

    if not header:
        return read, ""
    groups = read()
    plain = np.arange(inputs) // group
    if np.array_equal(groups, plain):
        return read, ""
    if not np.array_equal(np.sort(groups), plain):
        raise StartupError(f"{module.prefix}{suffix} does not put {group} inputs in each group")
    return read, hashlib.sha256(groups.data).hexdigest()[:16]
