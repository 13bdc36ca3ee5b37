"""What a runner needs of one rank's part of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence, Set
from typing import TYPE_CHECKING

from torch import Tensor

from shoal.kernels.batch import Batch, HostBatch, Sights
from shoal.kernels.shapes import Heads, Recurrence
from shoal.models.checkpoint import Checkpoint
from shoal.models.expert_store import ExpertStore
from shoal.models.layers import Rig

if TYPE_CHECKING:
    from shoal.models.long.sparse import SparseAttention
    from shoal.models.vision.tower import Tower

Kept = tuple[
    Heads | Recurrence, ...
]  # a layer's caches. A pool has the first under its index, and a second under ~index
Caches = Sequence[Mapping[int, Tensor]]  # as `Model.cache_layouts`


class Model(ABC):
    cache_layouts: Sequence[Mapping[int, Heads | Recurrence]]  # by layer: the main pool's, and the annex's
    border: Tensor  # for each row, what arrives from the stage before and is left for the next
    particulars: object  # that decide its bits, beside its spec, its weights and the backend
    experts: ExpertStore | None = None
    tower: "Tower | None" = None
    sparse: "SparseAttention | None" = None
    eager = False  # its pass cannot be captured

    def __init__(self, rig: Rig) -> None:
        self.ops, self.shard, self.adapters, self.plan = rig.ops, rig.shard, rig.adapters, rig.plan

    @abstractmethod
    def __call__(self, tokens: Tensor, batch: Batch[Tensor], caches: Caches, adapted: bool = False) -> Tensor:
        """On a lane's leader, for each output: its logits, or what the `Pooler` takes. Other ranks' are of no use."""

    @abstractmethod
    def weight_memory(self) -> list[Tensor]:
        """The matrices and experts that are on the device."""

    @abstractmethod
    def plan_refill(self, checkpoint: Checkpoint, changed: Set[str]) -> Callable[[], None]:
        """The result writes those tensors over the model's own, in place. It is for between two steps."""

    def begin(self) -> None:
        """The passes so far were rehearsals."""
        if self.experts:
            self.experts.begin()

    def look(self, host: HostBatch, sights: Sights | None) -> None:  # noqa: B027
        """Before each pass."""

    def weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.weight_memory())
