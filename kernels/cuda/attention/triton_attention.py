"""Runs paged attention in Triton: plans each step's jobs, and launches the kernels that work through them."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from shoal.kernels.backend import Backend
from shoal.kernels.batch import Batch, Capacity, HostBatch
from shoal.kernels.cuda.attention.job_planner import (
    KEYS_PER_SPLIT,
    PLAN_HEADER_SIZE,
    AttentionJobLimits,
    AttentionJobList,
    AttentionPlanInputs,
    HostPageTables,
    max_plan_size,
    plan_jobs,
)
from shoal.kernels.cuda.attention.paged_kernels import PARTIAL_EXTRA, attention_kernel, merge_splits_kernel
from shoal.kernels.cuda.attention.tile_configs import (
    FEW_SEQUENCES,
    AttentionTile,
    AttentionTiling,
    new_attention_trial,
    padded_width,
    query_heads_per_program,
    tiling_variants,
)
from shoal.kernels.cuda.runtime.launch import KernelLauncher
from shoal.kernels.cuda.runtime.target import GpuTarget
from shoal.kernels.cuda.runtime.tuning import KernelTuner
from shoal.kernels.interface.long_context import SelectedPages
from shoal.kernels.interface.shapes import Heads

PARTIAL_BYTES = 256 << 20  # for the partial results of split jobs. For Llama 8B, they then cover 8 million keys
_NO_WINDOW = 2**30
_MOST_PROGRAMS = 65535  # in the second dimension of a grid


class ReRopeInputs(NamedTuple):
    """As for `LongContext.rectified_attention`."""

    queries: Tensor | None = None
    rotations: Tensor | None = None
    window: int = 0


class AttentionImpl(Protocol):
    """An attention backend. `plan` is `Backend.prepare`, for each kind of layer in the model."""

    name: str

    def plan(self, kinds: list[Heads], host: HostBatch, batch: Batch[Tensor], static: Capacity | None) -> None: ...

    def run(self, queries: Tensor, heads: Heads, cache: Tensor, batch: Batch[Tensor]) -> Tensor: ...


@dataclass(frozen=True)
class _PlannedAttention:
    """One kind of layer's jobs for a step, and the launches that run them."""

    plan: Tensor
    sequences: int
    partials: int  # to make room for
    launches: list[tuple[AttentionJobList, AttentionTile, int]]  # each with its programs for one KV head


