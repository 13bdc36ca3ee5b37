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
from shoal.kernels.cuda.attention.kv_store import latent_row_option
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
_MAX_PROGRAMS = 65535  # in the second dimension of a grid


class ReRopeInputs(NamedTuple):
    """The queries for far keys, the RoPE table and the window, as `LongContextOps.rerope_attention` takes them."""

    queries: Tensor | None = None
    rotations: Tensor | None = None
    window: int = 0


class AttentionImpl(Protocol):
    """An implementation of paged attention."""

    name: str

    def plan(self, specs: list[Heads], host: HostBatch, batch: Batch[Tensor], static: Capacity | None) -> None:
        """Prepares a step for each kind of attention layer in the model, as part of `Backend.prepare`."""

    def run(self, queries: Tensor, heads: Heads, cache: Tensor, batch: Batch[Tensor]) -> Tensor:
        """Implements `Backend.attention` for the step that was planned last."""


@dataclass(frozen=True)
class _PlannedAttention:
    """Holds the jobs of one kind of layer for a step, and the launches that run them."""

    plan: Tensor
    num_seqs: int
    num_partials: int  # partial results to allocate
    launches: list[tuple[AttentionJobList, AttentionTile, int]]  # the int is the programs for each KV head


class TritonAttention:
    """The `AttentionImpl` that uses Shoal's Triton kernels, which are batch-invariant."""

    name = "triton"

    def __init__(self, backend: Backend, launch: KernelLauncher, target: GpuTarget, tuner: KernelTuner) -> None:
        self._backend = backend
        self._launch = launch
        self._target = target
        self._tuner = tuner
        self._tilings: dict[Heads, AttentionTiling] = {}
        self._planned: dict[Heads, _PlannedAttention] = {}
        # Graphs hold the addresses of the tensors in these two, so they are never replaced.
        self._plan_buffers: dict[tuple[Heads, Capacity], Tensor] = {}
        self._selected_key_plans: dict[tuple[Heads, int, int], _PlannedAttention] = {}
        self.max_seq_len = 0  # no sequence of the planned step, or of any that its graph may replay, has more keys

    def plan(self, specs: list[Heads], host: HostBatch, batch: Batch[Tensor], static: Capacity | None) -> None:
        inputs = self._plan_inputs(host)
        self.max_seq_len = static.table * self._backend.page_size if static else int(inputs.positions.max()) + 1
        for heads in specs:
            layer_inputs = inputs._replace(is_sparse=None) if heads.sheds else inputs
            self._planned[heads] = self._plan(heads, self._tiling(heads), layer_inputs, self.max_seq_len, static)

    def run(
        self,
        queries: Tensor,
        heads: Heads,
        cache: Tensor,
        batch: Batch[Tensor],
        sinks: Tensor | None = None,
        q_pe: Tensor | None = None,
        lists: SelectedPages | None = None,
        far: ReRopeInputs | None = None,
        lookahead: Tensor | None = None,
    ) -> Tensor:
        """Runs attention for the planned step. `q_pe` selects MLA, `lists` sparse attention, and `far` ReRoPE.

        `lookahead` is as `Backend.attention_with_lookahead` takes it.
        """
        return self._attend(self._planned[heads], queries, heads, cache, batch, sinks, q_pe, lists, far, lookahead)

    def run_selected_keys(
        self, queries: Tensor, q_pe: Tensor, chosen: Tensor, heads: Heads, cache: Tensor, batch: Batch[Tensor]
    ) -> Tensor:
        """Implements `Backend.chosen_attention`, by treating each token as a sequence whose pages have one key each."""
        num_tokens, top = chosen.shape
        planned = self._selected_key_plans.get((heads, num_tokens, top))
        if planned is None:  # it is planned for full lists, and jobs beyond the end of a shorter one do nothing
            full = AttentionPlanInputs(
                np.arange(num_tokens + 1, dtype=np.int32), np.full(num_tokens, top - 1, np.int32)
            )
            planned = self._plan(heads, self._tiling(heads), full, top, None)
            if self._backend.in_graph:
                self._selected_key_plans[heads, num_tokens, top] = planned
        starts = torch.arange(num_tokens + 1, dtype=torch.int32, device=chosen.device)
        last = batch.positions.clamp(max=top - 1)
        batch = replace(batch, positions=last, query_starts=starts, page_starts=starts * top, pages=chosen)
        return self._attend(planned, queries, heads, cache, batch, q_pe=q_pe, page_size=1)

    def _plan_inputs(self, host: HostBatch) -> AttentionPlanInputs:
        fields = (host.query_starts, host.positions, host.page_starts, host.pages)
        starts, positions, page_starts, pages = (np.frombuffer(field, np.int32) for field in fields)
        is_sparse = np.frombuffer(host.notes, np.int32) >= 0
        if is_sparse.any():
            return AttentionPlanInputs(starts, positions, is_sparse=is_sparse)
        return AttentionPlanInputs(
            starts, positions, tables=HostPageTables(page_starts, pages, self._backend.page_size)
        )

    def _tiling(self, heads: Heads) -> AttentionTiling:
        """Returns the tiling for a kind of layer, which the tuner chooses at the first call."""

        def attend(
            tiling: AttentionTiling, host: HostBatch, batch: Batch[Tensor], queries: Tensor, cache: Tensor
        ) -> Tensor:
            planned = self._plan(heads, tiling, self._plan_inputs(host), max(host.positions) + 1, None)
            return self._attend(planned, queries, heads, cache, batch)

        if heads not in self._tilings:
            variants = tiling_variants(heads, self._backend.dtype, self._target)
            problem = ("attention", heads, self._backend.dtype)
            self._tilings[heads] = self._tuner.choose(
                problem, variants, lambda: new_attention_trial(self._backend, heads, attend)
            )
        return self._tilings[heads]

    def _plan(
        self,
        heads: Heads,
        tiling: AttentionTiling,
        batch: AttentionPlanInputs,
        max_seq_len: int,
        static: Capacity | None,
    ) -> _PlannedAttention:
        """Plans one kind of layer's jobs, and uploads the plan.

        With `static`, the launches depend only on the batch's bucket, and the plan goes to a fixed address.
        """
        num_tokens = len(batch.positions)
        num_seqs = len(batch.query_starts) - 1
        group = query_heads_per_program(heads)
        kv_heads = heads.queries // group
        narrow, wide = (tiling.few, tiling.few) if num_seqs <= FEW_SEQUENCES else (tiling.narrow, tiling.wide)
        splits = math.ceil(max_seq_len / KEYS_PER_SPLIT)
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
            partials = min(num_seqs * splits, limits.max_partials)
            decode_bucket = num_tokens == num_seqs and bool(
                (batch.query_starts[1:] - batch.query_starts[:-1] == 1).all()
            )
            # Any sequence might need one more tile job, but few do, and a program with no job still takes time.
            tile_jobs = min(num_seqs, one_wave)
            if not decode_bucket:
                tile_jobs += num_tokens // limits.tile_rows
            elif num_seqs * splits <= limits.max_partials:
                tile_jobs = 0
            may_be_wide = limits.can_share_splits and splits > 1 and limits.wide_rows > limits.narrow_rows
            narrow_jobs = partials
            wide_jobs = partials if may_be_wide else 0
            if (heads, static) not in self._plan_buffers:
                size = max_plan_size(static.rows, static.sequences, min(static.sequences * splits, limits.max_partials))
                self._plan_buffers[heads, static] = torch.zeros(size, dtype=torch.int32, device=self._backend.device)
            device_plan = self._plan_buffers[heads, static]
            self._backend.upload_into(device_plan, plan.data)
        else:
            partials = plan.num_partials
            tile_jobs, narrow_jobs, wide_jobs = plan.job_counts
            device_plan = self._backend.upload(plan.data)

        # A program loops over jobs, so any count of programs is right. These fill the GPU without many idle ones.
        two_waves = 2 * one_wave + 2
        narrow_programs = two_waves if narrow.queries >= 64 else num_seqs + 1024 // kv_heads
        launches = [
            (AttentionJobList.TILES, tiling.prompt, min(tile_jobs, _MAX_PROGRAMS)),
            (AttentionJobList.WIDE_SPLITS, wide, min(wide_jobs, two_waves)),
            (AttentionJobList.NARROW_SPLITS, narrow, min(narrow_jobs, narrow_programs, _MAX_PROGRAMS)),
        ]
        return _PlannedAttention(device_plan, num_seqs, partials, [launch for launch in launches if launch[2]])

    def _attend(
        self,
        planned: _PlannedAttention,
        queries: Tensor,
        heads: Heads,
        cache: Tensor,
        batch: Batch[Tensor],
        sinks: Tensor | None = None,
        q_pe: Tensor | None = None,
        lists: SelectedPages | None = None,
        far: ReRopeInputs | None = None,
        lookahead: Tensor | None = None,
        page_size: int | None = None,
    ) -> Tensor:
        """Launches the planned jobs, and then merges any partial results."""
        size = heads.latent or heads.size
        group = query_heads_per_program(heads)
        kv_heads = heads.queries // group
        window = heads.window or _NO_WINDOW
        cap = heads.soft_cap
        key_bytes = padded_width(size) * queries.itemsize * (2 if far else 1)
        max_stages = 2 if far else math.inf
        if key_bytes > 1024:
            max_stages = 1
        sparse_args = (
            (batch.notes, lists.lengths, lists.pages, lists.pages.shape[2]) if lists else (None, None, None, 0)
        )
        shape = {"SIZE": size, "PAGE": page_size or self._backend.page_size, "WIDTH": padded_width(size)}

        out = torch.empty_like(queries)
        partials = queries.new_empty(planned.num_partials * heads.queries * (size + PARTIAL_EXTRA), dtype=torch.float32)
        first_partials = planned.plan[PLAN_HEADER_SIZE:]
        for job_list, tile, programs in planned.launches:
            # A split job is for a sequence with one token in the step, which has no later token to see.
            is_tile_job = job_list is AttentionJobList.TILES
            self._launch(
                attention_kernel, (kv_heads, programs),
                queries, q_pe, cache, sinks, out, None if is_tile_job else partials,
                planned.plan, int(job_list), first_partials,
                batch.positions, lookahead if is_tile_job else None, batch.query_starts, batch.page_starts, batch.pages,
                *sparse_args, *(far or ReRopeInputs()),
                (cap or heads.scale) * math.log2(math.e), heads.scale / (cap or 1), window,
                KV=kv_heads, GROUP=group, CAPPED=bool(cap), CAUSAL=heads.causal, WINDOWED=bool(heads.window),
                CHUNKED=heads.chunked, KV_QUANT=heads.kv_quant_id, NATIVE_FP8=self._target.has_fp8,
                LATENT_ROW=latent_row_option(heads, self._backend.dtype),
                QUERIES=tile.queries, KEYS=min(64, max(16, 16384 // key_bytes)),
                ROPE=heads.size - size, ROPE_WIDTH=padded_width(heads.size - size), **shape,
                num_warps=tile.warps, num_stages=min(tile.stages, max_stages),
            )  # fmt: skip
        if planned.num_partials:
            self._launch(
                merge_splits_kernel, (planned.num_seqs, heads.queries), partials, sinks, out, first_partials,
                batch.positions, batch.query_starts, *sparse_args[:2], window,
                CHUNKED=heads.chunked, **shape, num_warps=1,
            )  # fmt: skip
        return out
