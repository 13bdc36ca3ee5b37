"""Rotary position tables. A scaling that depends on length is fixed for the whole context."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shoal.configs.errors import StartupError
from shoal.models.spec import DecoderSpec

# A scaling gives the angle per position of each pair of channels, and a gain on the rotation.
RopeScaling = Callable[[DecoderSpec, int], tuple[Tensor, float]]


class RopeTables(NamedTuple):
    tables: Tensor  # as `rotations` gives them
    indices: Tensor  # each row's


def _frequencies(spec: DecoderSpec, theta: float | None = None) -> Tensor:
    exponents = torch.arange(0, spec.rotary_dim, 2, dtype=torch.float64) / spec.rotary_dim
    return torch.pow(float(theta or spec.rope["rope_theta"]), -exponents)


def _stretch(spec: DecoderSpec) -> float:
    return float(spec.rope.get("factor") or spec.max_positions / spec.rope["original_max_position_embeddings"])


def _dynamic(spec: DecoderSpec, context: int) -> tuple[Tensor, float]:
    growth = 1 + spec.rope["factor"] * max(0, context / spec.max_positions - 1)
    return _frequencies(spec, spec.rope["rope_theta"] * growth ** (spec.rotary_dim / (spec.rotary_dim - 2))), 1.0


def _llama3(spec: DecoderSpec, context: int) -> tuple[Tensor, float]:
    rope, plain = spec.rope, _frequencies(spec)
    turns = plain * rope["original_max_position_embeddings"] / math.tau
    kept = (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])
    return torch.lerp(plain / rope["factor"], plain, kept.clamp(0, 1)), 1.0


def _yarn(spec: DecoderSpec, context: int) -> tuple[Tensor, float]:
    rope, plain, factor = spec.rope, _frequencies(spec), _stretch(spec)

    def pair_that_turns(times: float) -> float:
        slowdown = rope["original_max_position_embeddings"] / (times * math.tau)
        return spec.rotary_dim / 2 * math.log(slowdown, rope["rope_theta"])

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = pair_that_turns(rope.get("beta_fast", 32)), pair_that_turns(rope.get("beta_slow", 1))
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, spec.rotary_dim - 1)
    slowed = (torch.arange(len(plain), dtype=torch.float64) - first) / (last - first or 0.001)
    both = rope.get("mscale") and rope.get("mscale_all_dim")
    implied = gain(rope["mscale"]) / gain(rope["mscale_all_dim"]) if both else gain(1)
    return torch.lerp(plain, plain / factor, slowed.clamp(0, 1)), rope.get("attention_factor", implied)


def _longrope(spec: DecoderSpec, context: int) -> tuple[Tensor, float]:
    trained = spec.rope["original_max_position_embeddings"]
    divisors = torch.tensor(spec.rope["long_factor" if context > trained else "short_factor"], dtype=torch.float64)
    if divisors.shape != (spec.rotary_dim // 2,):
        raise StartupError(
            f"config.json's longrope needs a factor for each of {spec.rotary_dim // 2} pairs of channels"
        )
    implied = math.sqrt(1 + math.log(max(_stretch(spec), 1), trained))
    return _frequencies(spec) / divisors, spec.rope.get("attention_factor", implied)


SCALINGS: dict[str, RopeScaling] = {
    "default": lambda spec, context: (_frequencies(spec), 1.0),
    "linear": lambda spec, context: (_frequencies(spec) / spec.rope["factor"], 1.0),
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}


def rope_channel_order(spec: DecoderSpec) -> tuple[int, ...]:
    """The kernels turn channel i with channel i + size / 2. Other pairings get there by loading the channels of
    queries and keys in this order, which changes no score. Those that do not turn come last in each half."""
    turning, still = range(spec.rotary_dim), range(spec.rotary_dim, spec.head_size)
    if spec.block.rope_interleaved:
        return *turning[::2], *still[::2], *turning[1::2], *still[1::2]
    half = len(turning) // 2
    return (*turning[:half], *still[::2], *turning[half:], *still[1::2]) if still else ()


def build_rope_tables(spec: DecoderSpec, context: int) -> Tensor:
    """float32 [`spec.ropes`, context, head size]: cosines, then sines."""
    tables = torch.tensor([1.0, 0.0]).repeat_interleave(spec.head_size // 2).repeat(len(spec.ropes), context, 1)
    for table, rope in zip(tables, [] if spec.encoder else spec.ropes, strict=False):
        _fill(table, replace(spec, rope=rope))
    return tables


def _fill(table: Tensor, spec: DecoderSpec) -> None:
    """Worked out in float64, so that the last bit of a maths library does not reach the table. And by NumPy: on Intel
    CPUs, about one process in a hundred gets half the digits from its first threaded call of torch's `cos`.
    """
    kind, context = spec.rope["rope_type"], len(table)
    if kind not in SCALINGS:
        raise StartupError(f"RoPE scaling {kind!r} is not supported; these are: {', '.join(SCALINGS)}")
    try:
        frequencies, gain = SCALINGS[kind](spec, context)
    except KeyError as missing:
        raise StartupError(f"config.json's RoPE scaling {kind!r} lacks {missing}") from None
    angles = torch.outer(torch.arange(context, dtype=torch.float64), frequencies).numpy()
    for half, turn in zip(table.chunk(2, 1), (np.cos, np.sin), strict=True):
        half[:, : len(frequencies)] = torch.from_numpy(turn(angles) * gain)
