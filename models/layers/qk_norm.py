"""RMS norms that each span all of a token's query heads, or all of its key heads, and so all the ranks."""

from torch import Tensor, nn

from shoal.kernels.interface.attention import HeadNorms
from shoal.kernels.interface.shapes import Heads
from shoal.models.layers.context import LayerContext
from shoal.models.layers.loadable import VectorWeight
from shoal.models.loading.checkpoint import WeightSlice


class QKNormAcrossHeads(nn.Module):
    """Normalizes one rank's queries and keys by the mean squares of all ranks' heads."""

    def __init__(self, ctx: LayerContext, name: str, queries: WeightSlice, keys: WeightSlice, heads: Heads) -> None:
        """`queries` and `keys` are this rank's channels, in the order in which its projection gives them."""
        super().__init__()
        self.ctx = ctx
        self.heads = heads
        spec = ctx.shard.spec
        self.q_norm = VectorWeight(ctx.backend, f"{name}.q_norm.weight", queries)
        self.k_norm = VectorWeight(ctx.backend, f"{name}.k_norm.weight", keys)
        self.norms = HeadNorms(self.q_norm.weight, self.k_norm.weight, spec.norm_eps)
        # Where several ranks hold copies of one KV head, only the first of them counts it.
        counts_keys = ctx.shard.query_heads.start % (spec.num_query_heads // spec.num_kv_heads) == 0
        self.factors = (1 / queries.full_size, 1 / keys.full_size if counts_keys else 0.0)

    def forward(self, qkv: Tensor) -> None:
        """Normalizes in place the queries and keys in `qkv`, the result of the layer's projection."""
        backend = self.ctx.backend
        mean_squares = backend.qk_mean_squares(qkv, self.heads, *self.factors)
        if self.ctx.tp_collective:
            share = mean_squares
            mean_squares = backend.zeros(share)
            self.ctx.sum_into(mean_squares, share)
        backend.normalize_qk(qkv, mean_squares, self.norms)
