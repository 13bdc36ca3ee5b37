"""The models and quantizations that are timed, with the speed-ups over bfloat16 that they aim for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from shoal.ops.gpu_check.timing.roofline import (
    DECODE_64,
    DECODE_256,
    LONG_PROMPTS,
    ONE_STREAM,
    SHORT_PROMPT,
    TIMED_STEP_SHAPES,
    TimedStepShape,
)
from shoal.ops.gpu_check.timing.timed_model import TIMED_LLAMA, TIMED_MOE, TimedModel

_COMPARED_SHAPES = [ONE_STREAM, DECODE_64, DECODE_256, SHORT_PROMPT, LONG_PROMPTS]


@dataclass(frozen=True)
class TimedVariant:
    """A model in one format, and the steps of it that are timed."""

    model: TimedModel
    format_name: str
    # For each step, how many times as fast as bfloat16 it should be. bfloat16 itself has None.
    speedup_aims: Mapping[TimedStepShape, float | None]
    settings: Mapping[str, Any] = field(default_factory=dict)  # the engine's
    bytes_per_param: float = 2.0  # an estimate for the layers' weights, with their scales
    fp8_blocks: bool = False  # whether it loads a checkpoint that is FP8 with block scales

    @property
    def name(self) -> str:
        return f"{self.model.name}, {self.format_name}"

    def step_name(self, shape: TimedStepShape) -> str:
        """Returns a step's name in the report. Those of the dense model in bfloat16 have no prefix."""
        return shape.name if self.name == _LLAMA_BFLOAT16.name else f"{self.name}: {shape.name}"

    def baseline_name(self, shape: TimedStepShape) -> str:
        """Returns the name of the same step in bfloat16."""
        return TimedVariant(self.model, "bfloat16", {}).step_name(shape)


def _aims(speedup: float | None) -> dict[TimedStepShape, float | None]:
    return dict.fromkeys(_COMPARED_SHAPES, speedup)


_LLAMA_BFLOAT16 = TimedVariant(TIMED_LLAMA, "bfloat16", dict.fromkeys(TIMED_STEP_SHAPES))

# The host bounds many of the MoE model's steps, so its formats aim only to lose little or nothing.
TIMED_VARIANTS = [
    _LLAMA_BFLOAT16,
    TimedVariant(TIMED_LLAMA, "fp8", _aims(1.5), {"quantization": "fp8"}, bytes_per_param=1.05),
    TimedVariant(TIMED_LLAMA, "fp8 in blocks", _aims(1.5), bytes_per_param=1.05, fp8_blocks=True),
    TimedVariant(TIMED_LLAMA, "int4", _aims(0.85) | {ONE_STREAM: 1.7}, {"quantization": "int4"}, bytes_per_param=0.65),
    TimedVariant(TIMED_LLAMA, "fp8 KV", {DECODE_64: 1.0}, {"kv_cache_dtype": "fp8"}),
    TimedVariant(TIMED_MOE, "bfloat16", _aims(None)),
    TimedVariant(TIMED_MOE, "fp8", _aims(1.0), {"quantization": "fp8"}, bytes_per_param=1.05),
    TimedVariant(TIMED_MOE, "int4", _aims(0.85), {"quantization": "int4"}, bytes_per_param=0.65),
]
