"""Divides a rank's KV memory between its two pools. It needs no torch, so start-up can check the sizes early."""

from dataclasses import dataclass

from shoal.configs.errors import StartupError
from shoal.engine.cache.hybrid import CHECKPOINT_INTERVAL_TOKENS

_STATES_HELD = 3  # the most recurrent states that a sequence holds between two steps
_STATES_IN_A_STEP = 9  # the most during a step, not counting the regular checkpoints


@dataclass(frozen=True)
class KVCacheSpec:
    """The sizes and limits that determine how many pages each of a rank's pools gets."""

    page_size: int
    page_bytes: int
    hybrid_page_bytes: int
    sliding_window: int  # in tokens, of the layers in the hybrid cache; 0 if it has no windows
    is_recurrent: bool  # the hybrid cache holds recurrent states
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    contexts_per_request: int = 1  # how many full contexts' worth of pages one request may hold

    @property
    def num_resume_pages(self) -> int:
        """The number of hybrid pages that a sequence needs to resume from a prefix, or 0 with no hybrid cache."""
        return max(1, self._num_pages_for(self.sliding_window - 1)) if self.sliding_window else int(self.is_recurrent)

    @property
    def min_num_pages(self) -> int:
        """The number of full-attention pages that the longest request needs."""
        return self.contexts_per_request * self._num_pages_for(self.max_model_len)

    @property
    def min_bytes(self) -> int:
        """The least memory with which every request that is accepted can finish."""
        return self.min_num_pages * self.page_bytes + self._min_hybrid_pages * self.hybrid_page_bytes

    def default_bytes(self, usual_bytes: int) -> int:
        """Returns the bytes to take when the operator names no size, given the device's usual share.

        Beside one whole context there must be hybrid pages for many sequences, or a long context would leave room for
        only a few short ones.
        """
        return max(
            usual_bytes,
            self.min_bytes + min(self._hybrid_pages_for_all_seqs * self.hybrid_page_bytes, usual_bytes // 2),
        )

    def budget_bytes(self, requested_bytes: int | None, default_bytes: int, max_bytes: int) -> int:
        """Returns the bytes for both pools, or raises StartupError if they are too few or exceed `max_bytes`."""
        if requested_bytes is not None and requested_bytes < self.min_bytes:
            raise StartupError(
                f"too little memory: one full context needs a KV pool of {self.min_bytes:,} bytes, "
                f"not {requested_bytes:,}; raise --kv-cache-memory-bytes or lower --max-model-len"
            )
        size = requested_bytes or max(default_bytes, self.min_bytes)
        if size > max_bytes:
            flag = "--kv-cache-memory-bytes" if requested_bytes else "--max-model-len"
            raise StartupError(
                f"too little memory: the KV pool needs {size >> 20} MiB and {max(max_bytes, 0) >> 20} MiB are free; "
                f"lower {flag}"
            )
        return size

    def num_hybrid_pages(self, budget: int) -> int:
        """Returns the number of pages in the hybrid cache, out of `budget` bytes for both pools.

        It gets what `max_num_seqs` sequences can hold, and at least a quarter of the bytes, for prefixes. But windows
        get no more pages than the other layers, states get at most half of the bytes, and room for one whole context
        comes before all that.
        """
        if not self.hybrid_page_bytes:
            return self._unlimited_pages if self.num_resume_pages else 0
        if not self.page_bytes:
            return budget // self.hybrid_page_bytes
        wanted = max(self._hybrid_pages_for_all_seqs + self._min_hybrid_pages, budget // 4 // self.hybrid_page_bytes)
        if self.is_recurrent:
            fair_share = budget // (2 * self.hybrid_page_bytes)
        else:
            fair_share = budget // (self.page_bytes + self.hybrid_page_bytes)
        affordable = self._min_hybrid_pages + (budget - self.min_bytes) // self.hybrid_page_bytes
        return max(self._min_hybrid_pages, min(wanted, fair_share, affordable))

    def num_pages(self, budget: int, num_hybrid_pages: int) -> int:
        """Returns the number of full-attention pages that fit in what the hybrid cache leaves of `budget` bytes."""
        if not self.page_bytes:
            return self._unlimited_pages
        return (budget - num_hybrid_pages * self.hybrid_page_bytes) // self.page_bytes

    def num_offloaded_pages(
        self, budget: int, num_hybrid_pages: int, host_bytes: int, host_page_bytes: int
    ) -> tuple[int, int]:
        """Returns the number of pages of a pool in host memory, and how many of them the device can cache."""
        if not host_page_bytes:
            return self._unlimited_pages, 1
        pages = host_bytes // host_page_bytes
        if pages < self.min_num_pages:
            raise StartupError(
                f"one full context needs {self.min_num_pages * host_page_bytes:,} bytes, not {host_bytes:,}; "
                "raise --sparse-offload-bytes or lower --max-model-len"
            )
        fixed = num_hybrid_pages * self.hybrid_page_bytes + pages * self.page_bytes
        if fixed + host_page_bytes > budget:
            raise StartupError(
                f"too little memory: the summaries of {pages:,} pages need a KV pool of "
                f"{fixed + host_page_bytes:,} bytes; raise --kv-cache-memory-bytes or lower --sparse-offload-bytes"
            )
        return pages, min(pages, (budget - fixed) // host_page_bytes)

    @property
    def _hybrid_pages_for_all_seqs(self) -> int:
        if self.is_recurrent:
            return self.max_num_seqs * _STATES_HELD
        return self.max_num_seqs * min(self.num_resume_pages + 2, self._num_pages_for(self.max_model_len))

    @property
    def _min_hybrid_pages(self) -> int:
        if self.is_recurrent:
            return _STATES_IN_A_STEP + self.max_num_batched_tokens // CHECKPOINT_INTERVAL_TOKENS
        if not self.sliding_window:
            return 0
        pages_in_a_step = self.num_resume_pages + 2 + self._num_pages_for(self.max_num_batched_tokens)
        return min(self._num_pages_for(self.max_model_len), pages_in_a_step)

    @property
    def _unlimited_pages(self) -> int:
        """The size of a pool in which this rank has no layer. It is finite, since each page takes an index entry."""
        return max(self.min_num_pages, self._min_hybrid_pages, 1 << 18)

    def _num_pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_size)
