"""The operations that only the long-context methods need. `Backend.long_context_ops` returns a device's.

Under sparse attention, a token whose entry in `Batch.notes` is not negative is a *sparse token*. For each KV head, it
attends to a list of selected pages in place of its whole page table. The n-th sparse token of a step has the lists
`SelectedPages.pages[n]`.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from shoal.kernels.batch import Batch
from shoal.kernels.interface.page_selector import PageSelector
from shoal.kernels.interface.shapes import Heads


@dataclass(frozen=True)
class SelectedPages:
    """The page lists of a step's sparse tokens. The layers of a forward pass reuse these buffers one after another."""

    lengths: Tensor  # int32: the length of a token's list, indexed by the number of pages up to and including its page
    pages: Tensor  # int32 [sparse tokens, KV heads, longest list], in order of position


@dataclass(frozen=True)
class SelectorState:
    """The state that one layer keeps to select pages."""

    selector: PageSelector
    heads: Heads
    summaries: Tensor  # uint8 [KV heads, pages, bytes]
    summary_params: Tensor | None  # the calibrated channels or the sign projection; see `PageSelector`
    # Activations [query slots * page size, query heads * head size], if `PageSelector.needs_saved_queries`.
    saved_queries: Tensor | None


@dataclass(frozen=True)
class DevicePageCache:
    """A layer's device copies of KV pages that live in host memory. Each KV head fills its *slots* separately.

    All zeros means that it is empty. Every tensor is int32 except `cache` and `counters`.
    """

    cache: Tensor  # shared by all layers: a staging area with one page for each host page, then every layer's slots
    first_slot_page: int  # the page of `cache` that is this layer's slot 0
    page_to_slot: Tensor  # [KV heads, host pages]: 1 + the slot that holds the page, or 0
    slot_to_page: Tensor  # [KV heads, slots]: 1 + the page that was last put in the slot, or 0
    last_used: Tensor  # [KV heads, slots]: the last call that needed the slot
    counters: Tensor  # int64 [KV heads, 4]: calls, the next slot to try, pages selected, and pages copied


class LongContextOps(ABC):
    """The kernels for sparse attention, KV offload, Blend and ReRoPE.

    A parameter named `roll` is a list of pages in an int32 tensor: a count, and then that many page numbers.
    """

    @abstractmethod
    def new_query_buffer(self, rows: int, heads: Heads) -> Tensor:
        """Allocates a zeroed activation [rows, query heads * head size] for `SelectorState.saved_queries`."""

    @abstractmethod
    def new_host_cache(self, pages: int, heads: Heads) -> Tensor:
        """Allocates a cache as `Backend.new_cache` does, but in host memory that the device can read and write."""

    @abstractmethod
    def summarize_pages(self, layer: SelectorState, cache: Tensor, roll: Tensor) -> None:
        """Writes to `layer.summaries` the summary of each full page in `roll`."""

    @abstractmethod
    def select_pages(
        self, layer: SelectorState, queries: Tensor | None, lists: SelectedPages, batch: Batch[Tensor]
    ) -> None:
        """Saves the sparse tokens' `queries` [tokens, query heads * head size], and writes their page lists to `lists`.

        A list has the pages that are always kept and the best of the others. The earlier page wins a tie, and a score
        of NaN beats all. If `queries` is None, only the queries that were saved earlier are used.
        """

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
        """Copies the selected pages from the host cache `far` to the device, and makes `lists` point into `near.cache`.

        A page is copied if the device lacks it, or if this batch has written to it since. It goes to the staging area
        if no slot is free, as do all the pages in `roll`. If `roll` is None, this only prefetches into slots.
        """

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
        """Attends as `Backend.attention_with_sinks` does, except that sparse tokens read only their selected pages.

        A list of all a token's pages gives the same bits as its page table would.
        """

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
        """Attends as `Backend.attention_with_sinks` does, with ReRoPE's limit on relative positions.

        Both `queries` are activations [tokens, query heads * head size]. A key fewer than `window` positions behind
        the token is scored against the first. Any other has its rotation undone and is scored against the second.
        """

    @abstractmethod
    def read_unrotated_kv(
        self, cache: Tensor, heads: Heads, slots: Tensor, positions: Tensor, rotations: Tensor
    ) -> Tensor:
        """Reads the keys and values in `slots` [tokens], and undoes the keys' rotation for `positions` [tokens].

        The result is float32 [tokens, (1 + 2 * KV heads) * head size]. It is a `qkv` with one query head of zeros,
        which `Backend.rope_store` can store again at other positions.
        """
