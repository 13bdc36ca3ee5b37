"""What rides with a rank's model: it has memory at the pool's page numbers, and follows the model's life."""

from collections.abc import Callable, Set

from torch import Tensor

from shoal.engine.worker.warmup import Warmup
from shoal.models.loading.checkpoint import Checkpoint


class DraftRunner:
    """This one is nobody. A learned drafter is one."""

    def allocate(self, pages: int) -> None:
        """In place of any that it had."""

    def kv_tensors(self) -> list[Tensor]:
        """All that has a row for each page."""
        return []

    def capture_graphs(self) -> None:
        """The model's pass is being captured, over the memory that there is now."""

    def release_graphs(self) -> None:
        """It must let go of what it captured."""

    def reset(self) -> None:
        """No page holds what it did."""

    def after_target_forward(self, slots: Tensor) -> None:
        """Ends each forward pass, with its `Batch.slots`. It may be captured, so it must not read the device."""

    def prepare_reload(self, checkpoint: Checkpoint, changed: Set[str]) -> Callable[[], object]:
        """As `Model.plan_refill`, for a change to the model's weights."""
        return lambda: None

    def warm_up(self, rehearsal: Warmup) -> None:
        """So that its kernels are compiled."""
