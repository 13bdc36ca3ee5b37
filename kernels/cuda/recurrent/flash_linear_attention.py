"""Long runs of a recurrence through flash-linear-attention, whose bits depend on where a chunk begins."""

import importlib
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from shoal.kernels.backend import RecurrentWeights
from shoal.kernels.batch import HostBatch
from shoal.kernels.interface.shapes import RecurrentLayerShape

MIN_CHUNK_TOKENS = 512  # of a sequence in a step. Shorter ones are many, and the scan runs them side by side


class _ScanSegment(NamedTuple):
    rows: slice
    source: int | None
    target: int  # the state that it leaves


def import_fla_ops() -> Any:
    """Its `ops`, or None."""
    try:
        return importlib.import_module("fla.ops")
    except Exception:  # it probes the GPU as it loads
        return None


class FlaChunkedScan:
    def __init__(self, library: Any, dtype: torch.dtype) -> None:
        self._library, self._dtype = library, dtype
        self._runs: list[_ScanSegment] = []

    def plan(self, host: HostBatch) -> None:
        """It gives only a run's last state, so each ends where one is to be stored."""
        self._runs = []
        for (first, stop), table in zip(itertools.pairwise(host.query_starts), host.annex_starts, strict=False):
            if stop - first >= MIN_CHUNK_TOKENS:
                source = host.pages[table] if host.positions[first] else None
                ends = [row + 1 for row in range(first, stop) if host.annex_slots[row] >= 0]
                for start, end in itertools.pairwise([first, *ends]):
                    self._runs.append(_ScanSegment(slice(start, end), source, source := host.annex_slots[end - 1]))

    def run(
        self,
        product: Tensor,
        mixed: Tensor,
        own: RecurrentWeights,
        rule: RecurrentLayerShape,
        states: Tensor,
        out: Tensor,
    ) -> None:
        """`mixed` is the convolution's result, and `out` gets the heads' before their gate."""
        matrices = states[:, : rule.intermediate_size * rule.key].unflatten(1, (rule.heads, rule.key, rule.value))
        for rows, source, target in self._runs:
            both, v = mixed[None, rows].tensor_split([-rule.intermediate_size], dim=2)
            both = (
                both.to(self._dtype).unflatten(2, (2, rule.groups, -1)).repeat_interleave(rule.heads // rule.groups, 3)
            )
            (q, k), v, rest = (
                both.unbind(2),
                v.unflatten(2, (rule.heads, -1)),
                product[None, rows, rule.conv_channels + rule.intermediate_size :],
            )
            steps = functional.softplus(rest[:, :, : rule.heads] + own.step_bias).clamp(*rule.step_limits)
            shared = {"g": -steps * own.rates, "initial_state": None if source is None else matrices[source, None]}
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
            out[rows], matrices[target] = (result + own.skips[:, None] * v)[0].flatten(1), state[0]
