"""A layer's attention, as far as a rank holds it. The block applies its `output`."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor, nn

from shoal.kernels.backend import HeadNorms, LatentNorm
from shoal.kernels.batch import Batch
from shoal.kernels.interface.shapes import Heads
from shoal.models.layers.linear import LayerContext, Linear, VectorWeight
from shoal.models.layers.rope import RopeTables, rope_channel_order
from shoal.models.loading.checkpoint import Checkpoint, WeightSlice
from shoal.models.model import LayerCacheSpecs
from shoal.models.spec import IndexerSpec, LayerSpec, MLASpec

_LATENT_EPS = 1e-6  # of the inner norms, whatever the config says

# In place of plain attention: from the layer, its product, its turned queries, and its cache with this step's rows.
AttentionOverride = Callable[["SelfAttention", Tensor, Tensor, Tensor, Batch[Tensor]], Tensor]


def _channels(heads: range, among: int, size: int, first: int = 0) -> WeightSlice:
    return WeightSlice(among * size, range((first + heads.start) * size, (first + heads.stop) * size))


class SelfAttention(nn.Module):
    def __init__(self, rig: LayerContext, name: str, layer: LayerSpec, inputs_width: int) -> None:
        super().__init__()
        self.backend, shard, spec = rig.backend, rig.shard, rig.shard.spec
        size, width, order = spec.head_size, WeightSlice.full(spec.hidden_size), rope_channel_order(spec)
        sheds = spec.uses_window_cache(layer) and rig.backend.sheds and rig.allows_hybrid_cache
        rule = (layer.sliding_window, spec.scales.attention_soft_cap, spec.scales.attention)
        self.attention_spec = Heads(
            len(shard.query_heads),
            len(shard.kv_heads),
            size,
            *rule,
            causal=not spec.encoder,
            sheds=sheds,
            coded=rig.quant_plan.kv_cache_kind,
        )
        self.cache_specs: LayerCacheSpecs = (self.attention_spec,)
        self.rope_index = 1 if spec.sliding_window_rope and layer.sliding_window else 0  # which of the model's
        self.attention_override: AttentionOverride | None = None

        ends = (
            spec.encoder.attention if spec.encoder else [f"{spec.block.attention}.{letter}_proj" for letter in "qkvo"]
        )
        *inputs, output = (f"{name}.{end}" for end in ends)
        mixed = q = _channels(shard.query_heads, spec.num_query_heads, size)
        k = v = _channels(shard.kv_heads, spec.num_kv_heads, size)
        if spec.block.fused_qkv:
            inputs, every = [f"{name}.{spec.block.fused_qkv}"] * 3, spec.num_query_heads + 2 * spec.num_kv_heads
            q = _channels(shard.query_heads, every, size)
            k, v = (
                _channels(shard.kv_heads, every, size, spec.num_query_heads + nth * spec.num_kv_heads)
                for nth in range(2)
            )
        q, k, self.gate_proj = replace(q, permutation=order), replace(k, permutation=order), None
        if spec.block.gated_attention:
            q, gates = (
                WeightSlice.from_indices(
                    2 * q.full_size,
                    ((2 * head + half) * size + i for head in shard.query_heads for i in own or range(size)),
                )
                for half, own in enumerate((order, ()))
            )
            self.gate_proj = Linear(rig, width, [(inputs[0], gates)], bias=layer.qkv_bias)
        self.qkv_proj = Linear(
            rig, WeightSlice.full(inputs_width), list(zip(inputs, (q, k, v), strict=True)), bias=layer.qkv_bias
        )
        self.o_proj = Linear(rig, mixed, [(output, width)], bias=layer.output_bias, gains=spec.scales.after_attention)

        self.qk_norms, self.sinks = None, None
        if layer.qk_norm:
            head, offset = WeightSlice(size, range(size), order), spec.block.norm_offset
            self.q_norm = VectorWeight(rig.backend, f"{name}.self_attn.q_norm.weight", head, offset=offset)
            self.k_norm = VectorWeight(rig.backend, f"{name}.self_attn.k_norm.weight", head, offset=offset)
            self.qk_norms = HeadNorms(self.q_norm.weight, self.k_norm.weight, spec.norm_eps)
        if spec.block.has_sinks:
            self.sinks = VectorWeight(
                rig.backend, f"{name}.self_attn.sinks", WeightSlice(spec.num_query_heads, shard.query_heads)
            )

    @property
    def sink_logits(self) -> Tensor | None:
        return self.sinks.weight if self.sinks else None

    def forward(
        self, x: Tensor, turning: RopeTables, caches: list[Tensor], batch: Batch[Tensor], adapters: Tensor | None
    ) -> Tensor:
        qkv, table, (cache,) = self.qkv_proj(x, adapters), turning.tables[self.rope_index], caches
        batch = batch.for_hybrid_cache() if self.attention_spec.sheds else batch
        queries = self.backend.rope_store(
            qkv, table, self.qk_norms, self.attention_spec, cache, replace(batch, positions=turning.indices)
        )
        if self.attention_override:
            attended = self.attention_override(self, qkv, queries, cache, batch)
        else:
            attended = self.dense_attention(queries, cache, batch)
        if self.gate_proj:
            self.backend.sigmoid_gate(attended, self.gate_proj(x, adapters))
        return attended

    def dense_attention(self, queries: Tensor, cache: Tensor, batch: Batch[Tensor]) -> Tensor:
        if self.sinks:
            return self.backend.attention_with_sinks(queries, self.attention_spec, cache, batch, self.sinks.weight)
        return self.backend.attention(queries, self.attention_spec, cache, batch)


class _AbsorbedKVProjection(Linear):
    """The keys' or the values' rows of the matrix that expands a latent. The keys' are transposed, to take each
    head's query into the latent's space instead."""

    def __init__(self, rig: LayerContext, name: str, latent: MLASpec, keys: bool) -> None:
        inputs, outputs = (
            (latent.qk_nope_head_dim, latent.kv_lora_rank) if keys else (latent.kv_lora_rank, latent.v_head_dim)
        )
        super().__init__(
            rig,
            WeightSlice.full(inputs),
            [(name, WeightSlice.full(len(rig.shard.query_heads) * outputs))],
            adapted_as=[],
            role="exact",
        )
        self._name, self._latent, self._keys = name, latent, keys

    def load(self, checkpoint: Checkpoint) -> None:
        latent, shard = self._latent, self.ctx.shard
        rows = _channels(shard.query_heads, shard.spec.num_query_heads, latent.qk_nope_head_dim + latent.v_head_dim)
        both = checkpoint.read(f"{self._name}.weight", rows, WeightSlice.full(latent.kv_lora_rank))
        keys, values = both.unflatten(0, (len(shard.query_heads), -1)).tensor_split([latent.qk_nope_head_dim], dim=1)
        self.ctx.backend.fill(self.matrix, (keys.mT if self._keys else values).flatten(0, 1))

    def forward(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        return self.ctx.backend.linear_by_head(x, self.matrix)


class MLAIndexer(nn.Module):
    """Every rank has all of it. Its scales are positive, and so change no choice."""

    def __init__(self, rig: LayerContext, name: str, query_rank: int, spec: IndexerSpec) -> None:
        super().__init__()
        self.backend, self.top_k, width, key = (
            rig.backend,
            spec.top_k,
            WeightSlice.full(rig.shard.spec.hidden_size),
            WeightSlice.full(spec.head_size),
        )
        self.cache_spec = Heads(spec.num_heads, 1, spec.head_size, latent=spec.head_size)
        self.q = Linear(
            rig, WeightSlice.full(query_rank), [(f"{name}.wq_b", WeightSlice.full(spec.num_heads * spec.head_size))]
        )
        self.k = Linear(rig, width, [(f"{name}.wk", key)], role="exact")
        self.weights = Linear(rig, width, [(f"{name}.weights_proj", WeightSlice.full(spec.num_heads))], role="exact")
        self.gain, self.bias = (VectorWeight(rig.backend, f"{name}.k_norm.{kind}", key) for kind in ("weight", "bias"))

    def forward(
        self, x: Tensor, narrow: Tensor, table: Tensor, cache: Tensor, batch: Batch[Tensor], adapters: Tensor | None
    ) -> Tensor:
        self.backend.layer_norm(k := self.k(x, adapters), self.gain.weight, self.bias.weight, _LATENT_EPS)
        return self.backend.choose_keys(
            self.q(narrow, adapters), k, self.weights(x, adapters), table, self.top_k, cache, batch
        )


class MLAAttention(nn.Module):
    """No key or value is ever expanded, in prefill either, so that a row has the same bits in both. Every rank
    has the whole latent."""

    def __init__(self, rig: LayerContext, name: str, layer: LayerSpec, latent: MLASpec) -> None:
        super().__init__()
        self.backend, own, spec, name = rig.backend, rig.shard.query_heads, rig.shard.spec, f"{name}.self_attn"
        width, size = WeightSlice.full(spec.hidden_size), latent.qk_nope_head_dim + spec.head_size
        self.attention_spec = Heads(
            len(own),
            1,
            latent.kv_lora_rank + spec.head_size,
            own_scale=spec.scales.attention,
            latent=latent.kv_lora_rank,
        )

        halves = rope_channel_order(spec) or range(spec.head_size)
        starts = range(0, len(own) * size, size)
        order = [start + i for start in starts for i in range(latent.qk_nope_head_dim)]
        order += [start + latent.qk_nope_head_dim + i for start in starts for i in halves]
        q = replace(_channels(own, spec.num_query_heads, size), permutation=tuple(order))
        self.q_down = None
        if latent.q_lora_rank:
            narrow = WeightSlice.full(latent.q_lora_rank)
            self.q_down = Linear(rig, width, [(f"{name}.q_a_proj", narrow)], bias=layer.qkv_bias)
            self.q_norm = VectorWeight(rig.backend, f"{name}.q_a_layernorm.weight", narrow)
            self.q = Linear(rig, narrow, [(f"{name}.q_b_proj", q)])
        else:
            self.q = Linear(rig, width, [(f"{name}.q_proj", q)])

        key = replace(
            WeightSlice.full(latent.kv_lora_rank + spec.head_size),
            permutation=(*range(latent.kv_lora_rank), *(latent.kv_lora_rank + i for i in halves)),
        )
        self.kv = Linear(rig, width, [(f"{name}.kv_a_proj_with_mqa", key)], bias=layer.qkv_bias)
        self.kv_norm = VectorWeight(rig.backend, f"{name}.kv_a_layernorm.weight", WeightSlice.full(latent.kv_lora_rank))
        self.absorb, self.expand = (
            _AbsorbedKVProjection(rig, f"{name}.kv_b_proj", latent, keys) for keys in (True, False)
        )
        values = _channels(own, spec.num_query_heads, latent.v_head_dim)
        self.o_proj = Linear(rig, values, [(f"{name}.o_proj", width)], bias=layer.output_bias)
        self.indexer = (
            MLAIndexer(rig, f"{name}.indexer", latent.q_lora_rank, latent.indexer) if latent.indexer else None
        )
        self.cache_specs: LayerCacheSpecs = (
            (self.attention_spec, self.indexer.cache_spec) if self.indexer else (self.attention_spec,)
        )

    def forward(
        self, x: Tensor, turning: RopeTables, caches: list[Tensor], batch: Batch[Tensor], adapters: Tensor | None
    ) -> Tensor:
        ops, kv, norm = self.backend, self.kv(x, adapters), LatentNorm(self.kv_norm.weight, _LATENT_EPS)
        narrow = ops.rms_norm(self.q_down(x, adapters), self.q_norm.weight, _LATENT_EPS) if self.q_down else x
        table, cache = turning.tables[0], caches[0]
        plain, turned = ops.latent_store(self.q(narrow, adapters), kv, table, norm, self.attention_spec, cache, batch)
        if self.indexer:
            chosen = self.indexer(x, narrow, table, caches[1], batch, adapters)
            mixed = ops.chosen_attention(self.absorb(plain, None), turned, chosen, self.attention_spec, cache, batch)
        else:
            mixed = ops.latent_attention(self.absorb(plain, None), turned, self.attention_spec, cache, batch)
        values: Tensor = self.expand(mixed, None)
        return values
