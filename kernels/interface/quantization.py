"""The few forms that quantized weights take, whatever they were published in. Importing it does not load torch.

Each output of a matrix is one *line* of bytes: a word for each group of its inputs, and then their codes. A weight
is scale * (level - zero), where the level follows from its code and the other two from its group's word.

  int8   a byte, which is the level
  int4   a nibble, likewise. Of eight inputs, the first four are the low nibbles of four bytes
  fp4    such a nibble in E2M1. The level is twice its value plus 12, and the zero is always 12
  fp8    a byte in E4M3, and no zero

A word is a float32 scale with the zero in place of its lowest byte. A *narrow* word has 16 bits: the top of a
float32 without its sign, and for int4 the zero in place of the lowest nibble.

Products with all but fp8 round their activations to int8, with a scale for each `step` of a row. That scale also
holds the sum of each pair of neighbours within 128, so that a processor without VNNI cannot saturate.
"""

import math
from dataclasses import dataclass
from typing import Literal

QuantKind = Literal["int8", "int4", "fp4", "fp8"]

QUANT_KINDS: tuple[QuantKind, ...] = ("int8", "int4", "fp4", "fp8")  # the kernels number them from 1
FP4_LEVELS = (12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0)
FP4_ZERO = 12
FP8_MAX = 448.0
MIN_GROUP_SIZE = 16
MIN_QUANT_RANGE = 1e-30  # no range is taken for less, so that a group of zeros has a scale


@dataclass(frozen=True)
class QuantFormat:
    kind: QuantKind
    group: int  # a multiple of 16 that divides the inputs
    narrow: bool = False

    @classmethod
    def default_for(cls, kind: QuantKind, inputs: int) -> "QuantFormat":
        """For weights that we quantize ourselves."""
        nibbles = kind in ("int4", "fp4")
        return cls(kind, math.gcd(inputs, 32 if nibbles else 128), narrow=nibbles)

    @property
    def kind_id(self) -> int:
        return QUANT_KINDS.index(self.kind) + 1

    @property
    def is_4bit(self) -> bool:
        return self.kind in ("int4", "fp4")

    @property
    def quantizes_activations(self) -> bool:
        """Whether its products take int8 activations."""
        return self.kind != "fp8"

    @property
    def activation_group_size(self) -> int:
        return math.gcd(self.group, 32)

    @property
    def zero_mask(self) -> int:
        """The bits of a word that are not the scale's."""
        return (15 if self.kind == "int4" else 0) if self.narrow else 255

    def scale_bytes(self, inputs: int) -> int:
        return 4 * math.ceil(inputs // self.group / (1 + self.narrow))

    def line_bytes(self, inputs: int) -> int:
        return self.scale_bytes(inputs) + inputs // (1 + self.is_4bit)


def quant_kernel_args(coding: QuantFormat | None) -> tuple[int, int, bool]:
    """As kernels take them."""
    return (coding.kind_id, coding.group, coding.narrow) if coding else (0, 0, False)
