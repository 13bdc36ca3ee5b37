"""What rides with a rank's model: it has memory at the pool's page numbers, and follows the model's life."""

from collections.abc import Callable, Set

from torch import Tensor

from shoal.engine.rehearsal import Rehearsal
from shoal.models.checkpoint import Checkpoint


class Passenger:
    """This one is nobody. A learned drafter is one."""

    def allocate(self, pages: int) -> None:
        """In place of any that it had."""

    def memory(self) -> list[Tensor]:
        """All that has a row for each page."""
        return []

    def wake(self) -> None:
        """The model's pass is being captured, over the memory that there is now."""

    def rest(self) -> None:
        """It must let go of what it captured."""

    def forget(self) -> None:
        """No page holds what it did."""

    def observe(self, slots: Tensor) -> None:
        """Ends each forward pass, with its `Batch.slots`. It may be captured, so it must not read the device."""

    def plan_refill(self, checkpoint: Checkpoint, changed: Set[str]) -> Callable[[], object]:
        """As `Model.plan_refill`, for a change to the model's weights."""
        return lambda: None

    def rehearse(self, rehearsal: Rehearsal) -> None:
        """So that its kernels are compiled."""
