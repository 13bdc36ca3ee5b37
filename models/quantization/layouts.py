"""The ways in which published checkpoints store one matrix. Each function makes a `Packed` of a module's tensors."""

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
    """The tensors whose names begin alike. It remembers which were asked for."""

    def __init__(self, headers: Mapping[str, TensorHeader], prefix: str) -> None:
        self.prefix, self._headers, self.used = prefix, headers, list[str]()

    def has(self, end: str) -> bool:
        return self.prefix + end in self._headers

    def get(self, end: str, *dtypes: str, shape: tuple[int, ...] | None = None) -> TensorHeader:
        if not (header := self._headers.get(name := self.prefix + end)):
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
        flipped: bool = False,
    ) -> QuantizedHeader:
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
            is_transposed=flipped,
        )


def gptq(module: ModuleTensors, bits: int, group_size: int, shifted: bool) -> QuantizedHeader:
    """Words run along the inputs. The first version of the format stores each zero less one."""
    words, outputs = (weight := module.get("qweight", "I32")).shape
    inputs = words * 32 // bits
    group = min(group_size, inputs) if group_size > 0 else inputs
    count = math.ceil(inputs / group)
    scales = module.get("scales", *FLOAT_TYPES, shape=(count, outputs))
    zeros = module.get("qzeros", "I32", shape=(count, outputs * bits // 32))
    groups, order = _groups(module, "g_idx", inputs, group)

    def unpack(files: MappedFiles, _: StackIndex) -> QuantizedMatrix:
        own = (_split(files.raw_bits(zeros), bits) + np.uint8(shifted)) & np.uint8(2**bits - 1)
        return QuantizedMatrix(
            _kind(bits), _split(files.raw_bits(weight).T, bits), _scales(files, scales).T, own.T, groups()
        )

    return module.quantized_header((outputs, inputs), CheckpointQuant(_kind(bits), group, order), unpack)


def awq(module: ModuleTensors, group_size: int) -> QuantizedHeader:
    """Words run along the outputs."""
    inputs, words = (weight := module.get("qweight", "I32")).shape
    group = min(group_size, inputs) if group_size > 0 else inputs
    scales = module.get("scales", *FLOAT_TYPES, shape=(math.ceil(inputs / group), 8 * words))
    zeros = module.get("qzeros", "I32", shape=(scales.shape[0], words))

    def unpack(files: MappedFiles, _: StackIndex) -> QuantizedMatrix:
        codes, own = (
            _split(files.raw_bits(one), 4).reshape(-1, words, 8)[:, :, _AWQ_NIBBLES].reshape(-1, 8 * words).T
            for one in (weight, zeros)
        )
        return QuantizedMatrix("int4", codes, _scales(files, scales).T, own, np.arange(inputs) // group)

    return module.quantized_header((8 * words, inputs), CheckpointQuant("int4", group), unpack)


def pack_quantized(module: ModuleTensors) -> QuantizedHeader:
    """compressed-tensors' `pack-quantized`: words along the inputs, of signed levels plus half their range."""
    weight, shape = module.get("weight_packed", "I32"), module.get("weight_shape", "I64", "I32", shape=(2,))
    outputs, inputs = map(int, MappedFiles().raw_bits(shape))
    if (bits := weight.shape[1] * 32 / inputs) not in (2, 4, 8) or weight.shape[0] != outputs:
        raise StartupError(f"{module.used[0]} has {bits:.2g} bits for a weight; 2, 4 and 8 are supported")
    width, scales = int(bits), module.get("weight_scale", *FLOAT_TYPES)
    zeros = module.get("weight_zero_point", "I32", "I8") if module.has("weight_zero_point") else None
    block = _block(module, (outputs, inputs), scales, ())
    groups, order = _groups(module, "weight_g_idx", inputs, block[1])

    def unpack(files: MappedFiles, _: StackIndex) -> QuantizedMatrix:
        each = _spread(_scales(files, scales), outputs, block)
        own = np.full(each.shape, 2 ** (width - 1), np.uint8)
        if zeros and zeros.dtype == "I32":
            own = _split(files.raw_bits(zeros).T, width).T[:outputs]
        elif zeros:
            own += _spread(files.raw_bits(zeros), outputs, block)
        return QuantizedMatrix(_kind(width), _split(files.raw_bits(weight), width), each, own, groups())

    return module.quantized_header((outputs, inputs), CheckpointQuant(_kind(width), block[1], order), unpack)


def int8_or_fp8(module: ModuleTensors, blocks: Sequence[Sequence[int]]) -> QuantizedHeader:
    """int8 or fp8, with a scale for the tensor, each output, each group or each of one of those `blocks`."""
    weight = module.get("", "I8", FP8)
    scales = module.get("_scale_inv" if module.has("_scale_inv") else "_scale", *FLOAT_TYPES, "U8", "F8_E8M0")
    zeros = module.get("_zero_point") if module.has("_zero_point") else None
    (outputs, inputs), stacked = weight.shape[-2:], len(weight.shape) > 2
    block = _block(module, (outputs, inputs), scales, blocks, stacked)
    kind: QuantKind = "fp8" if weight.dtype == FP8 else "int8"

    def unpack(files: MappedFiles, place: StackIndex) -> QuantizedMatrix:
        each, codes = _spread(_scales(files, scales)[place], outputs, block), files.raw_bits(weight)[place]
        own = np.full(each.shape, 128 * (kind == "int8"), np.uint8)
        if zeros and zeros.dtype == "I8":
            own += _spread(files.raw_bits(zeros)[place], outputs, block)
        return QuantizedMatrix(
            kind, codes ^ np.uint8(128) if kind == "int8" else codes, each, own, np.arange(inputs) // block[1]
        )

    return module.quantized_header(weight.shape, CheckpointQuant(kind, block[1]), unpack)


def fp4(
    module: ModuleTensors, codes: str, scales: str, times: str = "", over: str = "", flipped: bool = False
) -> QuantizedHeader:
    """E2M1, the earlier input in the low nibble. The scales may be `times` or `over` one for the whole tensor."""
    weight, each = module.get(codes, "U8"), module.get(scales, FP8, "U8", "F8_E8M0")
    overall = module.get(times or over, *FLOAT_TYPES) if times or over else None
    *stack, outputs, count = each.shape
    if weight.shape[: len(stack) + 1] != each.shape[:-1] or 2 * weight.numel % each.numel:
        raise StartupError(f"{module.used[1]} has shape {list(each.shape)}, which does not fit {list(weight.shape)}")
    if overall and overall.numel not in (1, math.prod(stack)):
        raise StartupError(f"{module.used[2]} has {overall.numel} numbers, where there must be one for each matrix")
    inputs = count * (group := 2 * weight.numel // each.numel)

    def unpack(files: MappedFiles, place: StackIndex) -> QuantizedMatrix:
        factor = np.resize(_scales(files, overall), stack)[place].item() if overall else 1.0
        own = _scales(files, each, place) * np.float32((1 / factor if over else factor) / 2)  # a level is doubled
        split = _split(files.raw_bits(weight)[place].reshape(outputs, -1), 4)
        return QuantizedMatrix("fp4", split, own, np.zeros(own.shape, np.uint8), np.arange(inputs) // group)

    shape = (*stack, inputs, outputs) if flipped else (*stack, outputs, inputs)
    return module.quantized_header(shape, CheckpointQuant("fp4", group), unpack, flipped)


def _kind(bits: int) -> QuantKind:
    return "int8" if bits > 4 else "int4"


def _split(words: NDArray[np.unsignedinteger], bits: int) -> Bytes:
    """Each row's fields of that many bits, the lowest first."""
    whole = np.ascontiguousarray(words).view(np.uint8)
    return np.stack([whole >> shift & (2**bits - 1) for shift in range(0, 8, bits)], -1).reshape(len(whole), -1)


def _scales(files: MappedFiles, header: TensorHeader, place: StackIndex = ()) -> Floats:
    bits = files.raw_bits(header)[place]
    if header.dtype in FLOAT_TYPES:
        return as_floats(np.asarray(bits), header.dtype)
    scales: Floats = FP8_VALUES[bits] if header.dtype == FP8 else np.ldexp(np.float32(1), bits.astype(np.int32) - 127)
    return scales


def _block(
    module: ModuleTensors,
    shape: tuple[int, int],
    scales: TensorHeader,
    named: Sequence[Sequence[int]],
    stacked: bool = False,
) -> tuple[int, int]:
    """The outputs and inputs that share a scale. A block that the config names need not divide the matrix."""
    counts = (*scales.shape[stacked:], 1, 1)[:2]
    exact = [size // count if size % count == 0 else 0 for size, count in zip(shape, counts, strict=True)]
    for rows, columns in (*named, exact):
        if rows and columns and (math.ceil(shape[0] / rows), math.ceil(shape[1] / columns)) == counts:
            return rows, min(columns, shape[1])
    raise StartupError(
        f"the scales of {module.used[0]} have shape {list(scales.shape)}, which does not fit {list(shape)}"
    )


def _spread(values: np.ndarray, outputs: int, block: tuple[int, int]) -> np.ndarray:
    """To a row for each output."""
    return np.reshape(values, (math.ceil(outputs / block[0]), -1))[np.arange(outputs) // block[0]]


def _groups(module: ModuleTensors, end: str, inputs: int, group: int) -> tuple[Callable[[], NDArray[np.int64]], str]:
    """A way to get each input's group, and `Form.order`."""
    header = module.get(end, "I32", shape=(inputs,)) if module.has(end) else None

    def read() -> NDArray[np.int64]:
        given = MappedFiles().raw_bits(header).view(np.int32).astype(np.int64) if header else None
        return np.arange(inputs) // group if given is None or (given == -1).all() else given

    if not header or np.array_equal(own := read(), plain := np.arange(inputs) // group):
        return read, ""
    if not np.array_equal(np.sort(own), plain):
        raise StartupError(f"{module.prefix}{end} does not put {group} inputs in each group")
    return read, hashlib.sha256(own.data).hexdigest()[:16]
