"""DeepSeek's multi-head latent attention (MLA), and the indexer of DeepSeek-V3.2's sparse attention."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor, nn

from shoal.configs.errors import StartupError
from shoal.kernels.batch import Batch
from shoal.kernels.interface.latent_attention import ChosenKeys, LatentNorm
from shoal.kernels.interface.shapes import FEATURE_QUANTIZED_LATENT_KV, Heads
from shoal.models.layers.attention import head_channels
from shoal.models.layers.caches import LayerCacheSpecs
from shoal.models.layers.context import LayerContext
from shoal.models.layers.linear import Linear
from shoal.models.layers.loadable import VectorWeight
from shoal.models.layers.query_scale import QueryScale
from shoal.models.layers.rope import RopeTables, rope_channel_order
from shoal.models.loading.checkpoint import Checkpoint, WeightSlice
from shoal.models.spec import IndexerSpec, LayerSpec, MLASpec

_MLA_NORM_EPS = 1e-6  # of the indexer's norm, and by default of the latents' norms


class _AbsorbedKVProjection(Linear):
    """The key half or the value half of `kv_b_proj`, the matrix that expands a latent, applied head by head.

    The key half is transposed, so that it takes each head's query into the latent's space instead.
    """

    def __init__(self, ctx: LayerContext, name: str, mla: MLASpec, for_keys: bool) -> None:
        inputs = mla.qk_nope_head_dim if for_keys else mla.kv_lora_rank
        outputs = mla.kv_lora_rank if for_keys else mla.v_head_dim
        super().__init__(
            ctx,
            WeightSlice.full(inputs),
            [(name, WeightSlice.full(len(ctx.shard.query_heads) * outputs))],
            adapted_as=[],
            role="exact",
        )
        self._name = name
        self._mla = mla
        self._for_keys = for_keys

    def load(self, checkpoint: Checkpoint) -> None:
        mla = self._mla
        shard = self.ctx.shard
        rows = head_channels(shard.query_heads, shard.spec.num_query_heads, mla.qk_nope_head_dim + mla.v_head_dim)
        both = checkpoint.read(f"{self._name}.weight", rows, WeightSlice.full(mla.kv_lora_rank))
        keys, values = both.unflatten(0, (len(shard.query_heads), -1)).tensor_split([mla.qk_nope_head_dim], dim=1)
        self.ctx.backend.fill(self.matrix, (keys.mT if self._for_keys else values).flatten(0, 1))

    def forward(self, x: Tensor, lora_slots: Tensor | None) -> Tensor:
        return self.ctx.backend.linear_by_head(x, self.matrix)


class MLAIndexer(nn.Module):
    """Chooses the `top_k` keys that each token attends to. The earlier key wins a tie.

    Every rank holds the whole indexer. It computes in the model's dtype, as transformers does. Its constant scales are
    left out, since they are positive and so change no choice.
    """

    def __init__(self, ctx: LayerContext, name: str, query_rank: int, spec: IndexerSpec) -> None:
        super().__init__()
        self.backend = ctx.backend
        self.top_k = spec.top_k
        hidden_slice = WeightSlice.full(ctx.shard.spec.hidden_size)
        order: tuple[int, ...] = ()
        if spec.rope_interleaved:  # the kernels pair each channel with the one half-way along the rotary channels
            rotary = range(ctx.shard.spec.head_size)
            order = (*rotary[::2], *rotary[1::2], *range(len(rotary), spec.head_size))
        key = replace(WeightSlice.full(spec.head_size), permutation=order)
        self.cache_spec = Heads(spec.num_heads, 1, spec.cached_size, latent=spec.cached_size)
        queries = replace(WeightSlice.full(spec.num_heads * spec.head_size), permutation=order)
        self.q = Linear(ctx, WeightSlice.full(query_rank), [(f"{name}.wq_b", queries)])
        self.k = Linear(ctx, hidden_slice, [(f"{name}.wk", key)], role="exact")
        heads = WeightSlice.full(spec.num_heads)
        self.weights = Linear(ctx, hidden_slice, [(f"{name}.weights_proj", heads)], role="exact")
        self.gain = VectorWeight(ctx.backend, f"{name}.k_norm.weight", key)
        self.bias = VectorWeight(ctx.backend, f"{name}.k_norm.bias", key)

    def forward(
        self, x: Tensor, q_latent: Tensor, table: Tensor, cache: Tensor, batch: Batch[Tensor], lora_slots: Tensor | None
    ) -> ChosenKeys:
        """Stores the tokens' index keys, and returns the keys that each token has chosen."""
        q, k, head_weights = self._project(x, q_latent, lora_slots)
        return ChosenKeys(
            self.backend.choose_keys(q, k, head_weights, table, self.top_k, cache, batch), batch.positions
        )

    def _project(self, x: Tensor, q_latent: Tensor, lora_slots: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the tokens' queries, their normalized keys, and the weight of each head."""
        k = self.k(x, lora_slots)
        self.backend.layer_norm(k, self.gain.weight, self.bias.weight, _MLA_NORM_EPS)
        return self.q(q_latent, lora_slots), k, self.weights(x, lora_slots)


class _PoolGates(Linear):
    """The matrix that gives a token's gates within its pool, and the `pool_bias` that each place in a pool adds."""

    def __init__(self, ctx: LayerContext, name: str, spec: IndexerSpec) -> None:
        matrix_name = f"{name}.index_kpool_compress_gate"  # a bare tensor, which no adapter can name
        hidden_slice = WeightSlice.full(ctx.shard.spec.hidden_size)
        parts = [(matrix_name, WeightSlice.full(spec.head_size))]
        super().__init__(ctx, hidden_slice, parts, adapted_as=[], role="exact")
        self._names = (matrix_name, f"{name}.index_kpool_compress_ape")
        self.pool_bias = torch.empty(spec.pool_size, spec.head_size, device=ctx.backend.device)

    def tensor_names(self) -> Iterable[str]:
        return self._names

    def load(self, checkpoint: Checkpoint) -> None:
        matrix_name, bias_name = self._names
        self.ctx.backend.fill(self.matrix, checkpoint.read(matrix_name, self.parts[0][1], self.inputs))
        self.pool_bias.copy_(checkpoint.read(bias_name, *map(WeightSlice.full, self.pool_bias.shape)))


class PooledIndexer(MLAIndexer):
    """Chooses whole pools of consecutive keys, each scored by one key. A token also attends to its unfinished pool."""

    def __init__(self, ctx: LayerContext, name: str, query_rank: int, spec: IndexerSpec) -> None:
        super().__init__(ctx, name, query_rank, spec)
        if ctx.backend.page_size % spec.pool_size:
            raise StartupError(
                f"index_kpool must divide the page size of {ctx.backend.page_size}, and is {spec.pool_size}"
            )
        self.pool_size = spec.pool_size
        self.gates = _PoolGates(ctx, name, spec)

    def forward(
        self, x: Tensor, q_latent: Tensor, table: Tensor, cache: Tensor, batch: Batch[Tensor], lora_slots: Tensor | None
    ) -> ChosenKeys:
        backend = self.backend
        q, k, head_weights = self._project(x, q_latent, lora_slots)
        backend.pool_keys(k, self.gates(x, None), self.gates.pool_bias, cache, batch)
        return backend.choose_pools(backend.activation(q), head_weights, self.top_k, self.pool_size, cache, batch)


class MLAAttention(nn.Module):
    """One rank's heads of a latent attention layer. Every rank caches the whole latent.

    No key or value is ever expanded, even in prefill, so that a token has the same bits in prefill and decode.
    """

    def __init__(self, ctx: LayerContext, name: str, layer: LayerSpec, mla: MLASpec) -> None:
        super().__init__()
        self.backend = ctx.backend
        heads = ctx.shard.query_heads
        spec = ctx.shard.spec
        name = f"{name}.self_attn"
        hidden_slice = WeightSlice.full(spec.hidden_size)
        size = mla.qk_nope_head_dim + spec.head_size
        self.attention_spec = Heads(
            len(heads),
            1,
            mla.kv_lora_rank + spec.head_size,
            own_scale=spec.scales.attention,
            latent=mla.kv_lora_rank,
            coded=ctx.quant_plan.kv_cache_kind,
        )
        if self.attention_spec.coded and FEATURE_QUANTIZED_LATENT_KV not in ctx.backend.extras:
            raise StartupError(
                f"--kv-cache-dtype gives this model {FEATURE_QUANTIZED_LATENT_KV}, which this device lacks; leave the "
                f'flag out. A plug-in that supports it adds "{FEATURE_QUANTIZED_LATENT_KV}" to its backend\'s `extras`'
            )

        rope_order = rope_channel_order(spec) or range(spec.head_size)
        starts = range(0, len(heads) * size, size)
        # The queries are loaded with all heads' channels without RoPE first, and then all heads' rotary channels.
        order = [start + i for start in starts for i in range(mla.qk_nope_head_dim)]
        order += [start + mla.qk_nope_head_dim + i for start in starts for i in rope_order]
        q = replace(head_channels(heads, spec.num_query_heads, size), permutation=tuple(order))
        self.q_down = None
        if mla.q_lora_rank:
            q_latent = WeightSlice.full(mla.q_lora_rank)
            self.q_down = Linear(ctx, hidden_slice, [(f"{name}.q_a_proj", q_latent)], bias=layer.qkv_bias)
            self.q_norm = VectorWeight(ctx.backend, f"{name}.q_a_layernorm.weight", q_latent)
            self.q = Linear(ctx, q_latent, [(f"{name}.q_b_proj", q)])
        else:
            self.q = Linear(ctx, hidden_slice, [(f"{name}.q_proj", q)])
        self.query_scale = QueryScale(ctx, layer.query_scale, len(heads) * size) if layer.query_scale else None

        key = replace(
            WeightSlice.full(mla.kv_lora_rank + spec.head_size),
            permutation=(*range(mla.kv_lora_rank), *(mla.kv_lora_rank + i for i in rope_order)),
        )
        self.kv = Linear(ctx, hidden_slice, [(f"{name}.kv_a_proj_with_mqa", key)], bias=layer.qkv_bias)
        self.input_format = self.kv.input_format
        self.kv_norm = VectorWeight(ctx.backend, f"{name}.kv_a_layernorm.weight", WeightSlice.full(mla.kv_lora_rank))
        self.absorb = _AbsorbedKVProjection(ctx, f"{name}.kv_b_proj", mla, for_keys=True)
        self.expand = _AbsorbedKVProjection(ctx, f"{name}.kv_b_proj", mla, for_keys=False)
        values = head_channels(heads, spec.num_query_heads, mla.v_head_dim)
        self.o_proj = Linear(ctx, values, [(f"{name}.o_proj", hidden_slice)], bias=layer.output_bias)
        self.norm_eps = spec.norm_eps if mla.uses_model_norm_eps else _MLA_NORM_EPS
        self.key_choice = ctx.key_choice
        self.indexer = None
        if mla.indexer and not layer.reuses_chosen_keys:
            indexer_class = PooledIndexer if mla.indexer.pool_size else MLAIndexer
            self.indexer = indexer_class(ctx, f"{name}.indexer", mla.q_lora_rank, mla.indexer)
        self.cache_specs: LayerCacheSpecs = (self.attention_spec,)
        if self.indexer:
            self.cache_specs += (self.indexer.cache_spec,)

    def forward(
        self, x: Tensor, rope: RopeTables, caches: list[Tensor], batch: Batch[Tensor], lora_slots: Tensor | None
    ) -> Tensor:
        """Stores the tokens' latents, and returns their attention, [tokens, query heads * v_head_dim]."""
        backend = self.backend
        kv = self.kv(x, lora_slots)
        norm = LatentNorm(self.kv_norm.weight, self.norm_eps)
        q_latent = x
        if self.q_down:
            q_down = self.q_down(x, lora_slots)
            q_latent = backend.rms_norm_for(q_down, self.q_norm.weight, self.norm_eps, self.q.input_format)
        table = rope.tables[0]
        cache = caches[0]
        q = self.q(q_latent, lora_slots)
        if self.query_scale:
            self.query_scale.apply(q, batch.positions)
        q_nope, q_pe = backend.latent_store(q, kv, table, norm, self.attention_spec, cache, batch)
        if self.indexer:
            self.key_choice.keys = self.indexer(x, q_latent, table, caches[1], batch, lora_slots)
        chosen = self.key_choice.keys
        queries = self.absorb(q_nope, None)
        if chosen:
            batch = chosen.attention_batch(batch)
            mixed = backend.chosen_attention(queries, q_pe, chosen.slots, self.attention_spec, cache, batch)
        else:
            mixed = backend.latent_attention(queries, q_pe, self.attention_spec, cache, batch)
        values: Tensor = self.expand(mixed, None)
        return values
