"""The context that every layer of a rank is built with."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from shoal.kernels.backend import Backend
from shoal.kernels.distributed.collective import Collective
from shoal.kernels.distributed.token_dispatcher import TokenDispatcher
from shoal.kernels.interface.latent_attention import ChosenKeys
from shoal.models.lora.bank import LoraBank
from shoal.models.quantization.plan import QuantPlan
from shoal.models.shard import ModelShard


@dataclass
class KeyChoice:
    """The keys that the latest indexer of the forward pass under way chose, for the layers that have no indexer."""

    keys: ChosenKeys | None = None


@dataclass(frozen=True)
class LayerContext:
    """What one rank builds its shard of the model on: its backend, its collectives and its LoRA bank."""

    backend: Backend
    shard: ModelShard
    tp_collective: Collective | None  # None without tensor parallelism
    dispatchers: Sequence[TokenDispatcher]  # one for each micro-batch
    lora_bank: LoraBank
    quant_plan: QuantPlan = field(default_factory=QuantPlan)
    allows_hybrid_cache: bool = True  # whether sliding-window layers may keep their pages in the hybrid pool
    key_choice: KeyChoice = field(default_factory=KeyChoice)

    def sum_into(self, hidden: Tensor, partial: Tensor, rounded: bool = False) -> None:
        """Adds every tensor-parallel rank's `partial` to `hidden`, as `Collective.all_reduce_add` does."""
        if self.tp_collective:
            self.tp_collective.all_reduce_add(hidden, partial, rounded)
        else:
            self.backend.add_partials(hidden, partial)
