"""The interface between the model runner and one rank's shard of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence, Set
from typing import TYPE_CHECKING

from torch import Tensor

from shoal.kernels.batch import Batch, HostBatch, ImageBatch
from shoal.kernels.interface.shapes import CacheShape
from shoal.models.layers.caches import LayerCaches
from shoal.models.layers.context import LayerContext
from shoal.models.layers.expert_store import ExpertStore
from shoal.models.loading.checkpoint import Checkpoint
from shoal.models.long_context.sparse import SparseAttention

if TYPE_CHECKING:  # importing the tower loads transformers and Pillow
    from shoal.models.vision.tower import VisionTower


class Model(ABC):
    """One rank's shard of a model, loaded on a backend."""

    # The main pool's caches and the hybrid pool's, each by cache key.
    cache_specs: Sequence[Mapping[int, CacheShape]]
    intermediate_tensors: Tensor  # [max tokens, n]: what one pipeline stage passes to the next
    hash_inputs: object  # whatever decides the output bits, besides the spec, the weights and the backend
    expert_store: ExpertStore | None = None
    vision_tower: "VisionTower | None" = None
    sparse_attention: SparseAttention | None = None
    requires_eager = False  # whether its forward pass cannot be captured

    def __init__(self, ctx: LayerContext) -> None:
        self.backend = ctx.backend
        self.shard = ctx.shard
        self.lora_bank = ctx.lora_bank
        self.quant_plan = ctx.quant_plan

    @abstractmethod
    def __call__(self, tokens: Tensor, batch: Batch[Tensor], caches: LayerCaches, uses_lora: bool = False) -> Tensor:
        """Runs one forward pass. `uses_lora` says whether any token in the batch has an adapter.

        On an engine's leader rank, the result has a row for each of `batch.outputs`: its logits, or the input of the
        `Pooler`. The other ranks' results are of no use.
        """

    @abstractmethod
    def weight_tensors(self) -> list[Tensor]:
        """Returns the matrices and experts that are on the device."""

    @abstractmethod
    def prepare_reload(self, checkpoint: Checkpoint, changed: Set[str]) -> Callable[[], None]:
        """Returns a function that writes the `changed` tensors over the model's, in place. Call it between steps."""

    def end_warmup(self) -> None:
        """Discards the statistics that the warm-up passes gathered."""
        if self.expert_store:
            self.expert_store.reset_counts()

    def prepare_step(self, host: HostBatch, images: ImageBatch | None) -> None:  # noqa: B027
        """Fills the buffers that the next forward pass reads. It runs outside any captured graph."""

    def weight_bytes(self) -> int:
        """Returns the size of `weight_tensors`."""
        return sum(tensor.nbytes for tensor in self.weight_tensors())
