"""Implements every operation of `Backend` in plain torch. It is correct on any device, but not fast or batch-invariant.

A weight is stored as [outputs, inputs], and a KV page as [keys or values, tokens, KV heads, head size]. Where a method
calls `ReferenceBackend.method(self, ...)`, it needs the plain version even if a subclass overrides that method.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from shoal.kernels.backend import Backend
from shoal.kernels.batch import Batch, Capacity
from shoal.kernels.interface.attention import HeadNorms
from shoal.kernels.interface.block_attention import BlockAttentionOps
from shoal.kernels.interface.compressed_attention import CompressedAttentionOps
from shoal.kernels.interface.dense import Matrix, QuantizedWeight
from shoal.kernels.interface.device import ForwardFn, ReplayFn
from shoal.kernels.interface.gated_residual import GatedResidualOps
from shoal.kernels.interface.hyper_connections import HyperConnectionOps
from shoal.kernels.interface.latent_attention import ChosenKeys, LatentNorm
from shoal.kernels.interface.long_context import LongContextOps
from shoal.kernels.interface.lora import LoraBatch, MoELoraBatch
from shoal.kernels.interface.moe import ExpertPool
from shoal.kernels.interface.ngram_embedding import NgramOps
from shoal.kernels.interface.quantization import QuantFormat
from shoal.kernels.interface.recurrent import KimiDeltaInputs, RecurrentWeights
from shoal.kernels.interface.shapes import (
    ALL_FEATURES,
    FEATURE_BLOCK_ATTENTION,
    FEATURE_CHUNKED_ATTENTION,
    FEATURE_GATED_RESIDUAL,
    FEATURE_LOOKAHEAD,
    FEATURE_POOLED_INDEXER,
    FEATURE_QUANTIZED_LATENT_KV,
    FEATURE_SHARED_KV,
    FEATURE_SQRT_SOFTPLUS,
    FEATURE_TRANSFORMERS_BACKEND,
    FEATURE_VALUE_NORM,
    PAD_MULTIPLE,
    SILU,
    GatedActivation,
    Heads,
    RecurrentLayerShape,
    Routing,
)
from shoal.kernels.reference import (
    kv_quantization,
    moe_routing,
    pooled_indexer,
    quantization,
    recurrence,
    rounding,
    sampling,
)
from shoal.kernels.reference.block_attention import ReferenceBlockAttentionOps
from shoal.kernels.reference.compressed_attention import ReferenceCompressedAttentionOps
from shoal.kernels.reference.gated_residual import ReferenceGatedResidualOps, ReferenceNgramOps
from shoal.kernels.reference.hyper_connections import ReferenceHyperConnectionOps
from shoal.kernels.reference.long_context import ReferenceLongContextOps
from shoal.kernels.reference.lora import lora_delta, lora_expand
from shoal.kernels.replay import run_eagerly


def _gate(product: Tensor, gate: GatedActivation = SILU) -> Tensor:
    """Applies a gated activation function to `product`, whose first half is the gates g and second the values v."""
    g, v = product.chunk(2, dim=-1)
    if gate == SILU:
        return functional.silu(g) * v
    g = g.clamp(max=gate.limit)
    v = v.clamp(-gate.limit, gate.limit)
    return g * torch.sigmoid(g * (gate.linear + gate.cubic * g * g)) * (v + gate.shift)


def _apply_rope(x: Tensor, angles: Tensor) -> Tensor:
    """Rotates `x` [tokens, heads, size] by `angles` [tokens, size], which holds cosines and then sines."""
    low, high = x.chunk(2, dim=-1)
    cos, sin = angles[:, None].chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def _sequences(cache: Tensor, batch: Batch[Tensor]) -> Iterator[tuple[slice, Tensor]]:
    """Yields each sequence's slice of the batch's tokens, and a copy of its pages of `cache`."""
    token_spans = itertools.pairwise(batch.query_starts.tolist())
    page_spans = itertools.pairwise(batch.page_starts.tolist())
    for token_span, page_span in zip(token_spans, page_spans, strict=True):
        yield slice(*token_span), cache[batch.pages[slice(*page_span)]]


def _join_latent_queries(q_latent: Tensor, q_pe: Tensor, heads: Heads) -> Tensor:
    """Returns float32 queries [tokens, heads, latent size + rope size], laid out as the cached keys are."""
    return torch.cat(
        [part.float().unflatten(1, (heads.queries, part.shape[1] // heads.queries)) for part in (q_latent, q_pe)], 2
    )


class ReferenceBackend(Backend):
    """The plain-torch backend. A device plug-in derives from it, and overrides what it can do faster.

    A subclass must list the optional features that it supports in `extras`, or set that to `ALL_EXTRAS`.
    """

    # A plug-in that declares `ALL_EXTRAS` may replace latent attention with code that cannot read a quantized cache,
    # so it has to name that feature itself. So it is with those that its `rope_store`, `route` or cache would break.
    ALL_EXTRAS = ALL_FEATURES - {
        FEATURE_SQRT_SOFTPLUS,
        FEATURE_QUANTIZED_LATENT_KV,
        FEATURE_GATED_RESIDUAL,
        FEATURE_VALUE_NORM,
        FEATURE_LOOKAHEAD,
        FEATURE_CHUNKED_ATTENTION,
        FEATURE_BLOCK_ATTENTION,
        FEATURE_SHARED_KV,
        FEATURE_POOLED_INDEXER,
    }

    page_size = 16
    quant_layout: quantization.QuantLayout = quantization.LineLayout()

    def __init__(self, dtype: torch.dtype, device: str = "cpu") -> None:
        self.dtype = dtype
        self.device = torch.device(device)

    @property
    def numerics(self) -> str:
        return f"{type(self).__name__}/{self.device.type}/{self.dtype}/torch-{torch.__version__}"

    @property
    def extras(self) -> frozenset[str]:
        """Returns every feature for this class, but for a subclass only the one that no override can break.

        The inherited code for a feature relies on other members: attention sinks, for example, read the cache in the
        reference's layout. A subclass that has replaced those would silently give wrong results.
        """
        if type(self) is ReferenceBackend:
            return ALL_FEATURES
        return frozenset({FEATURE_TRANSFORMERS_BACKEND})

    @functools.cached_property
    def _activation_dtype(self) -> torch.dtype:
        """Returns the dtype of a subclass's activations, so that inherited operations give its `linear` that dtype."""
        ones = torch.ones(1, 128, device=self.device)
        return self.rms_norm(ones, ones[0], 1.0).dtype

    def free_memory(self) -> int:
        import psutil  # here, so that the CUDA path runs without it

        return psutil.virtual_memory().available

    def new_matrix(self, outputs: int, inputs: int, *, bias: bool = False, gated: bool = False) -> Matrix:
        data = torch.empty(outputs, inputs, dtype=self.dtype, device=self.device)
        return Matrix(data, torch.empty(outputs, device=self.device) if bias else None, outputs, inputs, gated)

    def fill(self, matrix: Matrix, weight: Tensor, bias: Tensor | None = None) -> None:
        if matrix.coding and weight.is_floating_point():
            weight = self.quant_layout.quantize(matrix.coding, weight.to(self.device, self.dtype))
        matrix.data.copy_(weight)
        if matrix.bias is not None and bias is not None:
            matrix.bias.copy_(bias)

    def pack_quantized(self, quant_format: QuantFormat, weight: QuantizedWeight) -> Tensor:
        return self.quant_layout.pack(quant_format, weight)

    def new_coded_matrix(self, outputs: int, inputs: int, coding: QuantFormat, *, bias: bool, gated: bool) -> Matrix:
        data = torch.empty(self.quant_layout.shape(coding, outputs, inputs), dtype=torch.uint8, device=self.device)
        return Matrix(data, torch.empty(outputs, device=self.device) if bias else None, outputs, inputs, gated, coding)

    def new_cache(self, pages: int, heads: Heads) -> Tensor:
        if heads.coded:
            if heads.latent:
                head_bytes = self.page_size * heads.quantized_latent_row(self.dtype.itemsize).size
            else:
                head_bytes = heads.quantized_head_bytes(self.page_size)
            return torch.empty(pages, heads.kv, head_bytes, dtype=torch.uint8, device=self.device)
        return torch.empty((pages, *self._page_shape(heads)), dtype=self.dtype, device=self.device)

    def by_head(self, cache: Tensor, heads: Heads) -> Tensor | None:
        if heads.coded:
            return cache
        return cache.movedim(3, 1) if cache.shape[1:] == self._page_shape(heads) else None

    def _page_shape(self, heads: Heads) -> tuple[int, ...]:
        """Returns the shape of an unquantized page. A latent cache has keys only."""
        return 1 if heads.latent else 2, self.page_size, heads.kv, heads.size

    def capture(self, forward: ForwardFn, capacity: Capacity) -> ReplayFn:
        return functools.partial(run_eagerly, self, forward)

    def compressed_attention_ops(self) -> CompressedAttentionOps:
        return ReferenceCompressedAttentionOps(self.page_size, self._activation_dtype)

    def hyper_connection_ops(self) -> HyperConnectionOps:
        return ReferenceHyperConnectionOps()

    def long_context_ops(self) -> LongContextOps:
        return ReferenceLongContextOps(self)

    def gated_residual_ops(self) -> GatedResidualOps:
        return ReferenceGatedResidualOps(self)

    def ngram_ops(self) -> NgramOps:
        return ReferenceNgramOps(self)

    def block_attention_ops(self) -> BlockAttentionOps:
        return ReferenceBlockAttentionOps(self)

    def add_partials(self, hidden: Tensor, parts: Tensor, count: int = 1) -> None:
        blocks = parts.unflatten(0, (count, len(parts) // count))[:, : len(hidden)]
        hidden += functools.reduce(torch.add, blocks)

    def copy_to_buffer(self, x: Tensor, buffer: Tensor) -> None:
        buffer[: len(x)] = x

    def copy_from_buffer(self, buffer: Tensor, like: Tensor) -> Tensor:
        return buffer[: len(like)].clone()

    def resolve_pending_tokens(self, tokens: Tensor, sampled: Tensor) -> Tensor:
        return torch.where(tokens < 0, sampled[(-1 - tokens).clamp(min=0)].clamp(min=0), tokens)

    def embed(self, tokens: Tensor, table: Matrix) -> Tensor:
        return self.quant_layout.dequantize_rows(table, tokens) if table.coding else table.data[tokens].float()

    def embed_shard(self, tokens: Tensor, table: Matrix, first: int, scale: float) -> Tensor:
        local_ids = (tokens - first).clamp(0, table.outputs - 1)
        in_shard = local_ids + first == tokens
        return torch.where(in_shard[:, None], self.embed(local_ids, table) * scale, 0)

    def rms_norm(self, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        return hidden * torch.rsqrt(hidden.square().mean(-1, keepdim=True) + eps) * weight

    def select_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x[rows]

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._product(x, matrix)

    def _product(self, x: Tensor, matrix: Matrix) -> Tensor:
        """Returns x·Wᵀ + b in float32. Unlike `linear`, no subclass overrides it."""
        bias = None if matrix.bias is None else matrix.bias.float()
        if not matrix.coding:
            return functional.linear(x.float(), matrix.data.float(), bias)
        product = self.quant_layout.product(x, matrix)
        return product if bias is None else product + bias

    def linear_add(self, x: Tensor, matrix: Matrix, hidden: Tensor) -> None:
        hidden += self.linear(x, matrix)

    def gated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return _gate(self.linear(x, matrix))

    def qk_mean_squares(self, qkv: Tensor, heads: Heads, query_factor: float, key_factor: float) -> Tensor:
        q, k, _ = qkv.split([count * heads.size for count in (heads.queries, heads.kv, heads.kv)], 1)
        means = torch.stack([q.square().sum(1) * query_factor, k.square().sum(1) * key_factor], 1)
        return functional.pad(means, (0, PAD_MULTIPLE - 2))

    def normalize_qk(self, qkv: Tensor, mean_squares: Tensor, norms: HeadNorms) -> None:
        q, k, _ = qkv.split([len(norms.query), len(norms.key), len(norms.key)], 1)
        scales = (mean_squares + norms.eps).rsqrt()
        q *= scales[:, :1] * norms.query
        k *= scales[:, 1:2] * norms.key

    def rope_store(
        self,
        qkv: Tensor,
        rotations: Tensor,
        norms: HeadNorms | None,
        heads: Heads,
        cache: Tensor,
        batch: Batch[Tensor],
    ) -> Tensor:
        q, k, v = qkv.unflatten(1, (-1, heads.size)).split([heads.queries, heads.kv, heads.kv], dim=1)
        if norms:
            q = self.rms_norm(q, norms.query, norms.eps)
            k = self.rms_norm(k, norms.key, norms.eps)
            if norms.value is not None:
                v = self.rms_norm(v, norms.value, norms.eps)
        angles = rotations[batch.positions]
        if heads.kv:
            self._store_kv(torch.stack([_apply_rope(k, angles), v], dim=1), cache, batch, heads.coded)
        return _apply_rope(q, angles).flatten(1)

    def _store_kv(self, kv: Tensor, cache: Tensor, batch: Batch[Tensor], quant_kind: str | None = None) -> None:
        """Writes `kv` [tokens, keys or values, KV heads, size] at `batch.slots`, skipping negative slots."""
        is_new = batch.slots >= 0
        slots = batch.slots[is_new]
        index = (slots // self.page_size, slice(None), slots % self.page_size)
        if quant_kind:
            cached_scales, cached_codes = kv_quantization.split_scales_and_codes(cache, self.page_size)
            scales, codes = rounding.quantize_symmetric(quant_kind, kv[is_new])
            cached_scales[index] = scales.to(cached_scales.dtype)
            cached_codes[index] = codes
        else:
            cache[index] = kv[is_new].to(cache.dtype)

    def attention(self, queries: Tensor, heads: Heads, cache: Tensor, batch: Batch[Tensor]) -> Tensor:
        return ReferenceBackend.attention_with_sinks(self, queries, heads, cache, batch, None)

    def attention_with_sinks(
        self, queries: Tensor, heads: Heads, cache: Tensor, batch: Batch[Tensor], sinks: Tensor | None
    ) -> Tensor:
        out = self._attend(queries, heads, cache, batch, sinks, torch.zeros_like(batch.positions))
        return out if sinks is None else out.to(self._activation_dtype)

    def attention_with_lookahead(
        self, queries: Tensor, heads: Heads, cache: Tensor, batch: Batch[Tensor], lookahead: Tensor
    ) -> Tensor:
        return self._attend(queries, heads, cache, batch, None, lookahead).to(self._activation_dtype)

    def _attend(
        self,
        queries: Tensor,
        heads: Heads,
        cache: Tensor,
        batch: Batch[Tensor],
        sinks: Tensor | None,
        lookahead: Tensor,
    ) -> Tensor:
        """Returns attention in float32, with all its options."""
        out = torch.empty_like(queries, dtype=torch.float32)
        for span, pages in _sequences(cache, batch):
            positions = batch.positions[span]
            length = int(positions[-1]) + 1
            if heads.coded:
                pages = kv_quantization.dequantize_kv_pages(heads.coded, pages, self.page_size)
            kv = pages.transpose(0, 1).flatten(1, 2)[:, :length].float()
            k, v = kv.repeat_interleave(heads.group, dim=2)
            q = queries[span].float().unflatten(1, (-1, heads.size))
            scores = torch.einsum("qhd,khd->hqk", q, k) * heads.scale
            if heads.soft_cap:
                scores = heads.soft_cap * torch.tanh(scores / heads.soft_cap)
            distance = positions[:, None] - torch.arange(length, device=self.device)
            if heads.causal:
                is_hidden = (distance < -lookahead[span, None]) | (distance >= (heads.window or length))
                if heads.window and heads.chunked:
                    is_hidden |= distance > positions[:, None] % heads.window
                scores.masked_fill_(is_hidden, -torch.inf)
            if sinks is not None:
                scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], 2)
            out[span] = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[:, :, :length], v).flatten(1)
        return out

    def gate(self, product: Tensor, gate: GatedActivation) -> Tensor:
        return _gate(product, gate).to(self._activation_dtype)

    def activation(self, x: Tensor) -> Tensor:
        return x.to(self._activation_dtype).contiguous()

    def zeros(self, like: Tensor) -> Tensor:
        return torch.zeros_like(like)

    def concatenate(self, left: Tensor, right: Tensor) -> Tensor:
        return torch.cat([left, right], 1)

    def add_normed(self, hidden: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
        hidden += ReferenceBackend.rms_norm(self, x, weight, eps)

    def scale_by_sigmoid(self, x: Tensor, logits: Tensor) -> None:
        x *= logits.sigmoid()

    def scale_by_position(
        self, x: Tensor, num_columns: int, positions: Tensor, scales: Tensor, period: int, offset: int
    ) -> None:
        x[:, :num_columns] *= scales[(positions + offset) // period, None]

    def soft_cap(self, x: Tensor, cap: float) -> None:
        x.div_(cap).tanh_().mul_(cap)

    def scale_columns(self, x: Tensor, gains: Tensor) -> None:
        x *= gains

    def sigmoid_gate(self, x: Tensor, logits: Tensor) -> None:
        x.copy_(x * logits.sigmoid())

    def squared_relu(self, product: Tensor) -> Tensor:
        return product.relu().square().to(self._activation_dtype)

    def new_states(self, pages: int, rule: RecurrentLayerShape) -> Tensor:
        return torch.zeros(pages, rule.state_size, device=self.device)

    def recur(
        self, product: Tensor, own: RecurrentWeights, rule: RecurrentLayerShape, states: Tensor, batch: Batch[Tensor]
    ) -> tuple[Tensor, Tensor]:
        ungated = recurrence.recurrent_scan(product, own, rule, states, batch)
        gates = product[:, rule.conv_channels :][:, : rule.intermediate_size]
        gated = ungated * (gates.sigmoid() if rule.sigmoid_gate else functional.silu(gates)).view_as(ungated)
        squares = (gated if rule.gate_first else ungated).square().sum(2)
        columns_after = rule.num_square_sum_columns - rule.heads - rule.first_head
        return gated.flatten(1) * own.gains, functional.pad(squares, (rule.first_head, columns_after))

    def kimi_delta_attention(
        self,
        inputs: KimiDeltaInputs,
        own: RecurrentWeights,
        rule: RecurrentLayerShape,
        states: Tensor,
        batch: Batch[Tensor],
    ) -> Tensor:
        outputs = recurrence.kimi_delta_scan(inputs, own, rule, states, batch)
        return ReferenceBackend.rms_norm(self, outputs, own.gains, rule.eps).flatten(1).to(self._activation_dtype)

    def normalize_heads(self, x: Tensor, squares: Tensor, rule: RecurrentLayerShape) -> Tensor:
        if heads_per_norm := rule.together:
            squares = squares[:, : rule.all_heads or rule.heads]
            means = squares.unflatten(1, (-1, heads_per_norm)).mean(2) / rule.value
            scales = (means + rule.eps).rsqrt().repeat_interleave(heads_per_norm * rule.value, 1)
            x = x * scales[:, rule.first_head * rule.value :][:, : rule.intermediate_size]
        return x.to(self._activation_dtype)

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
        angles = rotations[batch.positions]
        latent, k_pe = kv[:, None].tensor_split([heads.latent], dim=2)
        latent = ReferenceBackend.rms_norm(self, latent, norm.weight, norm.eps)
        key = torch.cat([latent, _apply_rope(k_pe, angles)], 2)
        if heads.coded:
            is_new = batch.slots >= 0
            rows = kv_quantization.quantize_latent_keys(key[is_new, 0], heads, self.dtype)
            self._rows_by_slot(cache)[batch.slots[is_new]] = rows
        else:
            self._store_kv(key[:, None], cache, batch)
        q_nope, q_pe = q.tensor_split([q.shape[1] - heads.queries * angles.shape[1]], dim=1)
        return q_nope, _apply_rope(q_pe.unflatten(1, (heads.queries, angles.shape[1])), angles).flatten(1)

    def _rows_by_slot(self, pages: Tensor) -> Tensor:
        """Returns a view of a latent cache's pages that has a row for each token."""
        return pages.view(len(pages) * self.page_size, -1)

    def _latent_keys(self, pages: Tensor, slots: Tensor | slice, heads: Heads) -> Tensor:
        """Returns the keys at `slots` in a latent cache's pages, as float32 [keys, latent size + rope size]."""
        rows = self._rows_by_slot(pages)[slots]
        return kv_quantization.dequantize_latent_keys(rows, heads, self.dtype) if heads.coded else rows.float()

    def linear_by_head(self, x: Tensor, matrix: Matrix) -> Tensor:
        inputs = x.float().unflatten(1, (-1, matrix.inputs))
        weights = matrix.data.float().unflatten(0, (inputs.shape[1], -1))
        return torch.einsum("rhi,hoi->rho", inputs, weights).flatten(1).to(self._activation_dtype)

    def latent_attention(
        self, queries: Tensor, turned: Tensor, heads: Heads, cache: Tensor, batch: Batch[Tensor]
    ) -> Tensor:
        q = _join_latent_queries(queries, turned, heads)
        out = torch.empty_like(queries, dtype=torch.float32)
        for span, pages in _sequences(cache, batch):
            positions = batch.positions[span]
            keys = self._latent_keys(pages, slice(int(positions[-1]) + 1), heads)
            is_future = positions[:, None, None] < torch.arange(len(keys), device=self.device)
            scores = (q[span] @ keys.T * heads.scale).masked_fill(is_future, -torch.inf)
            out[span] = (scores.softmax(-1) @ keys[:, : heads.latent]).flatten(1)
        return out

    def choose_keys(
        self, q: Tensor, k: Tensor, weights: Tensor, rotations: Tensor, top: int, cache: Tensor, batch: Batch[Tensor]
    ) -> Tensor:
        size = k.shape[1]
        rope_size = rotations.shape[1]
        kq = torch.cat([k, q], 1).unflatten(1, (-1, size))  # [tokens, 1 + heads, size], with the key first
        kq[:, :, :rope_size] = _apply_rope(kq[:, :, :rope_size], rotations[batch.positions])
        self._store_kv(kq[:, None, :1], cache, batch)

        out = torch.full((len(q), top), -1, dtype=torch.int32, device=self.device)
        offsets = torch.arange(self.page_size, device=self.device)
        for span, page_table in _sequences(torch.arange(len(cache), device=self.device), batch):
            slots = (page_table[:, None] * self.page_size + offsets).flatten()
            for token in range(span.start, span.stop):
                visible = slots[: batch.positions[token] + 1]
                products = kq[token, 1:].to(cache.dtype).float() @ cache.view(-1, size)[visible].float().T
                best = (weights[token] @ products.relu()).argsort(descending=True, stable=True)[:top]
                out[token, : len(best)] = visible[best.sort().values]
        return out

    def pool_keys(self, k: Tensor, gates: Tensor, bias: Tensor, cache: Tensor, batch: Batch[Tensor]) -> None:
        pooled_indexer.pool_keys(k, gates, bias, self._rows_by_slot(cache), batch)

    def choose_pools(
        self, q: Tensor, weights: Tensor, top: int, pool_size: int, cache: Tensor, batch: Batch[Tensor]
    ) -> ChosenKeys:
        rows = self._rows_by_slot(cache)
        return pooled_indexer.choose_pools(q.to(cache.dtype), weights, top, pool_size, rows, self.page_size, batch)

    def chosen_attention(
        self, queries: Tensor, turned: Tensor, chosen: Tensor, heads: Heads, cache: Tensor, batch: Batch[Tensor]
    ) -> Tensor:
        outputs = []
        for q, slots in zip(_join_latent_queries(queries, turned, heads), chosen, strict=True):
            keys = self._latent_keys(cache, slots[slots >= 0], heads)
            outputs.append((q @ keys.T * heads.scale).softmax(-1) @ keys[:, : heads.latent])
        return torch.stack(outputs).flatten(1)

    def layer_norm(self, hidden: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        hidden.copy_(functional.layer_norm(hidden, weight.shape, weight, bias, eps))
        return hidden.to(self._activation_dtype, copy=True)

    def gelu(self, product: Tensor) -> Tensor:
        return functional.gelu(product).to(self._activation_dtype)

    def pool(self, x: Tensor, batch: Batch[Tensor]) -> Tensor:
        def pool_sequence(rows: Tensor) -> Tensor:
            weights = torch.arange(1, len(rows) + 1, device=self.device)[:, None]
            return torch.cat([rows[0], rows[-1], rows.amax(0), rows.sum(0), (rows * weights).sum(0)])

        return torch.stack([pool_sequence(rows) for rows in x.float().split(batch.query_starts.diff().tolist())])

    def new_experts(self, cells: int, width: int, inner: int) -> ExpertPool:
        return ExpertPool(torch.empty(cells, 3 * inner * width, dtype=self.dtype, device=self.device), width, inner)

    def _expert_parts(self, pool: ExpertPool) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """Returns the shape and dtype of each part of a cell: gate_up, down, and their biases, which may be empty."""
        shapes = [(pool.up_outputs, pool.width), (pool.width, pool.inner)]
        parts: list[tuple[tuple[int, ...], torch.dtype]] = [(shape, self.dtype) for shape in shapes]
        if pool.codings:
            formats_and_shapes = zip(pool.codings, shapes, strict=True)
            parts = [(self.quant_layout.shape(coding, *shape), torch.uint8) for coding, shape in formats_and_shapes]
        return parts + [((outputs if pool.biased else 0,), self.dtype) for outputs, _ in shapes]

    def _expert_part_sizes(self, pool: ExpertPool) -> list[int]:
        """Returns the sizes of those parts, in elements of the pool's dtype."""
        return [math.prod(shape) * dtype.itemsize // self.dtype.itemsize for shape, dtype in self._expert_parts(pool)]

    def _expert_matrices(self, pool: ExpertPool, cell: int) -> tuple[Matrix, Matrix]:
        """Returns views of the gate_up and down matrices of the expert in `cell`."""
        parts = zip(pool.data[cell].split(self._expert_part_sizes(pool)), self._expert_parts(pool), strict=True)
        gate_up, down, *biases = (data.view(dtype).view(shape) for data, (shape, dtype) in parts)
        gate_up_bias, down_bias = biases if pool.biased else (None, None)
        gate_up_format, down_format = pool.codings or (None, None)
        return (
            Matrix(gate_up, gate_up_bias, pool.up_outputs, pool.width, False, gate_up_format),
            Matrix(down, down_bias, pool.width, pool.inner, False, down_format),
        )

    def fill_expert(self, pool: ExpertPool, cell: int, gate_up: Tensor, down: Tensor) -> None:
        for matrix, weight in zip(self._expert_matrices(pool, cell), (gate_up, down), strict=True):
            ReferenceBackend.fill(self, matrix, weight)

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
        pool = ExpertPool(torch.empty(0, dtype=self.dtype, device=self.device), width, inner, gate, biased, codings)
        return replace(pool, data=pool.data.new_empty(cells, sum(self._expert_part_sizes(pool))))

    def fill_biases(self, pool: ExpertPool, cell: int, gate_up: Tensor, down: Tensor) -> None:
        pool.data[cell, sum(self._expert_part_sizes(pool)[:2]) :].copy_(torch.cat([gate_up, down]))

    def route(self, logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
        return moe_routing.route(logits, bias, routing)

    def scale_by_expert(self, weights: Tensor, ids: Tensor, scales: Tensor) -> None:
        weights *= scales[ids]

    def weigh_inputs(self, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        return (x * weights).to(x.dtype), torch.ones_like(weights)

    def weigh_experts(self, logits: Tensor, ids: Tensor, routing: Routing) -> Tensor:
        return moe_routing.weigh_experts(logits, ids, routing)

    def place(self, ids: Tensor, real: Tensor, copies: Tensor, counts: Tensor, share: tuple[int, int]) -> Tensor:
        return moe_routing.place(ids, real, copies, counts, share)

    def experts(
        self, x: Tensor, slots: Tensor, pool: ExpertPool, cells: Tensor, first: int, out: Tensor | None = None
    ) -> Tensor:
        return ReferenceBackend.adapted_experts(self, x, slots, pool, cells, first, out, None)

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
        if out is None:
            out = x.new_empty(len(x), slots.shape[1] * pool.width)
        for slot, cell in enumerate(cells.tolist(), first):
            rows, choices = torch.where(slots == slot)
            if cell < 0 or not len(rows):
                continue
            gate_up, down = self._expert_matrices(pool, cell)
            product = self._product(x[rows], gate_up)
            if updates:
                lora_slots = updates.down.rows[rows]
                expert_id = int(updates.experts[slot - first])
                product += lora_delta(updates.gate_up, x[rows], lora_slots, expert_id)
            # Both products give activations, so each is rounded before anything else reads it.
            intermediate = (_gate(product, pool.gate) if pool.gate else product.relu().square()).to(x.dtype)
            result = self._product(intermediate, down).to(out.dtype)
            if updates:
                result = result + lora_delta(updates.down, intermediate, lora_slots, expert_id)
            out.unflatten(1, (-1, pool.width))[rows, choices] = result.to(out.dtype)
        return out

    def combine(self, results: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
        weighted = results.unflatten(1, (slots.shape[1], -1)).float() * weights[:, :, None]
        return torch.where(slots[:, :, None] >= 0, weighted, 0).sum(1)

    def add_updates(self, out: Tensor, x: Tensor, updates: LoraBatch) -> None:
        out += lora_delta(updates, x, updates.rows)

    def add_token_updates(self, hidden: Tensor, tokens: Tensor, first: int, updates: LoraBatch) -> None:
        local_ids = (tokens - first).clamp(0, updates.inputs - 1)
        slots = torch.where(local_ids + first == tokens, updates.rows, -1)
        hidden += lora_expand(updates, lambda mask, a: a.T[local_ids[mask]], slots)

    def adapted_gated_linear(self, x: Tensor, matrix: Matrix, updates: LoraBatch) -> Tensor:
        product = self.linear(x, matrix)
        self.add_updates(product, x, updates)
        return _gate(product)

    def apply_token_bitmask(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        bits = masks[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=self.device) & 1
        logits[rows] = torch.where(bits.flatten(1)[:, : logits.shape[1]].bool(), logits[rows], -torch.inf)

    def sample(self, logits: Tensor, settings: Tensor, keys: Tensor) -> Tensor:
        rows = zip(logits, settings.tolist(), keys.tolist(), strict=True)
        tokens = [sampling.sample_token(row, key, *setting) for row, setting, key in rows]
        return torch.tensor(tokens, dtype=torch.int32, device=self.device)

    def compute_logprobs(self, logits: Tensor, tokens: Tensor, alternatives: int) -> tuple[Tensor, Tensor]:
        token_logits = logits.gather(1, tokens.long()[:, None])
        ranks = (logits > token_logits).sum(1, keepdim=True) + 1
        sorted_logits, sorted_ids = logits.sort(descending=True, stable=True)
        logprobs = torch.cat([token_logits, sorted_logits[:, :alternatives]], 1) - logits.logsumexp(1, keepdim=True)
        return logprobs, torch.cat([ranks, sorted_ids[:, :alternatives]], 1).int()

    def log_normalizers(self, logits: Tensor) -> Tensor:
        return logits.logsumexp(1)
