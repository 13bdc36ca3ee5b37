"""Implements the operations of `Backend` as calls into the C++ kernels in `csrc/`. `runtime.py` makes the calls.

Weights are packed into *panels* of 32 outputs (see csrc/linear.h). csrc/attention/cache.h lays out a KV page.
Attention reads keys and values once for each group of query heads, and once for each 256 tokens that sequences share.

With SmolLM2-135M on two Zen 5 cores, one stream's step takes 7 ms, of which 6 go to reading weights. A decode step of
32 streams takes 20 ms (matrix products 11, attention 6, Python 2). A prompt of 2,048 tokens takes 0.8 s (matrix
products 0.53, attention 0.26).
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.kernels.backend import ModelTraits
from shoal.kernels.batch import Batch
from shoal.kernels.cpu.block_attention import CpuBlockAttentionOps
from shoal.kernels.cpu.compressed_attention import CpuCompressedAttentionOps
from shoal.kernels.cpu.gated_residual import CpuGatedResidualOps, CpuNgramOps
from shoal.kernels.cpu.hyper_connections import CpuHyperConnectionOps
from shoal.kernels.cpu.long_context import CpuLongContextOps
from shoal.kernels.cpu.memory import HugePageArena, new_tensor
from shoal.kernels.cpu.runtime import PANEL_WIDTH, CpuRuntime
from shoal.kernels.cpu.shm_collectives import ShmCollective, ShmDispatcher
from shoal.kernels.distributed.collective import Collective
from shoal.kernels.distributed.peers import RankPeers
from shoal.kernels.distributed.token_dispatcher import TokenDispatcher
from shoal.kernels.interface.attention import HeadNorms
from shoal.kernels.interface.block_attention import BlockAttentionOps
from shoal.kernels.interface.compressed_attention import CompressedAttentionOps
from shoal.kernels.interface.dense import Matrix, QuantizedWeight
from shoal.kernels.interface.gated_residual import GatedResidualOps
from shoal.kernels.interface.hyper_connections import HyperConnectionOps
from shoal.kernels.interface.latent_attention import ChosenKeys, LatentNorm
from shoal.kernels.interface.long_context import LongContextOps
from shoal.kernels.interface.lora import LoraBatch, MoELoraBatch
from shoal.kernels.interface.moe import ExpertPool
from shoal.kernels.interface.ngram_embedding import NgramOps
from shoal.kernels.interface.quantization import QuantFormat, quant_kernel_args
from shoal.kernels.interface.recurrent import KimiDeltaInputs, RecurrentWeights
from shoal.kernels.interface.shapes import (
    PAD_MULTIPLE,
    POOLING_OUTPUTS,
    SILU,
    DispatchShape,
    GatedActivation,
    Heads,
    RecurrentLayerShape,
    Routing,
)
from shoal.kernels.reference.quantization import pack_weight

REVISION = 1  # raise it with any change that moves a bit of any result, or a byte within a KV page

# The kernels' limits, repeated from csrc/.
_WIDEST_VECTOR = 16
_MAX_HEAD = 256
_MAX_ATTENTION_HEAD = 512
_MAX_PACKED_PARTS = 3
_MAX_LATENT = 576
_MAX_GROUP = 96
_MAX_EXPERTS = 1024
_MAX_TAPS = 8


def open_cpu(config: EngineConfig, model: ModelTraits) -> "CpuBackend":
    """Creates the CPU backend, or raises `StartupError` for an option that it lacks. float16 models run in bfloat16."""
    if config.dtype == "float16":
        raise StartupError("the CPU kernels do not compute in float16; use --dtype bfloat16 or float32")
    if config.cpu_offload_gb:
        raise StartupError("--cpu-offload-gb is for accelerators: on the CPU all weights are in host memory already")
    if config.all2all_backend == "deepep":
        raise StartupError("--all2all-backend deepep is for --device cuda, and this is cpu")
    dtype = torch.bfloat16 if model.dtype == torch.float16 else model.dtype
    return CpuBackend(dtype, config.cpu_isa, config.cpu_threads)


def _check_widths(*widths: int) -> None:
    for width in widths:
        if width % _WIDEST_VECTOR:
            raise StartupError(f"the CPU kernels need layer widths in multiples of 16, not {width}")


def _in_whole_panels(outputs: int) -> int:
    return math.ceil(outputs / PANEL_WIDTH) * PANEL_WIDTH


def _expert_part_sizes(pool: ExpertPool) -> list[int]:
    """Returns the sizes of the four parts of a cell: gate_up, down, and the bias of each, which may be empty."""
    gate_up_row_size, down_row_size = pool.row_sizes()
    up_outputs = _in_whole_panels(pool.up_outputs)
    down_outputs = _in_whole_panels(pool.width)
    bias_sizes = [up_outputs, down_outputs] if pool.biased else [0, 0]
    return [up_outputs * gate_up_row_size, down_outputs * down_row_size, *bias_sizes]


def _lora_args(updates: LoraBatch) -> tuple[Tensor | int, ...]:
    """Returns one site's LoRA operands as the arguments that csrc/lora.h takes."""
    return updates.rows, updates.table, updates.addresses, *updates.kernel_sizes


