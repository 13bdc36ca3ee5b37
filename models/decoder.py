"""The native decoder: one pre-norm transformer, shaped by a `DecoderSpec`."""

from collections.abc import Sequence

from torch import Tensor, nn

from shoal.kernels.backend import Backend, HeadNorms, Heads
from shoal.kernels.batch import Batch
from shoal.models.layers import Linear, RmsNorm
from shoal.models.spec import DecoderSpec, LayerSpec


class Attention(nn.Module):
    def __init__(self, ops: Backend, name: str, spec: DecoderSpec, layer: LayerSpec) -> None:
        super().__init__()
        self.ops = ops
        self.heads = Heads(spec.query_heads, spec.kv_heads, spec.head_size, layer.window)
        q, kv = spec.query_heads * spec.head_size, spec.kv_heads * spec.head_size
        parts = {f"{name}.q_proj": q, f"{name}.k_proj": kv, f"{name}.v_proj": kv}
        self.qkv = Linear(ops, spec.width, parts, bias=layer.qkv_bias)
        self.output = Linear(ops, q, {f"{name}.o_proj": spec.width}, bias=layer.output_bias)
        self.norms = None
        if layer.qk_norm:
            self.q_norm = RmsNorm(ops, f"{name}.q_norm", spec.head_size, spec.norm_eps)
            self.k_norm = RmsNorm(ops, f"{name}.k_norm", spec.head_size, spec.norm_eps)
            self.norms = HeadNorms(self.q_norm.weight, self.k_norm.weight, spec.norm_eps)

    def forward(self, x: Tensor, rotations: Tensor, cache: Tensor, batch: Batch[Tensor]) -> Tensor:
        queries = self.ops.rope_store(self.qkv(x), rotations, self.norms, self.heads, cache, batch)
        return self.ops.attention(queries, self.heads, cache, batch)


class Mlp(nn.Module):
    def __init__(self, ops: Backend, name: str, spec: DecoderSpec, layer: LayerSpec) -> None:
        super().__init__()
        parts = {f"{name}.gate_proj": spec.mlp_width, f"{name}.up_proj": spec.mlp_width}
        self.gate_up = Linear(ops, spec.width, parts, bias=layer.mlp_bias, gated=True)
        self.down = Linear(ops, spec.mlp_width, {f"{name}.down_proj": spec.width}, bias=layer.mlp_bias)

    def add_to(self, hidden: Tensor, x: Tensor) -> None:
        self.down.add_to(hidden, self.gate_up(x))


class Block(nn.Module):
    def __init__(self, ops: Backend, name: str, spec: DecoderSpec, layer: LayerSpec) -> None:
        super().__init__()
        self.ops = ops
        self.attention_norm = RmsNorm(ops, f"{name}.input_layernorm", spec.width, spec.norm_eps)
        self.attention = Attention(ops, f"{name}.self_attn", spec, layer)
        self.mlp_norm = RmsNorm(ops, f"{name}.post_attention_layernorm", spec.width, spec.norm_eps)
        self.mlp = Mlp(ops, f"{name}.mlp", spec, layer)

    def forward(self, hidden: Tensor, rotations: Tensor, cache: Tensor, batch: Batch[Tensor], last: bool) -> Tensor:
        attended = self.attention(self.attention_norm(hidden), rotations, cache, batch)
        if last:  # the other rows have left their keys and values, and nothing else of them is needed
            hidden, attended = self.ops.select(hidden, batch.outputs), self.ops.select(attended, batch.outputs)
        self.attention.output.add_to(hidden, attended)
        self.mlp.add_to(hidden, self.mlp_norm(hidden))
        return hidden


class Decoder(nn.Module):
    def __init__(self, ops: Backend, spec: DecoderSpec, rotations: Tensor) -> None:
        super().__init__()
        self.ops = ops
        self.rotations = rotations.to(ops.device)
        self.embedding = Linear(ops, spec.width, {"model.embed_tokens": spec.vocab_size})
        blocks = [Block(ops, f"model.layers.{i}", spec, layer) for i, layer in enumerate(spec.layers)]
        self.blocks = nn.ModuleList(blocks)
        self.norm = RmsNorm(ops, "model.norm", spec.width, spec.norm_eps)
        self.head = self.embedding if spec.tied else Linear(ops, spec.width, {"lm_head": spec.vocab_size})
        self.cache_layout = [block.attention.heads for block in blocks]  # one pool for each

    def forward(self, tokens: Tensor, batch: Batch[Tensor], caches: Sequence[Tensor]) -> Tensor:
        """float32 logits [outputs, vocabulary]."""
        hidden = self.ops.embed(tokens, self.embedding.matrix)
        for block, cache in zip(self.blocks, caches, strict=True):
            hidden = block(hidden, self.rotations, cache, batch, last=block is self.blocks[-1])
        logits: Tensor = self.head(self.norm(hidden))
        return logits
