"""A layer's attention, as far as a rank holds it. The block applies its `output`."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor, nn

from shoal.kernels.backend import HeadNorms, LatentNorm
from shoal.kernels.batch import Batch
from shoal.kernels.shapes import Heads
from shoal.models.checkpoint import Checkpoint, Cut
from shoal.models.layers import Linear, Rig, Vector
from shoal.models.model import Kept
from shoal.models.rope import Turning, head_order
from shoal.models.spec import IndexerSpec, LatentSpec, LayerSpec

_LATENT_EPS = 1e-6  # of the inner norms, whatever the config says

# In place of plain attention: from the layer, its product, its turned queries, and its cache with this step's rows.
Method = Callable[["Attention", Tensor, Tensor, Tensor, Batch[Tensor]], Tensor]


def _channels(heads: range, among: int, size: int, first: int = 0) -> Cut:
    return Cut(among * size, range((first + heads.start) * size, (first + heads.stop) * size))


class Attention(nn.Module):
    def __init__(self, rig: Rig, name: str, layer: LayerSpec, inputs_width: int) -> None:
        super().__init__()
        self.ops, shard, spec = rig.ops, rig.shard, rig.shard.spec
        size, width, order = spec.head_size, Cut.whole(spec.width), head_order(spec)
        sheds = spec.sheds(layer) and rig.ops.sheds and rig.sheds
        rule = (layer.window, spec.scales.attention_cap, spec.scales.attention)
        self.heads = Heads(
            len(shard.queries), len(shard.kv), size, *rule, causal=not spec.encoder, sheds=sheds, coded=rig.plan.cache
        )
        self.kept: Kept = (self.heads,)
        self.rope = 1 if spec.window_rope and layer.window else 0  # which of the model's
        self.method: Method | None = None

        ends = (
            spec.encoder.attention if spec.encoder else [f"{spec.block.attention}.{letter}_proj" for letter in "qkvo"]
        )
        *inputs, output = (f"{name}.{end}" for end in ends)
        mixed = q = _channels(shard.queries, spec.query_heads, size)
        k = v = _channels(shard.kv, spec.kv_heads, size)
        if spec.block.qkv:
            inputs, every = [f"{name}.{spec.block.qkv}"] * 3, spec.query_heads + 2 * spec.kv_heads
            q = _channels(shard.queries, every, size)
            k, v = (_channels(shard.kv, every, size, spec.query_heads + nth * spec.kv_heads) for nth in range(2))
        q, k, self.gate = replace(q, order=order), replace(k, order=order), None
        if spec.block.gated_attention:
            q, gates = (
                Cut.of(2 * q.size, ((2 * head + half) * size + i for head in shard.queries for i in own or range(size)))
                for half, own in enumerate((order, ()))
            )
            self.gate = Linear(rig, width, [(inputs[0], gates)], bias=layer.qkv_bias)
        self.qkv = Linear(rig, Cut.whole(inputs_width), list(zip(inputs, (q, k, v), strict=True)), bias=layer.qkv_bias)
        self.output = Linear(rig, mixed, [(output, width)], bias=layer.output_bias, gains=spec.scales.after_attention)

        self.norms, self.sinks = None, None
        if layer.qk_norm:
            head, offset = Cut(size, range(size), order), spec.block.norm_offset
            self.q_norm = Vector(rig.ops, f"{name}.self_attn.q_norm.weight", head, offset=offset)
            self.k_norm = Vector(rig.ops, f"{name}.self_attn.k_norm.weight", head, offset=offset)
            self.norms = HeadNorms(self.q_norm.weight, self.k_norm.weight, spec.norm_eps)
        if spec.block.sinks:
            self.sinks = Vector(rig.ops, f"{name}.self_attn.sinks", Cut(spec.query_heads, shard.queries))

    @property
    def sink_scores(self) -> Tensor | None:
        return self.sinks.weight if self.sinks else None

    def forward(
        self, x: Tensor, turning: Turning, caches: list[Tensor], batch: Batch[Tensor], adapters: Tensor | None
    ) -> Tensor:
        qkv, table, (cache,) = self.qkv(x, adapters), turning.tables[self.rope], caches
        batch = batch.in_annex() if self.heads.sheds else batch
        queries = self.ops.rope_store(
            qkv, table, self.norms, self.heads, cache, replace(batch, positions=turning.lines)
        )
        if self.method:
            attended = self.method(self, qkv, queries, cache, batch)
        else:
            attended = self.attend_plainly(queries, cache, batch)
        if self.gate:
            self.ops.sigmoid_gate(attended, self.gate(x, adapters))
        return attended

    def attend_plainly(self, queries: Tensor, cache: Tensor, batch: Batch[Tensor]) -> Tensor:
        if self.sinks:
            return self.ops.attention_with_sinks(queries, self.heads, cache, batch, self.sinks.weight)
        return self.ops.attention(queries, self.heads, cache, batch)


class _Absorbed(Linear):
    """The keys' or the values' rows of the matrix that expands a latent. The keys' are transposed, to take each
    head's query into the latent's space instead."""

    def __init__(self, rig: Rig, name: str, latent: LatentSpec, keys: bool) -> None:
        inputs, outputs = (latent.plain, latent.rank) if keys else (latent.rank, latent.value)
        super().__init__(
            rig, Cut.whole(inputs), [(name, Cut.whole(len(rig.shard.queries) * outputs))], adapted_as=[], role="exact"
        )
        self._name, self._latent, self._keys = name, latent, keys

    def load(self, checkpoint: Checkpoint) -> None:
        latent, shard = self._latent, self.rig.shard
        rows = _channels(shard.queries, shard.spec.query_heads, latent.plain + latent.value)
        both = checkpoint.read(f"{self._name}.weight", rows, Cut.whole(latent.rank))
        keys, values = both.unflatten(0, (len(shard.queries), -1)).tensor_split([latent.plain], dim=1)
        self.rig.ops.fill(self.matrix, (keys.mT if self._keys else values).flatten(0, 1))

    def forward(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        return self.rig.ops.linear_by_head(x, self.matrix)


class Indexer(nn.Module):
    """Every rank has all of it. Its scales are positive, and so change no choice."""

    def __init__(self, rig: Rig, name: str, query_rank: int, spec: IndexerSpec) -> None:
        super().__init__()
        self.ops, self.top, width, key = rig.ops, spec.top, Cut.whole(rig.shard.spec.width), Cut.whole(spec.size)
        self.kept = Heads(spec.heads, 1, spec.size, latent=spec.size)
        self.q = Linear(rig, Cut.whole(query_rank), [(f"{name}.wq_b", Cut.whole(spec.heads * spec.size))])
        self.k = Linear(rig, width, [(f"{name}.wk", key)], role="exact")
        self.weights = Linear(rig, width, [(f"{name}.weights_proj", Cut.whole(spec.heads))], role="exact")
        self.gain, self.bias = (Vector(rig.ops, f"{name}.k_norm.{kind}", key) for kind in ("weight", "bias"))

    def forward(
        self, x: Tensor, narrow: Tensor, table: Tensor, cache: Tensor, batch: Batch[Tensor], adapters: Tensor | None
    ) -> Tensor:
        self.ops.layer_norm(k := self.k(x, adapters), self.gain.weight, self.bias.weight, _LATENT_EPS)
        return self.ops.choose_keys(
            self.q(narrow, adapters), k, self.weights(x, adapters), table, self.top, cache, batch
        )


class LatentAttention(nn.Module):
    """No key or value is ever expanded, in prefill either, so that a row has the same bits in both. Every rank
    has the whole latent."""

    def __init__(self, rig: Rig, name: str, layer: LayerSpec, latent: LatentSpec) -> None:
        super().__init__()
        self.ops, own, spec, name = rig.ops, rig.shard.queries, rig.shard.spec, f"{name}.self_attn"
        width, size = Cut.whole(spec.width), latent.plain + spec.head_size
        self.heads = Heads(
            len(own), 1, latent.rank + spec.head_size, own_scale=spec.scales.attention, latent=latent.rank
        )

        halves = head_order(spec) or range(spec.head_size)
        starts = range(0, len(own) * size, size)
        order = [start + i for start in starts for i in range(latent.plain)]
        order += [start + latent.plain + i for start in starts for i in halves]
        q = replace(_channels(own, spec.query_heads, size), order=tuple(order))
        self.q_down = None
        if latent.query_rank:
            narrow = Cut.whole(latent.query_rank)
            self.q_down = Linear(rig, width, [(f"{name}.q_a_proj", narrow)], bias=layer.qkv_bias)
            self.q_norm = Vector(rig.ops, f"{name}.q_a_layernorm.weight", narrow)
            self.q = Linear(rig, narrow, [(f"{name}.q_b_proj", q)])
        else:
            self.q = Linear(rig, width, [(f"{name}.q_proj", q)])

        key = replace(
            Cut.whole(latent.rank + spec.head_size), order=(*range(latent.rank), *(latent.rank + i for i in halves))
        )
        self.kv = Linear(rig, width, [(f"{name}.kv_a_proj_with_mqa", key)], bias=layer.qkv_bias)
        self.kv_norm = Vector(rig.ops, f"{name}.kv_a_layernorm.weight", Cut.whole(latent.rank))
        self.absorb, self.expand = (_Absorbed(rig, f"{name}.kv_b_proj", latent, keys) for keys in (True, False))
        values = _channels(own, spec.query_heads, latent.value)
        self.output = Linear(rig, values, [(f"{name}.o_proj", width)], bias=layer.output_bias)
        self.indexer = Indexer(rig, f"{name}.indexer", latent.query_rank, latent.indexer) if latent.indexer else None
        self.kept: Kept = (self.heads, self.indexer.kept) if self.indexer else (self.heads,)

    def forward(
        self, x: Tensor, turning: Turning, caches: list[Tensor], batch: Batch[Tensor], adapters: Tensor | None
    ) -> Tensor:
        ops, kv, norm = self.ops, self.kv(x, adapters), LatentNorm(self.kv_norm.weight, _LATENT_EPS)
        narrow = ops.rms_norm(self.q_down(x, adapters), self.q_norm.weight, _LATENT_EPS) if self.q_down else x
        table, cache = turning.tables[0], caches[0]
        plain, turned = ops.latent_store(self.q(narrow, adapters), kv, table, norm, self.heads, cache, batch)
        if self.indexer:
            chosen = self.indexer(x, narrow, table, caches[1], batch, adapters)
            mixed = ops.chosen_attention(self.absorb(plain, None), turned, chosen, self.heads, cache, batch)
        else:
            mixed = ops.latent_attention(self.absorb(plain, None), turned, self.heads, cache, batch)
        values: Tensor = self.expand(mixed, None)
        return values
