"""Runs long chunks of a recurrent layer through flash-linear-attention, whose bits depend on where a chunk begins."""

import importlib
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from shoal.kernels.batch import HostBatch
from shoal.kernels.interface.recurrent import RecurrentWeights
from shoal.kernels.interface.shapes import RecurrentLayerShape

# The fewest tokens of one sequence in a step that go through the library. Shorter chunks are many, and the Triton scan
# runs them side by side.
MIN_CHUNK_TOKENS = 512


class _ScanSegment(NamedTuple):
    """Consecutive tokens of one sequence that one call of the library scans."""

    rows: slice
    source: int | None  # the slot of the state that it starts from, or None at position 0
    target: int  # the slot that gets its final state


def import_fla_ops() -> Any:
    """Returns flash-linear-attention's module of kernels, or None if it does not import."""
    try:
        return importlib.import_module("fla.ops")
    except Exception:  # it probes the GPU as it loads
        return None


class FlaChunkedScan:
    """Scans the long chunks of a step with flash-linear-attention. The Triton scan takes the others."""

    def __init__(self, library: Any, dtype: torch.dtype) -> None:
        self._library = library
        self._dtype = dtype
        self._segments: list[_ScanSegment] = []

    def plan(self, host: HostBatch) -> None:
        """Cuts the step's long chunks into segments.

        The library returns only a segment's final state, so a segment ends wherever a state is to be stored.
        """
        self._segments = []
        for (first, stop), table in zip(itertools.pairwise(host.query_starts), host.annex_starts, strict=False):
            if stop - first >= MIN_CHUNK_TOKENS:
                source = host.pages[table] if host.positions[first] else None
                ends = [row + 1 for row in range(first, stop) if host.annex_slots[row] >= 0]
                for start, end in itertools.pairwise([first, *ends]):
                    target = host.annex_slots[end - 1]
                    self._segments.append(_ScanSegment(slice(start, end), source, target))
                    source = target

    def run(
        self,
        product: Tensor,
        convolved: Tensor,
        weights: RecurrentWeights,
        rule: RecurrentLayerShape,
        states: Tensor,
        out: Tensor,
    ) -> None:
        """Scans the planned segments of the convolution's result, and writes the heads' ungated outputs to `out`."""
        matrices = states[:, : rule.intermediate_size * rule.key].unflatten(1, (rule.heads, rule.key, rule.value))
        for rows, source, target in self._segments:
            qk, v = convolved[None, rows].tensor_split([-rule.intermediate_size], dim=2)
            qk = qk.to(self._dtype).unflatten(2, (2, rule.groups, -1))
            q, k = qk.repeat_interleave(rule.heads // rule.groups, 3).unbind(2)
            v = v.unflatten(2, (rule.heads, -1))
            # Each head's step size, and under the delta rule each head's beta, before their activations.
            rest = product[None, rows, rule.conv_channels + rule.intermediate_size :]
            steps = functional.softplus(rest[:, :, : rule.heads] + weights.step_bias).clamp(*rule.step_limits)
            shared = {"g": -steps * weights.rates, "initial_state": None if source is None else matrices[source, None]}
            if rule.delta:
                strengths = rest[:, :, rule.heads :].sigmoid().to(self._dtype)
                result, state = self._library.chunk_gated_delta_rule(
                    q,
                    k,
                    v.to(self._dtype),
                    beta=strengths,
                    use_qk_l2norm_in_kernel=True,
                    output_final_state=True,
                    **shared,
                )
            else:
                written = (v * steps[..., None]).to(self._dtype)
                result, state = self._library.chunk_simple_gla(
                    q, k, written, scale=1.0, output_final_state=True, **shared
                )
            out[rows] = (result + weights.skips[:, None] * v)[0].flatten(1)
            matrices[target] = state[0]
