"""Hash routing, in which a fixed table gives each token id its experts, and the router only weighs them."""

from collections.abc import Iterable

import torch
from torch import Tensor

from shoal.configs.errors import StartupError
from shoal.models.layers.context import LayerContext
from shoal.models.layers.expert_store import ExpertStore
from shoal.models.layers.linear import Linear
from shoal.models.layers.loadable import LoadableModule
from shoal.models.layers.mlp import MLPTokens
from shoal.models.layers.moe import MoELayer
from shoal.models.layers.router import ExpertChoice
from shoal.models.loading.checkpoint import Checkpoint, WeightSlice
from shoal.models.spec import MoESpec


class HashRouter(LoadableModule):
    """Looks up each token's experts, and weighs them by the spec's `Routing`. Every rank has all of it."""

    def __init__(self, ctx: LayerContext, layer: str, spec: MoESpec) -> None:
        super().__init__()
        self.backend = ctx.backend
        self.spec = spec
        model = ctx.shard.spec
        name = f"{layer}.{spec.router}"
        parts = [(name, WeightSlice.full(spec.num_experts))]
        self.projection = Linear(ctx, WeightSlice.full(model.hidden_size), parts, role="exact")
        self.table_name = f"{name}.tid2eid"
        self.table = torch.empty(model.vocab_size, spec.routing.top_k, dtype=torch.int32, device=ctx.backend.device)

    def tensor_names(self) -> Iterable[str]:
        return [self.table_name]

    def load(self, checkpoint: Checkpoint) -> None:
        table = checkpoint.read(self.table_name, *map(WeightSlice.full, self.table.shape))
        if table.is_floating_point() or not 0 <= table.min() <= table.max() < self.spec.num_experts:
            raise StartupError(f"{self.table_name} must hold integers from 0 to {self.spec.num_experts - 1}")
        self.table.copy_(table)

    def forward(self, x: Tensor, tokens: Tensor, lora_slots: Tensor | None) -> ExpertChoice:
        """Returns the experts for the activation `x` [tokens, hidden_size], whose token ids are `tokens`."""
        ids = self.backend.select_rows(self.table, tokens)
        return ExpertChoice(ids, self.backend.weigh_experts(self.projection(x, lora_slots), ids, self.spec.routing))


class HashMoELayer(MoELayer):
    """An MoE layer with a `HashRouter`."""

    def __init__(self, ctx: LayerContext, name: str, spec: MoESpec, store: ExpertStore, layer: int) -> None:
        super().__init__(ctx, name, spec, store, layer, HashRouter(ctx, name, spec))

    def add_to(self, hidden: Tensor, x: Tensor, tokens: MLPTokens) -> None:
        """Runs `x` through the experts of its tokens' ids, and adds the weighted results to `hidden`."""
        ids = tokens.batch_ids
        if tokens.rows is not None:
            ids = self.ctx.backend.select_rows(ids[:, None], tokens.rows)[:, 0]
        self.add_chosen(hidden, x, self.router(x, ids, tokens.lora_slots), tokens.num_real, tokens.lora_slots)