class TritonAttention:
    name = "triton"

    def __init__(self, ops: Backend, launch: KernelLauncher, target: GpuTarget, tuner: KernelTuner) -> None:
        self._ops = ops
        self._launch = launch
        self._target = target
        self._tuner = tuner
        self._tilings: dict[Heads, AttentionTiling] = {}
        self._work: dict[Heads, _PlannedAttention] = {}
        # Graphs hold the addresses of the tensors in these two, so they are never replaced.
        self._plan_buffers: dict[tuple[Heads, Capacity], Tensor] = {}
        self._chosen_work: dict[tuple[Heads, int, int], _PlannedAttention] = {}
        self.max_seq_len = 0  # no sequence of the planned step, or of any that its graph may replay, has more keys

    def plan(self, kinds: list[Heads], host: HostBatch, batch: Batch[Tensor], static: Capacity | None) -> None:
        sequences = self._read(host)
        self.max_seq_len = static.table * self._ops.page_size if static else int(sequences.positions.max()) + 1
        for heads in kinds:
            own = sequences._replace(listed=None) if heads.sheds else sequences
            self._work[heads] = self._plan(heads, self._tiling(heads), own, self.max_seq_len, static)

    def run(
        self,
        queries: Tensor,
        heads: Heads,
        cache: Tensor,
        batch: Batch[Tensor],
        sinks: Tensor | None = None,
        turned: Tensor | None = None,
        lists: SelectedPages | None = None,
        far: ReRopeInputs | None = None,
    ) -> Tensor:
        return self._attend(self._work[heads], queries, heads, cache, batch, sinks, turned, lists, far)

    def run_selected_keys(
        self, queries: Tensor, turned: Tensor, chosen: Tensor, heads: Heads, cache: Tensor, batch: Batch[Tensor]
    ) -> Tensor:
        """Does `Backend.chosen_attention`. Each row is a sequence of its own, whose pages have one key each."""
        rows, top = chosen.shape
        work = self._chosen_work.get((heads, rows, top))
        if work is None:  # it is planned for full lists, and jobs beyond the end of a shorter one do nothing
            full = AttentionPlanInputs(np.arange(rows + 1, dtype=np.int32), np.full(rows, top - 1, np.int32))
            work = self._plan(heads, self._tiling(heads), full, top, None)
            if self._ops.in_graph:
                self._chosen_work[heads, rows, top] = work
        starts = torch.arange(rows + 1, dtype=torch.int32, device=chosen.device)
        last = batch.positions.clamp(max=top - 1)
        batch = replace(batch, positions=last, query_starts=starts, page_starts=starts * top, pages=chosen)
        return self._attend(work, queries, heads, cache, batch, turned=turned, page_size=1)

    def _read(self, host: HostBatch) -> AttentionPlanInputs:
        fields = (host.query_starts, host.positions, host.page_starts, host.pages)
        starts, positions, page_starts, pages = (np.frombuffer(field, np.int32) for field in fields)
        listed = np.frombuffer(host.notes, np.int32) >= 0
        if listed.any():
            return AttentionPlanInputs(starts, positions, listed=listed)
        return AttentionPlanInputs(starts, positions, tables=HostPageTables(page_starts, pages, self._ops.page_size))

    def _tiling(self, heads: Heads) -> AttentionTiling:
        def attend(
            tiling: AttentionTiling, host: HostBatch, batch: Batch[Tensor], queries: Tensor, cache: Tensor
        ) -> Tensor:
            work = self._plan(heads, tiling, self._read(host), max(host.positions) + 1, None)
            return self._attend(work, queries, heads, cache, batch)

        if heads not in self._tilings:
            variants = tiling_variants(heads, self._ops.dtype, self._target)
            problem = ("attention", heads, self._ops.dtype)
            self._tilings[heads] = self._tuner.choose(
                problem, variants, lambda: new_attention_trial(self._ops, heads, attend)
            )
        return self._tilings[heads]

    def _plan(
        self, heads: Heads, tiling: AttentionTiling, batch: AttentionPlanInputs, longest: int, static: Capacity | None
    ) -> _PlannedAttention:
        """With `static`, the launches depend only on the batch's bucket, and the plan goes to a fixed address."""
        rows = len(batch.positions)
        sequences = len(batch.query_starts) - 1
        group = query_heads_per_program(heads)
        kv_heads = heads.queries // group
        narrow, wide = (tiling.few, tiling.few) if sequences <= FEW_SEQUENCES else (tiling.narrow, tiling.wide)
        splits = math.ceil(longest / KEYS_PER_SPLIT)
        if heads.window:
            splits = min(splits, math.ceil((heads.window - 1) / KEYS_PER_SPLIT) + 1)
        partial_bytes = 4 * heads.queries * ((heads.latent or heads.size) + PARTIAL_EXTRA)
        limits = AttentionJobLimits(
            tile_rows=tiling.prompt.queries // group,
            narrow_rows=narrow.queries // group,
            wide_rows=wide.queries // group,
            max_splits=splits,
            max_partials=max(1, PARTIAL_BYTES // partial_bytes),
            can_share_splits=not heads.window,
        )
        plan = plan_jobs(batch, limits)
        one_wave = max(1, self._target.num_sms // kv_heads)  # programs for each KV head

        if static:
            partials = min(sequences * splits, limits.max_partials)
            decode_bucket = rows == sequences and bool((batch.query_starts[1:] - batch.query_starts[:-1] == 1).all())
            # Any sequence might need one more tile job, but few do, and a program with none still takes a turn.
            tile_jobs = min(sequences, one_wave)
            if not decode_bucket:
                tile_jobs += rows // limits.tile_rows
            elif sequences * splits <= limits.max_partials:
                tile_jobs = 0
            may_be_wide = limits.can_share_splits and splits > 1 and limits.wide_rows > limits.narrow_rows
            narrow_jobs = partials
            wide_jobs = partials if may_be_wide else 0
            if (heads, static) not in self._plan_buffers:
                size = max_plan_size(static.rows, static.sequences, min(static.sequences * splits, limits.max_partials))
                self._plan_buffers[heads, static] = torch.zeros(size, dtype=torch.int32, device=self._ops.device)
            numbers = self._plan_buffers[heads, static]
            self._ops.upload_into(numbers, plan.data)
        else:
            partials = plan.num_partials
            tile_jobs, narrow_jobs, wide_jobs = plan.job_counts
            numbers = self._ops.upload(plan.data)

        # A program loops over jobs, so any count of programs is right. These fill the GPU without many idle ones.
        two_waves = 2 * one_wave + 2
        narrow_programs = two_waves if narrow.queries >= 64 else sequences + 1024 // kv_heads
        launches = [
            (AttentionJobList.TILES, tiling.prompt, min(tile_jobs, _MOST_PROGRAMS)),
            (AttentionJobList.WIDE_SPLITS, wide, min(wide_jobs, two_waves)),
            (AttentionJobList.NARROW_SPLITS, narrow, min(narrow_jobs, narrow_programs, _MOST_PROGRAMS)),
        ]
        return _PlannedAttention(numbers, sequences, partials, [launch for launch in launches if launch[2]])

    def _attend(
        self,
        work: _PlannedAttention,
        queries: Tensor,
        heads: Heads,
        cache: Tensor,
        batch: Batch[Tensor],
        sinks: Tensor | None = None,
        turned: Tensor | None = None,
        lists: SelectedPages | None = None,
        far: ReRopeInputs | None = None,
        page_size: int | None = None,
    ) -> Tensor:
        size = heads.latent or heads.size
        group = query_heads_per_program(heads)
        kv_heads = heads.queries // group
        window = heads.window or _NO_WINDOW
        cap = heads.soft_cap
        key_bytes = padded_width(size) * queries.itemsize * (2 if far else 1)
        most_stages = 1 if key_bytes > 1024 else 2 if far else math.inf
        listing = (batch.notes, lists.lengths, lists.pages, lists.pages.shape[2]) if lists else (None, None, None, 0)
        shape = {"SIZE": size, "PAGE": page_size or self._ops.page_size, "WIDTH": padded_width(size)}

        out = torch.empty_like(queries)
        partials = queries.new_empty(work.partials * heads.queries * (size + PARTIAL_EXTRA), dtype=torch.float32)
        first_partials = work.plan[PLAN_HEADER_SIZE:]
        for job_list, tile, programs in work.launches:
            self._launch(
                attention_kernel, (kv_heads, programs),
                queries, turned, cache, sinks, out, None if job_list is AttentionJobList.TILES else partials,
                work.plan, int(job_list), first_partials,
                batch.positions, batch.query_starts, batch.page_starts, batch.pages, *listing, *(far or ReRopeInputs()),
                (cap or heads.scale) * math.log2(math.e), heads.scale / (cap or 1), window,
                KV=kv_heads, GROUP=group, CAPPED=bool(cap), CAUSAL=heads.causal, WINDOWED=bool(heads.window),
                CODED=heads.kv_quant_id, QUERIES=tile.queries, KEYS=min(64, max(16, 16384 // key_bytes)),
                TURNING=heads.size - size, TURNING_WIDTH=padded_width(heads.size - size), **shape,
                num_warps=tile.warps, num_stages=min(tile.stages, most_stages),
            )  # fmt: skip
        if work.partials:
            self._launch(
                merge_splits_kernel, (work.sequences, heads.queries), partials, sinks, out, first_partials,
                batch.positions, batch.query_starts, *listing[:2], window, **shape, num_warps=1,
            )  # fmt: skip
        return out
