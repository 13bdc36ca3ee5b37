"""The hooks through which the model runner keeps a draft model in step with the target model."""

from collections.abc import Callable, Set

from torch import Tensor

from shoal.engine.worker.warmup import Warmup
from shoal.models.layers.caches import LayerCaches
from shoal.models.loading.checkpoint import Checkpoint


class DraftRunner:
    """Hooks that keep a draft model's memory, which uses the target's page numbers, in step with the target's.

    The default does nothing. `LearnedDrafter` overrides it.
    """

    def allocate(self, pages: int) -> None:
        """Allocates memory for that many pages, in place of any that it had."""

    def kv_tensors(self) -> list[Tensor]:
        """Returns every tensor that has a row for each page."""
        return []

    def capture_graphs(self, target_caches: LayerCaches) -> None:
        """Captures the draft model's graphs over the present memory, after the target's have been captured."""

    def release_graphs(self) -> None:
        """Releases the captured graphs."""

    def reset(self) -> None:
        """Forgets what every page holds."""

    def after_target_forward(self, slots: Tensor) -> None:
        """Runs at the end of each forward pass, with its `Batch.slots`. It may be captured, so it must not sync."""

    def prepare_reload(self, checkpoint: Checkpoint, changed: Set[str]) -> Callable[[], object]:
        """Returns a function that reloads what the draft model takes from the target's `changed` weights."""
        return lambda: None

    def warm_up(self, warmup: Warmup) -> None:
        """Runs the draft model on dummy sequences, so that its kernels are compiled."""
