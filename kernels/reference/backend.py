"""Every operation in plain torch. Correct on any device, but neither fast nor batch-invariant."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from shoal.kernels.backend import (
    Backend,
    ExpertPool,
    ForwardFn,
    HeadNorms,
    LatentNorm,
    Matrix,
    RecurrentWeights,
    ReplayFn,
)
from shoal.kernels.batch import Batch, Capacity
from shoal.kernels.interface.long_context import LongContextOps
from shoal.kernels.interface.lora import LoraBatch, MoELoraBatch
from shoal.kernels.interface.quantization import QuantFormat
from shoal.kernels.interface.shapes import (
    FEATURE_ATTENTION_SINKS,
    FEATURE_EXPERT_BIASES,
    FEATURE_INDEXER,
    FEATURE_LONG_CONTEXT,
    FEATURE_MLA,
    FEATURE_QUANTIZED_KV,
    FEATURE_QUANTIZED_WEIGHTS,
    FEATURE_RECURRENT_LAYERS,
    FEATURE_TRANSFORMERS_BACKEND,
    SILU,
    GatedActivation,
    Heads,
    RecurrentLayerShape,
    Routing,
)
from shoal.kernels.reference import moe_routing as router
from shoal.kernels.reference import quantization as coder
from shoal.kernels.reference import recurrence, sampling
from shoal.kernels.reference.long_context import ReferenceLongContextOps
from shoal.kernels.reference.lora import lora_delta, lora_expand
from shoal.kernels.replay import run_eagerly

# An extra in plain torch relies on these members being the reference's own.
_RELIES_ON = {
    FEATURE_ATTENTION_SINKS: ("capture", "new_cache", "rope_store"),
    FEATURE_MLA: ("capture", "new_cache", "new_matrix", "fill", "route"),
    FEATURE_INDEXER: ("capture", "new_cache"),
    FEATURE_LONG_CONTEXT: ("capture", "new_cache", "rope_store", "attention"),
    FEATURE_TRANSFORMERS_BACKEND: (),
    FEATURE_RECURRENT_LAYERS: ("capture",),
    FEATURE_EXPERT_BIASES: ("new_experts", "fill_expert", "experts", "adapted_experts"),
    FEATURE_QUANTIZED_WEIGHTS: ("fill", "embed", "linear", "linear_add", "gated_linear", "fill_expert", "experts"),
    FEATURE_QUANTIZED_KV: ("new_cache", "rope_store", "attention"),
}


def expert_part_sizes(pool: ExpertPool) -> list[int]:
    """The sizes of an expert's two matrices, and of their biases."""
    (up, down), outputs = pool.row_sizes(), [2 * pool.inner, pool.width]
    return [outputs[0] * up, outputs[1] * down, *(count * pool.biased for count in outputs)]


def _expert(pool: ExpertPool, cell: int) -> list[Matrix]:
    """Views of its two matrices."""
    parts, shapes = (
        pool.data[cell].split(expert_part_sizes(pool)),
        [(2 * pool.inner, pool.width), (pool.width, pool.inner)],
    )
    return [
        Matrix(
            data.view(data.dtype if coding is None else torch.uint8).view(shape[0], -1),
            bias if pool.biased else None,
            *shape,
            False,
            coding,
        )
        for data, bias, shape, coding in zip(parts[:2], parts[2:], shapes, pool.codings or (None, None), strict=True)
    ]


def _product(x: Tensor, matrix: Matrix) -> Tensor:
    bias = None if matrix.bias is None else matrix.bias.float()
    if matrix.coding:
        return coder.quantized_linear(coder.permute_and_scale_inputs(x, matrix), matrix.data, matrix.coding, bias)
    return functional.linear(x.float(), matrix.data.float(), bias)


def _gate(product: Tensor, gate: GatedActivation = SILU) -> Tensor:
    g, v = product.chunk(2, dim=-1)
    if gate == SILU:
        return functional.silu(g) * v
    g, v = g.clamp(max=gate.limit), v.clamp(-gate.limit, gate.limit)
    return g * torch.sigmoid(g * (gate.linear + gate.cubic * g * g)) * (v + gate.shift)


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    """Of [rows, heads, size], by a row of the table for each row."""
    (low, high), (cos, sin) = x.chunk(2, dim=-1), angles[:, None].chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def _sequences(cache: Tensor, batch: Batch[Tensor]) -> Iterator[tuple[slice, Tensor]]:
    """Each one's rows, and its pages."""
    spans = (itertools.pairwise(starts.tolist()) for starts in (batch.query_starts, batch.page_starts))
    for rows, pages in zip(*spans, strict=True):
        yield slice(*rows), cache[batch.pages[slice(*pages)]]


