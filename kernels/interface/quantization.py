"""The formats of quantized weights. Every checkpoint format is converted to one of them.

A `QuantFormat` says what the numbers are, and each backend decides how to lay them out. CUDA's layout is in
`cuda/quantized/layout.py`. The rest of this docstring gives that of the CPU and the reference, which plug-ins inherit.

Each output row of a matrix is one *line* of bytes: a *scale word* for each group of its inputs, and then a code for
each input. A weight is scale * (level - zero). The level follows from the code, and the scale and the zero point come
from the group's scale word.

  int8   The code is a byte, which is the level.
  int4   The code is a nibble, which is the level. Of eight inputs, the first four are the low nibbles of four bytes.
  fp4    The code is an E2M1 nibble, packed as for int4. The level is twice its value plus 12, and the zero is 12.
  fp8    The code is an E4M3 byte, and there is no zero point.

A scale word is a float32 scale whose lowest byte is replaced by the zero point. A *narrow* word has 16 bits: the top
bits of a float32 without its sign. For int4, its lowest nibble is replaced by the zero point.

Every format but fp8 quantizes the activations to int8, with one scale for each `activation_group_size` inputs. That
scale also keeps the sum of each pair of neighbors within 128, so that a processor without VNNI cannot saturate.

Importing this module does not load torch.
"""

import math
from dataclasses import dataclass
from typing import Literal

QuantKind = Literal["int8", "int4", "fp4", "fp8"]
ScaleDtype = Literal["float32", "float16", "bfloat16", "e4m3", "e8m0"]

# How much a weight's rounding costs the model. "embedding" is the token embedding or the LM head. "high" is a layer's
# matrix that `QuantPlan` expects to lose most to coarse activations.
WeightSensitivity = Literal["normal", "high", "embedding"]

QUANT_KINDS: tuple[QuantKind, ...] = ("int8", "int4", "fp4", "fp8")  # the kernels number them from 1
FP4_LEVELS = (12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0)
FP4_ZERO = 12
FP8_MAX = 448.0
MIN_GROUP_SIZE = 16
SCALE_BLOCK_SIZE = 128  # the side of the square blocks in DeepSeek's and Qwen's FP8 checkpoints
MIN_QUANT_RANGE = 1e-30  # the smallest range of a group, so that a group of zeros still has a scale


@dataclass(frozen=True)
class QuantFormat:
    """The format of one quantized matrix."""

    kind: QuantKind
    group: int  # inputs that share a scale: a multiple of 16 that divides the number of inputs
    narrow: bool = False  # scale words have 16 bits, not 32
    # A backend may ignore the rest, which say what it can assume of the values.
    scale_dtype: ScaleDtype = "float32"  # holds each of `QuantizedWeight.scales` exactly. Only "e4m3" has output scales
    w8a8: bool = False  # the weights are 8-bit with no zero points, and are meant for activations of the same kind
    square_blocks: bool = False  # the group is SCALE_BLOCK_SIZE, and each run of that many outputs has the same scales

    @classmethod
    def default_for(cls, kind: QuantKind, inputs: int) -> "QuantFormat":
        """Returns the format for a weight that Shoal quantizes as it loads."""
        is_4bit = kind in ("int4", "fp4")
        return cls(kind, math.gcd(inputs, 32 if is_4bit else 128), narrow=is_4bit)

    @property
    def is_4bit(self) -> bool:
        return self.kind in ("int4", "fp4")

    @property
    def quantizes_activations(self) -> bool:
        """Returns whether matrix products in this format first quantize their activations to int8."""
        return self.kind != "fp8"

    @property
    def activation_group_size(self) -> int:
        """Returns how many quantized activations share a scale."""
        return math.gcd(self.group, 32)

    @property
    def zero_mask(self) -> int:
        """Returns the bits of a scale word that are reserved for the zero point."""
        if not self.narrow:
            return 255
        return 15 if self.kind == "int4" else 0

    def scale_bytes(self, inputs: int) -> int:
        """Returns the size of a line's scale words, padded to a multiple of four bytes."""
        words_per_four_bytes = 2 if self.narrow else 1
        return 4 * math.ceil(inputs // self.group / words_per_four_bytes)

    def line_bytes(self, inputs: int) -> int:
        """Returns the size of one output row: its scale words and its codes."""
        code_bytes = inputs // 2 if self.is_4bit else inputs
        return self.scale_bytes(inputs) + code_bytes


def quant_kind_id(kind: QuantKind) -> int:
    """Returns the number by which kernels know `kind`. They use 0 for unquantized numbers."""
    return QUANT_KINDS.index(kind) + 1


def quant_kernel_args(quant_format: QuantFormat | None) -> tuple[int, int, bool]:
    """Returns a format as kernels take it: (kind id, group size, narrow), with zeros for an unquantized weight."""
    if quant_format is None:
        return 0, 0, False
    return quant_kind_id(quant_format.kind), quant_format.group, quant_format.narrow
