"""How a rank's memory for KV is divided between its pools. It needs no torch, so start-up can ask early."""

from dataclasses import dataclass

from shoal.configs.errors import StartupError
from shoal.engine.cache.hybrid import CHECKPOINT_INTERVAL_TOKENS

_STATES_HELD = 3  # by a sequence between two steps, at most
_STATES_IN_A_STEP = 9  # with those that a chunk adds, but for the marks at intervals


@dataclass(frozen=True)
class KVCacheSpec:
    page_size: int
    page_bytes: int
    hybrid_page_bytes: int
    sliding_window: int  # of the layers in the annex
    is_recurrent: bool  # it has states instead
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int  # in a step
    contexts_per_request: int = 1  # whose pages one request may hold

    @property
    def num_resume_pages(self) -> int:
        """As `Annex.reach`, or 0 if there is none."""
        return max(1, self._pages(self.sliding_window - 1)) if self.sliding_window else int(self.is_recurrent)

    @property
    def min_num_pages(self) -> int:
        return self.contexts_per_request * self._pages(self.max_model_len)

    @property
    def min_bytes(self) -> int:
        """In bytes. With that, every request that is accepted can finish."""
        return self.min_num_pages * self.page_bytes + self._least_annex * self.hybrid_page_bytes

    def default_bytes(self, share: int) -> int:
        """The bytes to take unasked. Beside a whole context there must be an annex for many sequences, or a long
        context would leave room for only a few short ones."""
        return max(share, self.min_bytes + min(self._for_seats * self.hybrid_page_bytes, share // 2))

    def budget_bytes(self, wanted: int | None, usual: int, most: int) -> int:
        """The bytes for its pools, of a device that can spare the `most`."""
        if wanted is not None and wanted < self.min_bytes:
            raise StartupError(
                f"too little memory: one full context needs a KV pool of {self.min_bytes:,} bytes, not {wanted:,}; "
                "raise --kv-cache-memory-bytes or lower --max-model-len"
            )
        if (size := wanted or max(usual, self.min_bytes)) > most:
            flag = "--kv-cache-memory-bytes" if wanted else "--max-model-len"
            raise StartupError(
                f"too little memory: the KV pool needs {size >> 20} MiB and {max(most, 0) >> 20} MiB are free; "
                f"lower {flag}"
            )
        return size

    def num_hybrid_pages(self, budget: int) -> int:
        """Enough for every seat, and at least a quarter of the bytes, for prefixes. But windows need no more pages
        than the other layers have, and states leave them half; and a whole context comes first."""
        if not (self.hybrid_page_bytes and self.page_bytes):
            return (
                budget // self.hybrid_page_bytes
                if self.hybrid_page_bytes
                else self._unlimited * bool(self.num_resume_pages)
            )
        wanted = max(self._for_seats + self._least_annex, budget // 4 // self.hybrid_page_bytes)
        most = budget // (2 * self.hybrid_page_bytes if self.is_recurrent else self.page_bytes + self.hybrid_page_bytes)
        return max(
            self._least_annex, min(wanted, most, self._least_annex + self._beyond(budget) // self.hybrid_page_bytes)
        )

    def num_pages(self, budget: int, annex_pages: int) -> int:
        return (
            (budget - annex_pages * self.hybrid_page_bytes) // self.page_bytes if self.page_bytes else self._unlimited
        )

    def num_offloaded_pages(self, budget: int, annex_pages: int, host_bytes: int, far_bytes: int) -> tuple[int, int]:
        """For a pool in host memory whose pages take `far_bytes` there: how many it has, and how many copies the
        device has room for."""
        if not far_bytes:
            return self._unlimited, 1
        if (pages := host_bytes // far_bytes) < self.min_num_pages:
            raise StartupError(
                f"one full context needs {self.min_num_pages * far_bytes:,} bytes, not {host_bytes:,}; "
                "raise --sparse-offload-bytes or lower --max-model-len"
            )
        if (fixed := annex_pages * self.hybrid_page_bytes + pages * self.page_bytes) + far_bytes > budget:
            raise StartupError(
                f"too little memory: the summaries of {pages:,} pages need a KV pool of {fixed + far_bytes:,} bytes; "
                "raise --kv-cache-memory-bytes or lower --sparse-offload-bytes"
            )
        return pages, min(pages, (budget - fixed) // far_bytes)

    @property
    def _for_seats(self) -> int:
        return self.max_num_seqs * (
            _STATES_HELD if self.is_recurrent else min(self.num_resume_pages + 2, self._pages(self.max_model_len))
        )

    @property
    def _least_annex(self) -> int:
        if self.is_recurrent:
            return _STATES_IN_A_STEP + self.max_num_batched_tokens // CHECKPOINT_INTERVAL_TOKENS
        return self.sliding_window and min(
            self._pages(self.max_model_len), self.num_resume_pages + 2 + self._pages(self.max_num_batched_tokens)
        )

    @property
    def _unlimited(self) -> int:
        """For a pool in which this rank has no layer. Its pages still take entries in the index."""
        return max(self.min_num_pages, self._least_annex, 1 << 18)

    def _beyond(self, budget: int) -> int:
        return budget - self.min_bytes

    def _pages(self, tokens: int) -> int:
        return -(-tokens // self.page_size)