class ReferenceBackend(Backend):
    """A device plug-in starts from this class, and replaces what it can do faster."""

    page_size = 16

    def __init__(self, dtype: torch.dtype, device: str = "cpu") -> None:
        self.dtype = dtype
        self.device = torch.device(device)

    @property
    def numerics(self) -> str:
        return f"{type(self).__name__}/{self.device.type}/{self.dtype}/torch-{torch.__version__}"

    @property
    def encodes(self) -> bool:
        """A plug-in with attention of its own must say so itself."""
        return self._inherits("attention")

    @property
    def sheds(self) -> bool:
        """Likewise, for one that looks at a batch before the pass."""
        return self._inherits("prepare", "capture")

    @property
    def extras(self) -> frozenset[str]:
        """Likewise, for one that has replaced what they rely on."""
        return frozenset(extra for extra, names in _RELIES_ON.items() if self._inherits(*names))

    def _inherits(self, *names: str) -> bool:
        return all(getattr(type(self), name) is getattr(ReferenceBackend, name) for name in names)

    @functools.cached_property
    def _activation_dtype(self) -> torch.dtype:
        """What a plug-in's own products expect, from the operations that it does not know of."""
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
            weight = coder.quantize(matrix.coding, weight.to(self.device, self.dtype))
        matrix.data.copy_(weight)
        if matrix.bias is not None and bias is not None:
            matrix.bias.copy_(bias)

    def new_coded_matrix(self, outputs: int, inputs: int, coding: QuantFormat, *, bias: bool, gated: bool) -> Matrix:
        data = torch.empty(outputs, coding.line_bytes(inputs), dtype=torch.uint8, device=self.device)
        return Matrix(data, torch.empty(outputs, device=self.device) if bias else None, outputs, inputs, gated, coding)

    def new_cache(self, pages: int, heads: Heads) -> Tensor:
        if heads.coded:
            return torch.empty(
                pages, heads.kv, heads.quantized_head_bytes(self.page_size), dtype=torch.uint8, device=self.device
            )
        return torch.empty((pages, *self._page_shape(heads)), dtype=self.dtype, device=self.device)

    def by_head(self, cache: Tensor, heads: Heads) -> Tensor | None:
        if heads.coded:
            return cache
        return cache.movedim(3, 1) if cache.shape[1:] == self._page_shape(heads) else None

    def _page_shape(self, heads: Heads) -> tuple[int, ...]:
        return 1 if heads.latent else 2, self.page_size, heads.kv, heads.size

    def capture(self, forward: ForwardFn, capacity: Capacity) -> ReplayFn:
        return functools.partial(run_eagerly, self, forward)

    def long_context_ops(self) -> LongContextOps:
        return ReferenceLongContextOps(self)

    def add_partials(self, hidden: Tensor, parts: Tensor, count: int = 1) -> None:
        blocks = parts.unflatten(0, (count, len(parts) // count))[:, : len(hidden)]
        hidden += functools.reduce(torch.add, blocks)

    def copy_to_buffer(self, x: Tensor, buffer: Tensor) -> None:
        buffer[: len(x)] = x

    def copy_from_buffer(self, buffer: Tensor, like: Tensor) -> Tensor:
        return buffer[: len(like)].clone()

    def feed(self, tokens: Tensor, sampled: Tensor) -> Tensor:
        return torch.where(tokens < 0, sampled[(-1 - tokens).clamp(min=0)].clamp(min=0), tokens)

    def embed(self, tokens: Tensor, table: Matrix) -> Tensor:
        rows = table.data[tokens]
        return coder.dequantize(table.coding, rows, table.inputs) if table.coding else rows.float()

    def embed_shard(self, tokens: Tensor, table: Matrix, first: int, scale: float) -> Tensor:
        own = (tokens - first).clamp(0, table.outputs - 1)
        return torch.where((own + first == tokens)[:, None], self.embed(own, table) * scale, 0)

    def rms_norm(self, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        return hidden * torch.rsqrt(hidden.square().mean(-1, keepdim=True) + eps) * weight

    def select_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x[rows]

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return _product(x, matrix)

    def linear_add(self, x: Tensor, matrix: Matrix, hidden: Tensor) -> None:
        hidden += self.linear(x, matrix)

    def gated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return _gate(self.linear(x, matrix))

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
            q, k = self.rms_norm(q, norms.query, norms.eps), self.rms_norm(k, norms.key, norms.eps)
        angles = rotations[batch.positions]
        self._store_rows(torch.stack([_rotate(k, angles), v], dim=1), cache, batch, heads.coded)
        return _rotate(q, angles).flatten(1)

    def _store_rows(self, rows: Tensor, cache: Tensor, batch: Batch[Tensor], coded: str | None = None) -> None:
        slots = batch.slots[new := batch.slots >= 0]
        homes = coder.split_scales_and_codes(cache, self.page_size) if coded else [cache]
        for home, values in zip(homes, coder.quantize_kv(coded, rows[new]) if coded else [rows[new]], strict=True):
            home[slots // self.page_size, :, slots % self.page_size] = values.to(home.dtype)

    def attention(self, queries: Tensor, heads: Heads, cache: Tensor, batch: Batch[Tensor]) -> Tensor:
        return ReferenceBackend.attention_with_sinks(self, queries, heads, cache, batch, None)

    def attention_with_sinks(
        self, queries: Tensor, heads: Heads, cache: Tensor, batch: Batch[Tensor], sinks: Tensor | None
    ) -> Tensor:
        out = torch.empty_like(queries, dtype=torch.float32)
        for rows, pages in _sequences(cache, batch):
            positions = batch.positions[rows]
            length = int(positions[-1]) + 1
            pages = coder.dequantize_kv_pages(heads.coded, pages, self.page_size) if heads.coded else pages
            kv = pages.transpose(0, 1).flatten(1, 2)[:, :length].float()
            k, v = kv.repeat_interleave(heads.group, dim=2)
            q = queries[rows].float().unflatten(1, (-1, heads.size))
            scores = torch.einsum("qhd,khd->hqk", q, k) * heads.scale
            if heads.soft_cap:
                scores = heads.soft_cap * torch.tanh(scores / heads.soft_cap)
            distance = positions[:, None] - torch.arange(length, device=self.device)
            if heads.causal:
                scores.masked_fill_((distance < 0) | (distance >= (heads.window or length)), -torch.inf)
            if sinks is not None:
                scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], 2)
            out[rows] = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[:, :, :length], v).flatten(1)
        return out if sinks is None else out.to(self._activation_dtype)

    def gate(self, product: Tensor, gate: GatedActivation) -> Tensor:
        return _gate(product, gate).to(self._activation_dtype)

    def activation(self, x: Tensor) -> Tensor:
        return x.to(self._activation_dtype).contiguous()

    def zeros(self, like: Tensor) -> Tensor:
        return torch.zeros_like(like)

    def add_normed(self, hidden: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
        hidden += ReferenceBackend.rms_norm(self, x, weight, eps)

    def scale_by_sigmoid(self, x: Tensor, logits: Tensor) -> None:
        x *= logits.sigmoid()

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
        plain = recurrence.recurrent_scan(product, own, rule, states, batch)
        gated = plain * functional.silu(product[:, rule.conv_channels :][:, : rule.intermediate_size]).view_as(plain)
        squares, others = (
            (gated if rule.gate_first else plain).square().sum(2),
            rule.num_square_sum_columns - rule.heads,
        )
        return gated.flatten(1) * own.gains, functional.pad(squares, (rule.first_head, others - rule.first_head))

    def normalize_heads(self, x: Tensor, squares: Tensor, rule: RecurrentLayerShape) -> Tensor:
        if count := rule.together:
            means = squares[:, : rule.all_heads or rule.heads].unflatten(1, (-1, count)).mean(2) / rule.value
            scales = (means + rule.eps).rsqrt().repeat_interleave(count * rule.value, 1)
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
        angles, (latent, key) = rotations[batch.positions], kv[:, None].tensor_split([heads.latent], dim=2)
        key = torch.cat([ReferenceBackend.rms_norm(self, latent, norm.weight, norm.eps), _rotate(key, angles)], 2)
        self._store_rows(key[:, None], cache, batch)
        plain, turning = q.tensor_split([-heads.queries * angles.shape[1]], dim=1)
        return plain, _rotate(turning.unflatten(1, (heads.queries, -1)), angles).flatten(1)

    def linear_by_head(self, x: Tensor, matrix: Matrix) -> Tensor:
        inputs = x.float().unflatten(1, (-1, matrix.inputs))
        weights = matrix.data.float().unflatten(0, (inputs.shape[1], -1))
        return torch.einsum("rhi,hoi->rho", inputs, weights).flatten(1).to(self._activation_dtype)

    def latent_attention(
        self, queries: Tensor, turned: Tensor, heads: Heads, cache: Tensor, batch: Batch[Tensor]
    ) -> Tensor:
        q = torch.cat([part.float().unflatten(1, (heads.queries, -1)) for part in (queries, turned)], 2)
        out = torch.empty_like(queries, dtype=torch.float32)
        for rows, pages in _sequences(cache, batch):
            positions = batch.positions[rows]
            keys = pages.view(-1, heads.size)[: int(positions[-1]) + 1].float()
            later = positions[:, None, None] < torch.arange(len(keys), device=self.device)
            scores = (q[rows] @ keys.T * heads.scale).masked_fill(later, -torch.inf)
            out[rows] = (scores.softmax(-1) @ keys[:, : heads.latent]).flatten(1)
        return out

    def choose_keys(
        self, q: Tensor, k: Tensor, weights: Tensor, rotations: Tensor, top: int, cache: Tensor, batch: Batch[Tensor]
    ) -> Tensor:
        both, turning = torch.cat([k, q], 1).unflatten(1, (-1, k.shape[1])), rotations.shape[1]
        both[:, :, :turning] = _rotate(both[:, :, :turning], rotations[batch.positions])
        self._store_rows(both[:, None, :1], cache, batch)
        out, size = torch.full((len(q), top), -1, dtype=torch.int32, device=self.device), self.page_size
        for rows, table in _sequences(torch.arange(len(cache), device=self.device), batch):
            slots = (table[:, None] * size + torch.arange(size, device=self.device)).flatten()
            for row in range(rows.start, rows.stop):
                seen = slots[: batch.positions[row] + 1]
                products = both[row, 1:].to(cache.dtype).float() @ cache.view(-1, k.shape[1])[seen].float().T
                best = (weights[row] @ products.relu()).argsort(descending=True, stable=True)[:top]
                out[row, : len(best)] = seen[best.sort().values]
        return out

    def chosen_attention(
        self, queries: Tensor, turned: Tensor, chosen: Tensor, heads: Heads, cache: Tensor, batch: Batch[Tensor]
    ) -> Tensor:
        q = torch.cat([part.float().unflatten(1, (heads.queries, -1)) for part in (queries, turned)], 2)
        each = (cache.view(-1, heads.size)[slots[slots >= 0]].float() for slots in chosen)
        mixed = [(own @ k.T * heads.scale).softmax(-1) @ k[:, : heads.latent] for own, k in zip(q, each, strict=True)]
        return torch.stack(mixed).flatten(1)

    def layer_norm(self, hidden: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return hidden.copy_(functional.layer_norm(hidden, weight.shape, weight, bias, eps)).to(
            self._activation_dtype, copy=True
        )

    def gelu(self, product: Tensor) -> Tensor:
        return functional.gelu(product).to(self._activation_dtype)

    def pool(self, x: Tensor, batch: Batch[Tensor]) -> Tensor:
        def of(rows: Tensor) -> Tensor:
            weights = torch.arange(1, len(rows) + 1, device=self.device)[:, None]
            return torch.cat([rows[0], rows[-1], rows.amax(0), rows.sum(0), (rows * weights).sum(0)])

        return torch.stack([of(rows) for rows in x.float().split(batch.query_starts.diff().tolist())])

    def new_experts(self, cells: int, width: int, inner: int) -> ExpertPool:
        return ExpertPool(torch.empty(cells, 3 * inner * width, dtype=self.dtype, device=self.device), width, inner)

    def fill_expert(self, pool: ExpertPool, cell: int, gate_up: Tensor, down: Tensor) -> None:
        for matrix, weight in zip(_expert(pool, cell), (gate_up, down), strict=True):
            ReferenceBackend.fill(self, matrix, weight)

    def new_biased_experts(self, cells: int, width: int, inner: int, gate: GatedActivation) -> ExpertPool:
        return self.new_coded_experts(cells, width, inner, None, gate, biased=True)

    def new_coded_experts(
        self,
        cells: int,
        width: int,
        inner: int,
        codings: tuple[QuantFormat, QuantFormat] | None,
        gate: GatedActivation,
        biased: bool,
    ) -> ExpertPool:
        pool = ExpertPool(torch.empty(0, dtype=self.dtype, device=self.device), width, inner, gate, biased, codings)
        return replace(pool, data=pool.data.new_empty(cells, sum(expert_part_sizes(pool))))

    def fill_biases(self, pool: ExpertPool, cell: int, gate_up: Tensor, down: Tensor) -> None:
        pool.data[cell, sum(expert_part_sizes(pool)[:2]) :].copy_(torch.cat([gate_up, down]))

    def route(self, logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
        return router.route(logits, bias, routing)

    def place(self, ids: Tensor, real: Tensor, copies: Tensor, counts: Tensor, share: tuple[int, int]) -> Tensor:
        return router.place(ids, real, copies, counts, share)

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
        out = x.new_empty(len(x), slots.shape[1] * pool.width) if out is None else out
        for slot, cell in enumerate(cells.tolist(), first):
            rows, choices = torch.where(slots == slot)
            if cell >= 0 and len(rows):
                gate_up, down = _expert(pool, cell)
                product = _product(x[rows], gate_up)
                if updates:
                    whose = (updates.down.rows[rows], int(updates.experts[slot - first]))
                    product += lora_delta(updates.gate_up, x[rows], *whose)
                # Both products give activations, so each is rounded before anything else reads it.
                inner = _gate(product, pool.gate).to(x.dtype)
                result = _product(inner, down).to(out.dtype)
                if updates:
                    result = result + lora_delta(updates.down, inner, *whose)
                out.unflatten(1, (-1, pool.width))[rows, choices] = result.to(out.dtype)
        return out

    def combine(self, results: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
        weighted = results.unflatten(1, (slots.shape[1], -1)).float() * weights[:, :, None]
        return torch.where(slots[:, :, None] >= 0, weighted, 0).sum(1)

    def add_updates(self, out: Tensor, x: Tensor, updates: LoraBatch) -> None:
        out += lora_delta(updates, x, updates.rows)

    def add_token_updates(self, hidden: Tensor, tokens: Tensor, first: int, updates: LoraBatch) -> None:
        inputs = (tokens - first).clamp(0, updates.inputs - 1)
        slots = torch.where(inputs + first == tokens, updates.rows, -1)
        hidden += lora_expand(updates, lambda own, a: a.T[inputs[own]], slots)

    def adapted_gated_linear(self, x: Tensor, matrix: Matrix, updates: LoraBatch) -> Tensor:
        self.add_updates(product := self.linear(x, matrix), x, updates)
        return _gate(product)

    def apply_token_bitmask(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        bits = masks[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=self.device) & 1
        logits[rows] = torch.where(bits.flatten(1)[:, : logits.shape[1]].bool(), logits[rows], -torch.inf)

    def sample(self, logits: Tensor, settings: Tensor, keys: Tensor) -> Tensor:
        rows = zip(logits, settings.tolist(), keys.tolist(), strict=True)
        tokens = [sampling.sample_token(row, key, *setting) for row, setting, key in rows]
        return torch.tensor(tokens, dtype=torch.int32, device=self.device)

    def compute_logprobs(self, logits: Tensor, tokens: Tensor, alternatives: int) -> tuple[Tensor, Tensor]:
        own = logits.gather(1, tokens.long()[:, None])
        top, ids = (part[:, :alternatives] for part in logits.sort(descending=True, stable=True))
        rank = (logits > own).sum(1, keepdim=True) + 1
        return torch.cat([own, top], 1) - logits.logsumexp(1, keepdim=True), torch.cat([rank, ids], 1).int()
