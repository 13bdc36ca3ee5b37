"""What a runner needs of one rank's part of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence, Set
from typing import TYPE_CHECKING

from torch import Tensor

from shoal.kernels.batch import Batch, HostBatch, ImageBatch
from shoal.kernels.interface.shapes import Heads, RecurrentLayerShape
from shoal.models.layers.expert_store import ExpertStore
from shoal.models.layers.linear import LayerContext
from shoal.models.loading.checkpoint import Checkpoint

if TYPE_CHECKING:
    from shoal.models.long_context.sparse import SparseAttention
    from shoal.models.vision.tower import VisionTower

LayerCacheSpecs = tuple[
    Heads | RecurrentLayerShape, ...
]  # a layer's caches. A pool has the first under its index, and a second under ~index
LayerCaches = Sequence[Mapping[int, Tensor]]  # as `Model.cache_layouts`


class Model(ABC):
    cache_specs: Sequence[Mapping[int, Heads | RecurrentLayerShape]]  # by layer: the main pool's, and the annex's
    intermediate_tensors: Tensor  # for each row, what arrives from the stage before and is left for the next
    hash_inputs: object  # that decide its bits, beside its spec, its weights and the backend
    expert_store: ExpertStore | None = None
    vision_tower: "VisionTower | None" = None
    sparse_attention: "SparseAttention | None" = None
    requires_eager = False  # its pass cannot be captured

    def __init__(self, rig: LayerContext) -> None:
        self.backend, self.shard, self.lora_bank, self.quant_plan = (
            rig.backend,
            rig.shard,
            rig.lora_bank,
            rig.quant_plan,
        )

    @abstractmethod
    def __call__(self, tokens: Tensor, batch: Batch[Tensor], caches: LayerCaches, adapted: bool = False) -> Tensor:
        """On a lane's leader, for each output: its logits, or what the `Pooler` takes. Other ranks' are of no use."""

    @abstractmethod
    def weight_tensors(self) -> list[Tensor]:
        """The matrices and experts that are on the device."""

    @abstractmethod
    def prepare_reload(self, checkpoint: Checkpoint, changed: Set[str]) -> Callable[[], None]:
        """The result writes those tensors over the model's own, in place. It is for between two steps."""

    def end_warmup(self) -> None:
        """The passes so far were rehearsals."""
        if self.expert_store:
            self.expert_store.reset_counts()

    def prepare_step(self, host: HostBatch, sights: ImageBatch | None) -> None:  # noqa: B027
        """Before each pass."""

    def weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.weight_tensors())
