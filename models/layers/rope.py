"""Tables for rotary position embedding (RoPE). A scaling that depends on length is fixed for the whole context."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shoal.configs.errors import StartupError
from shoal.models.spec import DecoderSpec

_CHUNK_ROWS = 1 << 14  # a table is filled in runs of this many rows, to keep its float64 temporaries small

# A scaling gives the angle per position of each pair of channels, and a gain on the rotation.
RopeScaling = Callable[[DecoderSpec, int], tuple[Tensor, float]]


class RopeTables(NamedTuple):
    """The cosines and sines that one forward pass rotates its queries and keys by."""

    tables: Tensor  # as `build_rope_tables` returns them
    indices: Tensor  # each token's row in a table; usually its position


def _frequencies(spec: DecoderSpec, theta: float | None = None) -> Tensor:
    """Returns the unscaled angle per position of each pair of channels, in radians."""
    exponents = torch.arange(0, spec.rotary_dim, 2, dtype=torch.float64) / spec.rotary_dim
    return torch.pow(float(theta or spec.rope["rope_theta"]), -exponents)


def _scaling_factor(spec: DecoderSpec) -> float:
    return float(spec.rope.get("factor") or spec.max_positions / spec.rope["original_max_position_embeddings"])


def _dynamic(spec: DecoderSpec, max_model_len: int) -> tuple[Tensor, float]:
    growth = 1 + spec.rope["factor"] * max(0, max_model_len / spec.max_positions - 1)
    return _frequencies(spec, spec.rope["rope_theta"] * growth ** (spec.rotary_dim / (spec.rotary_dim - 2))), 1.0


def _llama3(spec: DecoderSpec, max_model_len: int) -> tuple[Tensor, float]:
    rope = spec.rope
    unscaled = _frequencies(spec)
    turns = unscaled * rope["original_max_position_embeddings"] / math.tau
    kept = (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])
    return torch.lerp(unscaled / rope["factor"], unscaled, kept.clamp(0, 1)), 1.0


def _yarn(spec: DecoderSpec, max_model_len: int) -> tuple[Tensor, float]:
    rope = spec.rope
    unscaled = _frequencies(spec)
    factor = _scaling_factor(spec)

    def pair_with_rotations(times: float) -> float:
        """Returns the index of the pair that rotates that many times within the trained length."""
        slowdown = rope["original_max_position_embeddings"] / (times * math.tau)
        return spec.rotary_dim / 2 * math.log(slowdown, rope["rope_theta"])

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first = pair_with_rotations(rope.get("beta_fast", 32))
    last = pair_with_rotations(rope.get("beta_slow", 1))
    if rope.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, spec.rotary_dim - 1)
    slowed = (torch.arange(len(unscaled), dtype=torch.float64) - first) / (last - first or 0.001)
    has_mscales = rope.get("mscale") and rope.get("mscale_all_dim")
    implied = gain(rope["mscale"]) / gain(rope["mscale_all_dim"]) if has_mscales else gain(1)
    return torch.lerp(unscaled, unscaled / factor, slowed.clamp(0, 1)), rope.get("attention_factor", implied)


def _longrope(spec: DecoderSpec, max_model_len: int) -> tuple[Tensor, float]:
    trained = spec.rope["original_max_position_embeddings"]
    divisors = torch.tensor(
        spec.rope["long_factor" if max_model_len > trained else "short_factor"], dtype=torch.float64
    )
    if divisors.shape != (spec.rotary_dim // 2,):
        raise StartupError(
            f"config.json's longrope needs a factor for each of {spec.rotary_dim // 2} pairs of channels"
        )
    implied = math.sqrt(1 + math.log(max(_scaling_factor(spec), 1), trained))
    return _frequencies(spec) / divisors, spec.rope.get("attention_factor", implied)


def _proportional(spec: DecoderSpec, max_model_len: int) -> tuple[Tensor, float]:
    """Rotates only the fastest pairs of a whole head."""
    num_pairs = int(spec.rope["rotated_fraction"] * spec.head_size // 2)
    return _frequencies(spec)[:num_pairs] / spec.rope.get("factor", 1.0), 1.0


SCALINGS: dict[str, RopeScaling] = {
    "default": lambda spec, max_model_len: (_frequencies(spec), 1.0),
    "linear": lambda spec, max_model_len: (_frequencies(spec) / spec.rope["factor"], 1.0),
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}


def rope_channel_order(spec: DecoderSpec) -> tuple[int, ...]:
    """Returns the order in which to load each head's query and key channels, or () for the stored order.

    The kernels rotate channel i with channel i + head_size / 2. Loading in this order gives a model with another
    pairing that one, and changes no score. The channels that do not rotate come last in each half.
    """
    rotary = range(spec.rotary_dim)
    fixed = range(spec.rotary_dim, spec.head_size)
    if spec.block.rope_interleaved:
        return *rotary[::2], *fixed[::2], *rotary[1::2], *fixed[1::2]
    half = len(rotary) // 2
    return (*rotary[:half], *fixed[::2], *rotary[half:], *fixed[1::2]) if fixed else ()


def build_rope_tables(spec: DecoderSpec, max_model_len: int) -> Tensor:
    """Returns float32 [len(spec.ropes), max_model_len, head_size]: cosines, then sines. An encoder's rotate nothing.

    Layers with narrower heads than the spec's read their table through `narrow_rope_table`.
    """
    tables = torch.zeros(len(spec.ropes), max_model_len, spec.head_size)
    head_sizes = (spec.head_size, (spec.sliding_window_heads or spec).head_size)
    for wide_table, rope, head_size in zip(tables, spec.ropes, head_sizes, strict=False):
        table = narrow_rope_table(wide_table, head_size)
        table[:, : head_size // 2] = 1
        if not spec.encoder:
            _fill(table, replace(spec, rope=rope, head_size=head_size))
    return tables


def no_rotation(head_size: int) -> Tensor:
    """Returns the row of a table, [head_size], that leaves a head as it is."""
    return torch.tensor([1.0, 0.0]).repeat_interleave(head_size // 2)


def narrow_rope_table(table: Tensor, head_size: int) -> Tensor:
    """Returns the contiguous [positions, head_size] that lies at the start of one of the model's tables."""
    return table.view(-1)[: len(table) * head_size].view(len(table), head_size)


def _fill(table: Tensor, spec: DecoderSpec) -> None:
    """Writes the cosines and sines of `spec.rope` into one table.

    They are computed in float64, so that the last bit of a maths library does not reach the table. NumPy computes them,
    because on Intel CPUs about one process in a hundred gets half the digits from its first threaded call of torch's
    `cos`.
    """
    kind = spec.rope["rope_type"]
    max_model_len = len(table)
    if kind not in SCALINGS:
        raise StartupError(f"RoPE scaling {kind!r} is not supported; these are: {', '.join(SCALINGS)}")
    try:
        frequencies, gain = SCALINGS[kind](spec, max_model_len)
    except KeyError as missing:
        raise StartupError(f"config.json's RoPE scaling {kind!r} lacks {missing}") from None
    for start in range(0, max_model_len, _CHUNK_ROWS):
        rows = table[start : start + _CHUNK_ROWS]
        positions = torch.arange(start, start + len(rows), dtype=torch.float64)
        angles = torch.outer(positions, frequencies).numpy()
        for half, function in zip(rows.chunk(2, 1), (np.cos, np.sin), strict=True):
            half[:, : len(frequencies)] = torch.from_numpy(function(angles) * gain)
