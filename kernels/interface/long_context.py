"""The operations that only the long-context methods need. `Backend.long_context` gives a device's.

A row whose `Batch.notes` is not negative is *listed*: for each KV head, it attends to a list of pages in place of its
table. The n-th listed row of a step has *line* n.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from shoal.kernels.batch import Batch
from shoal.kernels.interface.page_selector import PageSelector
from shoal.kernels.interface.shapes import Heads


@dataclass(frozen=True)
class SelectedPages:
    """What a pass's layers use in turn."""

    lengths: Tensor  # int32: of a row's list, by the count of pages up to its own
    pages: Tensor  # int32 [lines, KV heads, longest list], in the order of their positions


@dataclass(frozen=True)
class SelectorState:
    """One layer's."""

    selector: PageSelector
    heads: Heads
    summaries: Tensor  # uint8 [KV heads, pages, bytes]
    summary_params: Tensor | None  # see `Sieve`
    saved_queries: Tensor | None  # activations [notes * page size, queries * size], if the sieve remembers


@dataclass(frozen=True)
class DevicePageCache:
    """One layer's copies of pages whose pool is in host memory. Each KV head fills its *slots* by itself.

    Zeros mean that it is empty. All are int32 but `cache` and `counts`.
    """

    cache: Tensor  # on the device, for all layers: first the *stage*, with a page for each of the pool's, then slots
    first_slot_page: int  # the page there of its slot 0
    page_to_slot: Tensor  # [KV heads, pool's pages]: 1 + the slot that has a page
    slot_to_page: Tensor  # [KV heads, slots]: 1 + the page that was last put there
    last_used: Tensor  # [KV heads, slots]: the last call that needed it
    counters: Tensor  # int64 [KV heads, 4]: calls, the next slot to try, pages that were listed, and those copied


class LongContextOps(ABC):
    """A *roll* is int32: a count, and then that many page numbers."""

    @abstractmethod
    def new_query_buffer(self, rows: int, heads: Heads) -> Tensor: ...

    @abstractmethod
    def new_host_cache(self, pages: int, heads: Heads) -> Tensor:
        """As `Backend.new_cache`, but in host memory, which the device can reach."""

    @abstractmethod
    def summarize_pages(self, layer: SelectorState, cache: Tensor, roll: Tensor) -> None: ...

    @abstractmethod
    def select_pages(
        self, layer: SelectorState, queries: Tensor | None, lists: SelectedPages, batch: Batch[Tensor]
    ) -> None:
        """Notes the listed rows' queries, and makes their lists: the pages that are always kept, and the best of the
        others. The earlier wins among equals, and NaN wins over all. With no queries, it goes by the notes as they
        are."""

    @abstractmethod
    def fetch_pages(
        self,
        near: DevicePageCache,
        far: Tensor,
        heads: Heads,
        lists: SelectedPages,
        roll: Tensor | None,
        batch: Batch[Tensor],
    ) -> None:
        """Makes the lists point into `near.cache`, and copies what it lacks, or has only from before the batch was
        stored. A page for which no slot is spare goes to the stage, as do all that are on the roll.

        With no roll, it only fills slots, ahead of need."""

    @abstractmethod
    def sparse_attention(
        self,
        queries: Tensor,
        lists: SelectedPages,
        heads: Heads,
        cache: Tensor,
        batch: Batch[Tensor],
        sinks: Tensor | None,
    ) -> Tensor:
        """`Backend.attention_with_sinks`. A list of all a row's pages gives the bits that its table would."""

    @abstractmethod
    def rerope_attention(
        self,
        queries: tuple[Tensor, Tensor],
        rotations: Tensor,
        window: int,
        heads: Heads,
        cache: Tensor,
        batch: Batch[Tensor],
        sinks: Tensor | None,
    ) -> Tensor:
        """Likewise, but a key that is `window` or more behind its row meets the second query, with its own rotation
        undone."""

    @abstractmethod
    def read_unrotated_kv(
        self, cache: Tensor, heads: Heads, slots: Tensor, positions: Tensor, rotations: Tensor
    ) -> Tensor:
        """What `Backend.rope_store` would store in those slots as they are, with one query head of zeros."""