def _recurrence_args(
    own: RecurrentWeights, rule: RecurrentLayerShape, batch: Batch[Tensor]
) -> tuple[Tensor | float, ...]:
    """Returns the arguments that `Recur` in csrc/recurrent/recurrent.h takes between its product and its states."""
    layout = (batch.positions, batch.query_starts, batch.slots, batch.page_starts, batch.pages)
    weights = (own.taps, own.tap_bias, own.rates, own.step_bias, own.skips, own.gains)
    shape = (rule.heads, rule.groups, rule.key, rule.value, rule.first_head, rule.delta, rule.gate_first)
    return *layout, *weights, *shape, rule.sigmoid_gate, *rule.step_limits


def _in_panel_order(gated_bias: Tensor) -> Tensor:
    """Reorders a gated matrix's bias to match its panels, each of which has 16 gate outputs and then 16 up outputs."""
    return gated_bias.view(2, -1, PANEL_WIDTH // 2).transpose(0, 1).flatten()


class CpuBackend(CpuRuntime):
    """The batch-invariant backend for CPUs. It is not thread-safe; another thread needs a `twin`."""

    page_size = 16
    invariant = True
    captures_adapters = True

    @property
    def numerics(self) -> str:
        return f"cpu/{self.isa}/{REVISION}/{str(self.dtype).removeprefix('torch.')}"

    def new_matrix(self, outputs: int, inputs: int, *, bias: bool = False, gated: bool = False) -> Matrix:
        return self.new_coded_matrix(outputs, inputs, None, bias=bias, gated=gated)

    def new_coded_matrix(
        self, outputs: int, inputs: int, coding: QuantFormat | None, *, bias: bool, gated: bool
    ) -> Matrix:
        _check_widths(inputs, outputs // 2 if gated else 0)
        panels = math.ceil(outputs / PANEL_WIDTH)
        row_size = coding.line_bytes(inputs) // self.dtype.itemsize if coding else inputs
        data = self._weights.tensor((panels, row_size * PANEL_WIDTH), self.dtype)
        return Matrix(data, torch.zeros(panels * PANEL_WIDTH) if bias else None, outputs, inputs, gated, coding)

    def pack_quantized(self, quant_format: QuantFormat, weight: QuantizedWeight) -> Tensor:
        return pack_weight(quant_format, weight)

    def fill(self, matrix: Matrix, weight: Tensor, bias: Tensor | None = None) -> None:
        self.fill_parts(matrix, [weight], bias)

    def fill_parts(self, matrix: Matrix, parts: Sequence[Tensor], bias: Tensor | None = None) -> None:
        if len(parts) > _MAX_PACKED_PARTS or any(len(part) % (PANEL_WIDTH // 2) for part in parts[:-1]):
            parts = [torch.cat(tuple(parts))]
        line_bytes = matrix.data[0].nbytes // PANEL_WIDTH
        width = line_bytes if parts[0].dtype == torch.uint8 else matrix.inputs
        if sum(map(len, parts)) != matrix.outputs or any(part.shape[1:] != (width,) for part in parts):
            shapes = " and ".join(str(list(part.shape)) for part in parts)
            raise ValueError(f"a {shapes} weight cannot fill [{matrix.outputs}, {matrix.inputs}]")
        lines = [self._as_lines(part, matrix.coding, line_bytes) for part in parts]
        absent = [None] * (_MAX_PACKED_PARTS - len(lines))
        self.call_native("pack", *lines, *absent, matrix.data, matrix.gated)
        if matrix.bias is not None and bias is not None:
            matrix.bias[: matrix.outputs] = _in_panel_order(bias) if matrix.gated else bias

    def _as_lines(self, weight: Tensor, quant_format: QuantFormat | None, line_bytes: int) -> Tensor:
        """Returns a weight's rows as they are stored in panels, after quantizing them if need be."""
        if weight.dtype == torch.uint8:  # from `pack_quantized`
            return weight.contiguous().view(self.dtype)
        weight = weight.to(self.dtype).contiguous()
        if not quant_format:
            return weight
        lines = torch.empty(len(weight), line_bytes, dtype=torch.uint8)
        self.call_native("quantize", weight, *quant_kernel_args(quant_format), lines)
        return lines.view(self.dtype)

    def new_cache(self, pages: int, heads: Heads) -> Tensor:
        if heads.latent:
            rope_size = heads.size - heads.latent
            _check_widths(heads.latent, rope_size)
            if heads.size > _MAX_LATENT or rope_size > _MAX_HEAD:
                raise StartupError(
                    f"the CPU kernels take latent keys of up to {_MAX_LATENT} numbers, of which {_MAX_HEAD} for RoPE; "
                    f"this model has {heads.size} and {rope_size}"
                )
            itemsize = self.dtype.itemsize
            row_numel = heads.quantized_latent_row(itemsize).size // itemsize if heads.coded else heads.size
            return HugePageArena().tensor((pages, self.page_size * row_numel), self.dtype)
        if heads.size % _WIDEST_VECTOR or heads.size > _MAX_ATTENTION_HEAD or heads.group > _MAX_GROUP:
            raise StartupError(
                f"the CPU kernels need a head size in multiples of 16 up to {_MAX_ATTENTION_HEAD}, and at most "
                f"{_MAX_GROUP} query heads per KV head; this model has {heads}"
            )
        if heads.coded:
            head_numel = heads.quantized_head_bytes(self.page_size) // self.dtype.itemsize
        else:
            head_numel = 2 * self.page_size * heads.size
        return HugePageArena().tensor((pages, heads.kv * head_numel), self.dtype)

    def by_head(self, cache: Tensor, heads: Heads) -> Tensor:
        return cache.view(len(cache), heads.kv, -1)

    def new_collective(self, peers: RankPeers, rows: int, width: int, logits: tuple[int, int]) -> Collective:
        if peers.is_single_host:
            return ShmCollective(self, peers, rows, width, logits)
        return super().new_collective(peers, rows, width, logits)

    def new_dispatcher(self, peers: RankPeers, traffic: DispatchShape) -> TokenDispatcher:
        if peers.is_single_host:
            return ShmDispatcher(self, peers, traffic)
        return super().new_dispatcher(peers, traffic)

    def compressed_attention_ops(self) -> CompressedAttentionOps:
        return CpuCompressedAttentionOps(self)

    def hyper_connection_ops(self) -> HyperConnectionOps:
        return CpuHyperConnectionOps(self)

    def long_context_ops(self) -> LongContextOps:
        return CpuLongContextOps(self)

    def gated_residual_ops(self) -> GatedResidualOps:
        return CpuGatedResidualOps(self)

    def ngram_ops(self) -> NgramOps:
        return CpuNgramOps(self)

    def block_attention_ops(self) -> BlockAttentionOps:
        return CpuBlockAttentionOps(self)

    def add_partials(self, hidden: Tensor, parts: Tensor, count: int = 1) -> None:
        self.call_native("add", hidden, parts, count)

    def copy_to_buffer(self, x: Tensor, buffer: Tensor) -> None:
        self.call_native("copy", x, x.view(torch.uint8), buffer.view(torch.uint8))

    def copy_from_buffer(self, buffer: Tensor, like: Tensor) -> Tensor:
        out = self._new_result(like, buffer.shape[1], buffer.dtype)
        self.call_native("copy", like, buffer.view(torch.uint8), out.view(torch.uint8))
        return out

    def resolve_pending_tokens(self, tokens: Tensor, sampled: Tensor) -> Tensor:
        out = self._recording.new_tensor(tokens, 1, torch.int32)[:, 0] if self._recording else torch.empty_like(tokens)
        self.call_native("feed", tokens, sampled, out)
        return out

    def embed(self, tokens: Tensor, table: Matrix) -> Tensor:
        return self.embed_shard(tokens, table, 0, 1.0)

    def embed_shard(self, tokens: Tensor, table: Matrix, first: int, scale: float) -> Tensor:
        out = self._new_result(tokens, table.inputs, torch.float32)
        self.call_native(
            "embed", tokens, table.data, *quant_kernel_args(table.coding), first, table.outputs, scale, out
        )
        return out

    def rms_norm(self, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = self._new_result(hidden, hidden.shape[1], self.activation_dtype)
        self.call_native("rms_norm", hidden, weight, eps, out)
        return out

    def select_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        out = self._new_result(rows, x.shape[1], x.dtype)
        self.call_native("select", rows, x.view(torch.uint8), out.view(torch.uint8))
        return out

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        out = self._new_result(x, matrix.outputs, torch.float32)
        self._multiply("linear", x, matrix, out)
        return out

    def linear_add(self, x: Tensor, matrix: Matrix, hidden: Tensor) -> None:
        self._multiply("linear_add", x, matrix, hidden)

    def gated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        out = self._new_result(x, matrix.outputs // 2, self.activation_dtype)
        self._multiply("gated_linear", x, matrix, out)
        return out

    def qk_mean_squares(self, qkv: Tensor, heads: Heads, query_factor: float, key_factor: float) -> Tensor:
        out = self._new_result(qkv, PAD_MULTIPLE, torch.float32)
        widths = (heads.queries * heads.size, heads.kv * heads.size)
        self.call_native("qk_mean_squares", qkv, *widths, query_factor, key_factor, out)
        return out

    def normalize_qk(self, qkv: Tensor, mean_squares: Tensor, norms: HeadNorms) -> None:
        self.call_native("normalize_qk", qkv, mean_squares, norms.query, norms.key, norms.eps)

    def rope_store(
        self,
        qkv: Tensor,
        rotations: Tensor,
        norms: HeadNorms | None,
        heads: Heads,
        cache: Tensor,
        batch: Batch[Tensor],
    ) -> Tensor:
        out = self._new_result(qkv, heads.queries * heads.size, self.activation_dtype)
        norm_args = (norms.query, norms.key, norms.value, norms.eps) if norms else (None, None, None, 0.0)
        slots = batch.slots if heads.kv else None
        self.call_native(
            "rope_store", qkv, batch.positions, slots, rotations, *norm_args, cache, heads.kv_quant_id, out
        )
        return out

    def attention(self, queries: Tensor, heads: Heads, cache: Tensor, batch: Batch[Tensor]) -> Tensor:
        return self.attention_with_sinks(queries, heads, cache, batch, None)

    def attention_with_sinks(
        self, queries: Tensor, heads: Heads, cache: Tensor, batch: Batch[Tensor], sinks: Tensor | None
    ) -> Tensor:
        return self.call_attention("attention", queries, heads, cache, batch, sinks)

    def attention_with_lookahead(
        self, queries: Tensor, heads: Heads, cache: Tensor, batch: Batch[Tensor], lookahead: Tensor
    ) -> Tensor:
        return self.call_attention("attention", queries, heads, cache, batch, None, lookahead=lookahead)

    def gate(self, product: Tensor, gate: GatedActivation) -> Tensor:
        out = self._new_result(product, product.shape[1] // 2, self.activation_dtype)
        self.call_native("gate", product, False, *gate, out)
        return out

    def activation(self, x: Tensor) -> Tensor:
        if not self._recording:
            return x.to(self.activation_dtype).contiguous()
        out = self._new_result(x, x.shape[1], self.activation_dtype)
        self.call_native("cast", x, out)
        return out

    def zeros(self, like: Tensor) -> Tensor:
        out = self._new_result(like, like.shape[1], torch.float32)
        self.call_native("clear", out)
        return out

    def concatenate(self, left: Tensor, right: Tensor) -> Tensor:
        out = self._new_result(left, left.shape[1] + right.shape[1], torch.float32)
        self.copy_to_buffer(left, out)
        self.copy_to_buffer(right, out[:, left.shape[1] :])
        return out

    def add_normed(self, hidden: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
        self.call_native("add_normed", hidden, x, weight, eps)

    def scale_by_sigmoid(self, x: Tensor, logits: Tensor) -> None:
        self.call_native("scale_by_sigmoid", x, logits)

    def scale_by_position(
        self, x: Tensor, num_columns: int, positions: Tensor, scales: Tensor, period: int, offset: int
    ) -> None:
        self.call_native("scale_by_position", x, num_columns, positions, scales, period, offset)

    def soft_cap(self, x: Tensor, cap: float) -> None:
        self.call_native("soft_cap", x, cap)

    def scale_columns(self, x: Tensor, gains: Tensor) -> None:
        self.call_native("scale_columns", x, gains)

    def sigmoid_gate(self, x: Tensor, logits: Tensor) -> None:
        self.call_native("sigmoid_gate", x, logits)

    def squared_relu(self, product: Tensor) -> Tensor:
        out = self._new_result(product, product.shape[1], self.activation_dtype)
        self.call_native("squared_relu", product, out)
        return out

    def new_states(self, pages: int, rule: RecurrentLayerShape) -> Tensor:
        _check_widths(rule.key, rule.value)
        if max(rule.key, rule.value) > _MAX_HEAD or rule.taps > _MAX_TAPS:
            raise StartupError(
                f"the CPU kernels take recurrent states of up to {_MAX_HEAD} by {_MAX_HEAD}, and convolutions of up to "
                f"{_MAX_TAPS} taps; this model has {rule.key} by {rule.value}, and {rule.taps}"
            )
        return HugePageArena().tensor((pages, rule.state_size), torch.float32)

    def recur(
        self, product: Tensor, own: RecurrentWeights, rule: RecurrentLayerShape, states: Tensor, batch: Batch[Tensor]
    ) -> tuple[Tensor, Tensor]:
        conv_output = self._new_result(product, rule.conv_channels, torch.float32)
        out = self._new_result(product, rule.intermediate_size, torch.float32)
        squares = self._new_result(product, rule.num_square_sum_columns, torch.float32)
        self.call_native("recur", product, *_recurrence_args(own, rule, batch), states, conv_output, out, squares)
        return out, squares

    def kimi_delta_attention(
        self,
        inputs: KimiDeltaInputs,
        own: RecurrentWeights,
        rule: RecurrentLayerShape,
        states: Tensor,
        batch: Batch[Tensor],
    ) -> Tensor:
        qkv = inputs.qkv
        conv_output = self._new_result(qkv, rule.conv_channels, torch.float32)
        unnormed = self._new_result(qkv, rule.intermediate_size, torch.float32)
        out = self._new_result(qkv, rule.intermediate_size, self.activation_dtype)
        shared = (qkv, *_recurrence_args(own, rule, batch), states, conv_output, unnormed, None)
        self.call_native("kimi_delta", *shared, inputs.steps, inputs.strengths, rule.min_log_decay, rule.eps, out)
        return out

    def normalize_heads(self, x: Tensor, squares: Tensor, rule: RecurrentLayerShape) -> Tensor:
        out = self._new_result(x, rule.intermediate_size, self.activation_dtype)
        self.call_native("normalize_heads", x, squares, rule.value, rule.first_head, rule.together, rule.eps, out)
        return out

    def latent_store(
        self,
        q: Tensor,
        kv: Tensor,
        rotations: Tensor,
        norm: LatentNorm,
        heads: Heads,
        cache: Tensor,
        batch: Batch[Tensor],
    ) -> tuple[Tensor, Tensor]:
        q_pe_size = heads.queries * rotations.shape[1]
        q_nope = self._new_result(q, q.shape[1] - q_pe_size, self.activation_dtype)
        q_pe = self._new_result(q, q_pe_size, self.activation_dtype)
        layout = (batch.positions, batch.slots)
        self.call_native(
            "latent_store", q, kv, *layout, rotations, norm.weight, norm.eps, cache, heads.kv_quant_id, q_nope, q_pe
        )
        return q_nope, q_pe

    def linear_by_head(self, x: Tensor, matrix: Matrix) -> Tensor:
        head_outputs = matrix.outputs * matrix.inputs // x.shape[1]
        if head_outputs % PANEL_WIDTH:
            raise StartupError(
                f"the CPU kernels need latents and their values in multiples of {PANEL_WIDTH}, not {head_outputs}"
            )
        out = self._new_result(x, matrix.outputs, self.activation_dtype)
        self._multiply("linear_by_head", x, matrix, out)
        return out

    def latent_attention(
        self, queries: Tensor, turned: Tensor, heads: Heads, cache: Tensor, batch: Batch[Tensor]
    ) -> Tensor:
        return self.chosen_attention(queries, turned, None, heads, cache, batch)

    def choose_keys(
        self, q: Tensor, k: Tensor, weights: Tensor, rotations: Tensor, top: int, cache: Tensor, batch: Batch[Tensor]
    ) -> Tensor:
        if k.shape[1] > _MAX_HEAD:
            raise StartupError(f"the CPU kernels take an index_head_dim of up to {_MAX_HEAD}, not {k.shape[1]}")
        rotated_q = self._new_result(q, q.shape[1], self.activation_dtype)
        chosen = self._new_result(q, top, torch.int32)
        layout = (batch.positions, batch.slots, batch.query_starts, batch.page_starts, batch.pages)
        self.call_native("choose_keys", q, k, weights, rotations, *layout, cache, rotated_q, chosen)
        return chosen

    def pool_keys(self, k: Tensor, gates: Tensor, bias: Tensor, cache: Tensor, batch: Batch[Tensor]) -> None:
        if k.shape[1] > _MAX_HEAD:
            raise StartupError(f"the CPU kernels take an index_head_dim of up to {_MAX_HEAD}, not {k.shape[1]}")
        _check_widths(k.shape[1])
        self.call_native("pool_keys", k, gates, bias, batch.slots, cache)

    def choose_pools(
        self, q: Tensor, weights: Tensor, top: int, pool_size: int, cache: Tensor, batch: Batch[Tensor]
    ) -> ChosenKeys:
        chosen = self._new_result(q, top + pool_size - 1, torch.int32)
        last = self._new_result(q, 1, torch.int32)[:, 0]
        layout = (batch.positions, batch.query_starts, batch.page_starts, batch.pages)
        self.call_native("choose_pools", q, weights, *layout, cache, pool_size, chosen, last)
        return ChosenKeys(chosen, last)

    def chosen_attention(
        self, queries: Tensor, turned: Tensor, chosen: Tensor | None, heads: Heads, cache: Tensor, batch: Batch[Tensor]
    ) -> Tensor:
        out = self._new_result(queries, queries.shape[1], self.activation_dtype)
        layout = (batch.positions, batch.query_starts, batch.page_starts, batch.pages, chosen)
        self.call_native(
            "latent_attention", queries, turned, *layout, cache, heads.kv_quant_id, heads.queries, heads.scale, out
        )
        return out

    def layer_norm(self, hidden: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        out = self._new_result(hidden, hidden.shape[1], self.activation_dtype)
        self.call_native("layer_norm", hidden, weight, bias, eps, out)
        return out

    def gelu(self, product: Tensor) -> Tensor:
        out = self._new_result(product, product.shape[1], self.activation_dtype)
        self.call_native("gelu", product, out)
        return out

    def pool(self, x: Tensor, batch: Batch[Tensor]) -> Tensor:
        out = self._new_result(batch.outputs, len(POOLING_OUTPUTS) * x.shape[1], torch.float32)
        self.call_native("pool", x, batch.query_starts, out)
        return out

    def new_experts(self, cells: int, width: int, inner: int) -> ExpertPool:
        return self.new_coded_experts(cells, width, inner, None, SILU, biased=False)

    def new_biased_experts(self, cells: int, width: int, inner: int, gate: GatedActivation) -> ExpertPool:
        return self.new_coded_experts(cells, width, inner, None, gate, biased=True)

    def new_coded_experts(
        self,
        cells: int,
        width: int,
        inner: int,
        codings: tuple[QuantFormat, QuantFormat] | None,
        gate: GatedActivation | None,
        biased: bool,
    ) -> ExpertPool:
        _check_widths(width, inner)
        pool = ExpertPool(torch.empty(0, dtype=self.dtype), width, inner, gate, biased, codings)
        return replace(pool, data=HugePageArena().tensor((cells, sum(_expert_part_sizes(pool))), self.dtype))

    def fill_expert(self, pool: ExpertPool, cell: int, gate_up: Tensor, down: Tensor) -> None:
        gate_up_data, down_data, _, _ = pool.data[cell].split(_expert_part_sizes(pool))
        gate_up_row_size, down_row_size = pool.row_sizes()
        gate_up_format, down_format = pool.codings or (None, None)
        gate_up_panels = gate_up_data.view(-1, gate_up_row_size * PANEL_WIDTH)
        down_panels = down_data.view(-1, down_row_size * PANEL_WIDTH)
        self.fill(Matrix(gate_up_panels, None, pool.up_outputs, pool.width, bool(pool.gate), gate_up_format), gate_up)
        self.fill(Matrix(down_panels, None, pool.width, pool.inner, False, down_format), down)

    def fill_biases(self, pool: ExpertPool, cell: int, gate_up: Tensor, down: Tensor) -> None:
        _, _, gate_up_bias, down_bias = pool.data[cell].split(_expert_part_sizes(pool))
        gate_up_bias[:] = _in_panel_order(gate_up)
        down_bias[: pool.width] = down

    def route(self, logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
        ids = self._new_result(logits, routing.top_k, torch.int32)
        return ids, self._route(logits, bias, routing, ids, chooses=True)

    def weigh_experts(self, logits: Tensor, ids: Tensor, routing: Routing) -> Tensor:
        return self._route(logits, None, routing, ids, chooses=False)

    def _route(self, logits: Tensor, bias: Tensor | None, routing: Routing, ids: Tensor, chooses: bool) -> Tensor:
        """Returns the weights of the experts `ids`, which it first writes if it `chooses`."""
        if logits.shape[1] > _MAX_EXPERTS:
            raise StartupError(f"the CPU kernels take up to {_MAX_EXPERTS} experts in a layer, not {logits.shape[1]}")
        weights = self._new_result(logits, routing.top_k, torch.float32)
        options = (routing.sqrt_softplus, routing.sigmoid, routing.groups, routing.top_groups, routing.best_alone)
        self.call_native("route", logits, bias, chooses, *options, routing.normalize, routing.scale, ids, weights)
        return weights

    def scale_by_expert(self, weights: Tensor, ids: Tensor, scales: Tensor) -> None:
        self.call_native("scale_by_expert", weights, ids, scales)

    def weigh_inputs(self, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        out = self._new_result(x, x.shape[1], self.activation_dtype)
        ones = self._new_result(x, 1, torch.float32)
        self.call_native("weigh_inputs", x, weights, out, ones)
        return out, ones

    def place(self, ids: Tensor, real: Tensor, copies: Tensor, counts: Tensor, share: tuple[int, int]) -> Tensor:
        slots = self._new_result(ids, ids.shape[1], torch.int32)
        self.call_native("place", ids, real, copies, counts, *share, slots)
        return slots

    def experts(
        self, x: Tensor, slots: Tensor, pool: ExpertPool, cells: Tensor, first: int, out: Tensor | None = None
    ) -> Tensor:
        return self.adapted_experts(x, slots, pool, cells, first, out, None)

    def adapted_experts(
        self,
        x: Tensor,
        slots: Tensor,
        pool: ExpertPool,
        cells: Tensor,
        first: int,
        out: Tensor | None,
        updates: MoELoraBatch | None,
    ) -> Tensor:
        top_k = slots.shape[1]
        intermediate = self._new_result(slots, top_k * self.padded_width(pool.inner), self.activation_dtype)
        if out is None:
            out = self._new_result(slots, top_k * pool.width, self.activation_dtype)
        gate_up_format, down_format = pool.codings or (None, None)
        down_input = intermediate
        if down_format and down_format.quantizes_activations:
            down_input = self._new_int8_activations(slots, pool.inner, down_format, top_k)
        gate_up_input = self._product_input(x, gate_up_format)
        formats = (*quant_kernel_args(gate_up_format), *quant_kernel_args(down_format))
        pool_args = (pool.data, pool.inner, pool.biased, bool(pool.gate), *(pool.gate or SILU), *formats)
        arguments = (x, slots, cells, first, *pool_args, gate_up_input, intermediate, down_input, out)
        if updates:
            gate_up_deltas = self._new_result(slots, top_k * _in_whole_panels(pool.up_outputs), torch.float32)
            sites = (*_lora_args(updates.gate_up), *_lora_args(updates.down))
            self.call_native("adapted_experts", *arguments, *sites, updates.experts, gate_up_deltas)
        else:
            self.call_native("experts", *arguments)
        return out

    def combine(self, results: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
        out = self._new_result(slots, results.shape[1] // slots.shape[1], torch.float32)
        self.call_native("combine", results, slots, weights, out)
        return out

    def new_block(self, size: int) -> Tensor:
        return new_tensor(size, self.dtype)

    def arrange_factor(self, factor: Tensor) -> Tensor:
        """Lays a factor out as strips of 16 outputs, each [32-bit words along the inputs, 16]."""
        words: Tensor = factor.contiguous().view(torch.int32).unflatten(-2, (-1, PAD_MULTIPLE))
        return words.transpose(-1, -2).flatten(-3).view(self.dtype)

    def add_updates(self, out: Tensor, x: Tensor, updates: LoraBatch) -> None:
        self.call_native("add_updates", x, None, 0, *_lora_args(updates), False, out)

    def add_token_updates(self, hidden: Tensor, tokens: Tensor, first: int, updates: LoraBatch) -> None:
        self.call_native("add_updates", None, tokens, first, *_lora_args(updates), False, hidden)

    def adapted_gated_linear(self, x: Tensor, matrix: Matrix, updates: LoraBatch) -> Tensor:
        product = self.linear(x, matrix)
        out = self._new_result(x, matrix.outputs // 2, self.activation_dtype)
        self.call_native("add_updates", x, None, 0, *_lora_args(updates), True, product)
        self.call_native("gate", product, True, *SILU, out)
        return out

    def apply_token_bitmask(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        self.call_native("forbid", logits, rows, masks)

    def sample(self, logits: Tensor, settings: Tensor, keys: Tensor) -> Tensor:
        out = torch.empty(logits.shape[0], dtype=torch.int32)
        self.call_native("sample", logits, settings, keys, out)
        return out

    def compute_logprobs(self, logits: Tensor, tokens: Tensor, alternatives: int) -> tuple[Tensor, Tensor]:
        shape = (logits.shape[0], 1 + alternatives)
        logprobs = torch.empty(shape, dtype=torch.float32)
        ids = torch.empty(shape, dtype=torch.int32)
        self.call_native("score", logits, tokens, logprobs, ids)
        return logprobs, ids

    def log_normalizers(self, logits: Tensor) -> Tensor:
        # The kernel scores a logit of 0 that lies just past each row's end, and so is no part of the row's sum.
        rows, size = logits.shape
        padded = torch.nn.functional.pad(logits, (0, 1))
        logprobs, _ = self.compute_logprobs(padded[:, :size], torch.full((rows,), size, dtype=torch.int32), 0)
        return -logprobs[:, 0]

    def _multiply(self, name: str, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        """Calls `name`, one of the matrix products in csrc/linear.h."""
        inputs = self._product_input(x, matrix.coding, matrix.order, matrix.gains)
        self.call_native(name, inputs, matrix.data, *quant_kernel_args(matrix.coding), matrix.bias, matrix.inputs, out)

    def _product_input(
        self, x: Tensor, quant_format: QuantFormat | None, order: Tensor | None = None, gains: Tensor | None = None
    ) -> Tensor:
        """Returns the activation `x` as a product with weights of that format reads it: as it is, or in int8."""
        if not (quant_format and quant_format.quantizes_activations):
            return x
        out = self._new_int8_activations(x, x.shape[1], quant_format)
        self.call_native("round_rows", x, quant_format.activation_group_size, order, gains, out)
        return out

    def _new_int8_activations(
        self, like: Tensor, inputs: int, quant_format: QuantFormat, vectors_per_row: int = 1
    ) -> Tensor:
        """Allocates int8 activations as csrc/rounded.h lays them out: each group's bytes, its scale and its sum."""
        group_size = quant_format.activation_group_size
        vector_bytes = inputs // group_size * (group_size + 8)
        vector_numel = vector_bytes // self.activation_dtype.itemsize
        return self._new_result(like, vectors_per_row * vector_numel, self.activation_dtype)
