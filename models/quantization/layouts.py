"""The layouts in which published checkpoints store a quantized matrix.

Each public function checks one module's tensors and returns a `QuantizedHeader`, which says how to read them.
"""

import hashlib
import math
from collections.abc import Mapping, Sequence

import numpy as np

from shoal.configs.errors import StartupError
from shoal.kernels.interface.quantization import MIN_GROUP_SIZE, SCALE_BLOCK_SIZE, QuantKind, ScaleDtype
from shoal.models.loading.headers import FLOAT_TYPES, MappedFiles, TensorHeader
from shoal.models.quantization.tensors import CheckpointQuant, QuantizedHeader, ScaleStrategy, StoredGrid, StoredMatrix

FP8 = "F8_E4M3"

_SCALE_DTYPES: dict[str, ScaleDtype] = {
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    FP8: "e4m3",
    "F8_E8M0": "e8m0",
    "U8": "e8m0",
}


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
        kind: QuantKind,
        stored: StoredMatrix,
        *,
        has_8bit_activations: bool = False,
        transposed: bool = False,
    ) -> QuantizedHeader:
        """Returns one header that stands for all the tensors used so far. `shape` ends in (outputs, inputs)."""
        *stack, outputs, inputs = shape
        group = stored.scales.block[1]
        if group % MIN_GROUP_SIZE:
            raise StartupError(f"{self.used[0]} has groups of {group}; they must be multiples of {MIN_GROUP_SIZE}")
        for grid in stored.grids:
            items = math.prod(grid.num_items(outputs, inputs))
            is_one_for_all = grid.header.numel == items == 1  # a whole stack may have one scale
            if grid.header.numel != math.prod(stack) * items and not is_one_for_all:
                name = next(name for name in self.used if self._headers[name] is grid.header)
                raise StartupError(f"{name} has shape {list(grid.header.shape)}, which does not fit {list(shape)}")
        w8a8 = has_8bit_activations and kind in ("int8", "fp8") and _is_symmetric(stored)
        form = CheckpointQuant(kind, group, _order_hash(stored), _scale_dtype(stored), w8a8, _strategy(stored, inputs))
        return QuantizedHeader(
            self._headers[self.used[0]].file,
            "packed",
            (*stack, inputs, outputs) if transposed else shape,
            0,
            quant_form=form,
            stored_names=tuple(self.used),
            stored=stored,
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
    stored = StoredMatrix(
        StoredGrid(weight, packing=(1, 32 // bits), inputs_first=True),
        StoredGrid(scales, (1, group), inputs_first=True),
        StoredGrid(zeros, (1, group), packing=(32 // bits, 1), inputs_first=True),
        zero_offset=int(shifted),
        input_groups=_input_groups(module, "g_idx", inputs, group),
    )
    return module.quantized_header((outputs, inputs), _kind(bits), stored)


def awq(module: ModuleTensors, group_size: int) -> QuantizedHeader:
    """Reads AWQ's layout, whose 32-bit words run along the outputs."""
    weight = module.get("qweight", "I32")
    inputs, words = weight.shape
    group = min(group_size, inputs) if group_size > 0 else inputs
    scales = module.get("scales", *FLOAT_TYPES, shape=(math.ceil(inputs / group), 8 * words))
    zeros = module.get("qzeros", "I32", shape=(scales.shape[0], words))
    stored = StoredMatrix(
        StoredGrid(weight, packing=(8, 1), inputs_first=True, interleaved=True),
        StoredGrid(scales, (1, group), inputs_first=True),
        StoredGrid(zeros, (1, group), packing=(8, 1), inputs_first=True, interleaved=True),
    )
    return module.quantized_header((8 * words, inputs), "int4", stored)


def pack_quantized(module: ModuleTensors, has_8bit_activations: bool, known_bits: int | None = None) -> QuantizedHeader:
    """Reads compressed-tensors' `pack-quantized`: words along the inputs, of signed levels plus half their range.

    With `known_bits`, the shape follows from the header, which saves a request for each matrix of a remote checkpoint.
    """
    weight = module.get("weight_packed", "I32")
    shape = module.get("weight_shape", "I64", "I32", shape=(2,))
    if known_bits:
        outputs = weight.shape[0]
        inputs = weight.shape[1] * 32 // known_bits
    else:
        outputs, inputs = map(int, MappedFiles().raw_bits(shape))
    bits = weight.shape[1] * 32 / inputs
    if bits not in (2, 4, 8) or weight.shape[0] != outputs:
        raise StartupError(f"{module.used[0]} has {bits:.2g} bits for a weight; 2, 4 and 8 are supported")
    num_bits = int(bits)
    scales = module.get("weight_scale", *FLOAT_TYPES)
    zeros = module.get("weight_zero_point", "I32", "I8") if module.has("weight_zero_point") else None
    block = _block_shape(module, (outputs, inputs), scales, ())
    zero_grid = StoredGrid(zeros, block) if zeros else None
    zero_offset = 2 ** (num_bits - 1)
    if zeros and zeros.dtype == "I32":  # these are packed along the outputs, and have the offset already
        zero_grid = StoredGrid(zeros, (1, block[1]), packing=(32 // num_bits, 1))
        zero_offset = 0
    stored = StoredMatrix(
        StoredGrid(weight, packing=(1, 32 // num_bits)),
        StoredGrid(scales, block),
        zero_grid,
        zero_offset,
        _input_groups(module, "weight_g_idx", inputs, block[1]),
    )
    kind = _kind(num_bits)
    return module.quantized_header((outputs, inputs), kind, stored, has_8bit_activations=has_8bit_activations)


def int8_or_fp8(
    module: ModuleTensors, blocks: Sequence[Sequence[int]], has_8bit_activations: bool, scale_suffix: str = "_scale"
) -> QuantizedHeader:
    """Reads int8 or fp8, with a scale for the tensor, for each output or group, or for each of one of the `blocks`."""
    weight = module.get("", "I8", FP8)
    scales = module.get("_scale_inv" if module.has("_scale_inv") else scale_suffix, *FLOAT_TYPES, "U8", "F8_E8M0")
    zeros = module.get("_zero_point") if module.has("_zero_point") else None
    outputs, inputs = weight.shape[-2:]
    stacked = len(weight.shape) > 2
    block = _block_shape(module, (outputs, inputs), scales, blocks, stacked)
    kind: QuantKind = "fp8" if weight.dtype == FP8 else "int8"
    stored = StoredMatrix(
        StoredGrid(weight),
        StoredGrid(scales, block),
        StoredGrid(zeros, block) if zeros and zeros.dtype == weight.dtype == "I8" else None,
        zero_offset=128 if kind == "int8" else 0,
    )
    return module.quantized_header(weight.shape, kind, stored, has_8bit_activations=has_8bit_activations)


def fp4(
    module: ModuleTensors, codes: str, scales: str, times: str = "", over: str = "", transposed: bool = False
) -> QuantizedHeader:
    """Reads E2M1 codes, with the earlier input in the low nibble.

    The arguments are suffixes of tensor names. The scales are multiplied by the tensor `times`, or divided by the
    tensor `over`, which has one number for each matrix.
    """
    weight = module.get(codes, "U8", "I8")
    scale_header = module.get(scales, FP8, "U8", "F8_E8M0")
    global_scale = module.get(times or over, *FLOAT_TYPES) if times or over else None
    *stack, outputs, num_groups = scale_header.shape
    if weight.shape[: len(stack) + 1] != scale_header.shape[:-1] or 2 * weight.numel % scale_header.numel:
        raise StartupError(
            f"{module.used[1]} has shape {list(scale_header.shape)}, which does not fit {list(weight.shape)}"
        )
    _check_tensor_scale(module, global_scale, math.prod(stack))
    group = 2 * weight.numel // scale_header.numel
    stored = StoredMatrix(
        StoredGrid(weight, packing=(1, 2)),
        StoredGrid(scale_header, (1, group)),
        tensor_scale=global_scale,
        inverts_tensor_scale=bool(over),
    )
    return module.quantized_header((*stack, outputs, num_groups * group), "fp4", stored, transposed=transposed)


def fp4_inputs_first(module: ModuleTensors, scales: str, times: str) -> QuantizedHeader:
    """Reads ModelOpt's NVFP4 of a stack [experts, inputs, outputs]. The arguments are as `fp4` takes them."""
    weight = module.get("", "U8")
    num_experts, pairs, outputs = weight.shape
    scale_header = module.get(scales, FP8)
    global_scale = module.get(times, *FLOAT_TYPES)
    _check_tensor_scale(module, global_scale, num_experts)
    stored = StoredMatrix(
        StoredGrid(weight, packing=(1, 2), inputs_first=True),
        StoredGrid(scale_header, (1, 2 * pairs // scale_header.shape[1]), inputs_first=True),
        tensor_scale=global_scale,
    )
    return module.quantized_header((num_experts, outputs, 2 * pairs), "fp4", stored, transposed=True)


def fp8_inputs_first(module: ModuleTensors) -> QuantizedHeader:
    """Reads FBGEMM's FP8 of a stack [experts, inputs, outputs], which has a scale for each expert's each output."""
    weight = module.get("", FP8)
    num_experts, inputs, outputs = weight.shape
    scales = StoredGrid(module.get("_scale", *FLOAT_TYPES), (1, inputs))
    stored = StoredMatrix(StoredGrid(weight, inputs_first=True), scales)
    return module.quantized_header((num_experts, outputs, inputs), "fp8", stored, transposed=True)


def _check_tensor_scale(module: ModuleTensors, scale: TensorHeader | None, num_matrices: int) -> None:
    """Raises StartupError unless `scale`, the module's third tensor, has one number in all or for each matrix."""
    if scale and scale.numel not in (1, num_matrices):
        raise StartupError(f"{module.used[2]} has {scale.numel} numbers, where there must be one for each matrix")


def _kind(bits: int) -> QuantKind:
    return "int8" if bits > 4 else "int4"


def _is_symmetric(stored: StoredMatrix) -> bool:
    """Returns whether 8-bit codes have no zero points. Some tools save them all the same, as zeros."""
    if not stored.zeros:
        return True
    return stored.zeros.header.dtype == "I8" and not MappedFiles().raw_bits(stored.zeros.header).any()


def _scale_dtype(stored: StoredMatrix) -> ScaleDtype:
    """Returns the type that holds the scales exactly. Only E4M3 scales are kept apart from a tensor's scale."""
    scale_dtype = _SCALE_DTYPES[stored.scales.header.dtype]
    return "float32" if stored.tensor_scale and scale_dtype != "e4m3" else scale_dtype


def _strategy(stored: StoredMatrix, inputs: int) -> ScaleStrategy:
    """Returns what shares a scale. One scale for the whole tensor counts as one for each channel."""
    if stored.scales.block == (SCALE_BLOCK_SIZE, SCALE_BLOCK_SIZE) and stored.scales.header.shape[1:]:
        return "block"
    return "channel" if stored.scales.block[1] == inputs else "group"


def _order_hash(stored: StoredMatrix) -> str:
    """Returns `CheckpointQuant.order_hash`."""
    return hashlib.sha256(_read_groups(stored.input_groups).data).hexdigest()[:16] if stored.input_groups else ""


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


def _input_groups(module: ModuleTensors, suffix: str, inputs: int, group: int) -> TensorHeader | None:
    """Returns the tensor that has each input's group, or None if the groups are runs of neighbours."""
    if not module.has(suffix):
        return None
    header = module.get(suffix, "I32", shape=(inputs,))
    groups = _read_groups(header)
    plain = np.arange(inputs) // group
    if (groups == -1).all() or np.array_equal(groups, plain):
        return None
    if not np.array_equal(np.sort(groups), plain):
        raise StartupError(f"{module.prefix}{suffix} does not put {group} inputs in each group")
    return header


def _read_groups(header: TensorHeader) -> np.ndarray:
    return MappedFiles().raw_bits(header).view(np.int32).astype(np.int64)
