"""Allocates all of a rank's memory that has a row for each KV page.

That is the two KV pools, and what the draft model and sparse attention keep at the same page numbers.
"""

from collections.abc import Callable

from torch import Tensor

from shoal.engine.cache.sizing import KVCacheSpec
from shoal.engine.distributed.parallel_state import ParallelState
from shoal.engine.speculation.draft_runner import DraftRunner
from shoal.engine.worker.kv_pool import KVPool
from shoal.kernels.batch import Capacity
from shoal.models.config import ModelConfig
from shoal.models.model import Model

# The limits on how much of the pools is prefaulted, since a replica that replaces another must start soon.
_MAX_PREFAULT_WEIGHT_MULTIPLE = 4
_MAX_PREFAULT_BYTES = 2 << 30


class KVMemory:
    """A rank's paged memory. It has one page of each kind until `allocate_pools` is called."""

    def __init__(self, model_config: ModelConfig, model: Model, draft_runner: DraftRunner, capacity: Capacity) -> None:
        self._model = model
        self._draft_runner = draft_runner
        self._backend = model.backend
        sparsity = model_config.long_context.sparse_attention
        self._offload_bytes = sparsity.offload_bytes if sparsity else 0  # if not 0, the main pool is in host memory
        self.num_pages = 1
        self.num_hybrid_pages = 1
        self.num_device_cache_pages = 0  # how many pages of an offloaded pool the device can cache
        self._allocate()

        main_pool, hybrid_pool = self.pools
        device_page_bytes = 0 if self._offload_bytes else main_pool.page_bytes
        if model.sparse_attention:
            device_page_bytes += model.sparse_attention.page_bytes
        device_page_bytes += sum(tensor.nbytes for tensor in draft_runner.kv_tensors())
        self.spec = KVCacheSpec(
            page_size=model.backend.page_size,
            page_bytes=device_page_bytes,
            hybrid_page_bytes=hybrid_pool.page_bytes,
            sliding_window=model.shard.spec.hybrid_cache_window if model.backend.sheds else 0,
            is_recurrent=bool(model_config.spec.recurrent),
            max_model_len=model_config.max_model_len,
            max_num_seqs=capacity.sequences,
            max_num_batched_tokens=capacity.rows,
            contexts_per_request=model_config.long_context.num_contexts_held,
        )

    def allocate_pools(
        self, requested_bytes: int | None, lora_bytes: int, parallel: ParallelState, warm_up: Callable[[], object]
    ) -> int:
        """Grows the pools to `requested_bytes`, or else to the usual share of the memory that `warm_up` leaves.

        All ranks get the same number of pages. Returns how many of `lora_bytes` there is still room for.
        """
        spec = self.spec
        room = self._backend.kv_room(warm_up)
        if self._backend.device.type == "cpu":  # host memory is taken only as adapters come
            num_bytes = spec.budget_bytes(requested_bytes, min(spec.default_bytes(room.usual), room.most), room.most)
        else:
            num_bytes = spec.budget_bytes(requested_bytes, room.usual - lora_bytes, room.most)
            if lora_bytes:
                lora_bytes = max(1, min(lora_bytes, *parallel.all_gather_object(room.most - num_bytes)))
        self.num_hybrid_pages = min(parallel.all_gather_object(spec.num_hybrid_pages(num_bytes)))
        if self._offload_bytes:
            num_pages, self.num_device_cache_pages = spec.num_offloaded_pages(
                num_bytes, self.num_hybrid_pages, self._offload_bytes, self.pools[0].page_bytes
            )
        else:
            num_pages = spec.num_pages(num_bytes, self.num_hybrid_pages)
        self.num_pages = min(parallel.all_gather_object(num_pages))
        self._allocate()
        return lora_bytes

    def prefault(self) -> None:
        """Touches the pools' first pages ahead of use. A page's first write can take a sixth as long as
        computing it.
        """
        if num_bytes := sum(cache.nbytes for cache in self._caches):
            share = (
                min(num_bytes, _MAX_PREFAULT_WEIGHT_MULTIPLE * self._model.weight_bytes(), _MAX_PREFAULT_BYTES)
                / num_bytes
            )
            for cache in self._caches:
                self._backend.prefault(cache[: int(share * len(cache))])

    def tensors(self) -> list[Tensor]:
        """Returns every tensor that has a row for each page."""
        tensors = self._caches + self._draft_runner.kv_tensors()
        if self._model.sparse_attention:
            tensors += self._model.sparse_attention.paged_tensors()
        return tensors

    def set_usable(self, usable: bool) -> None:
        """Allows or forbids other threads to read and write pages. It is forbidden while the memory is asleep."""
        for pool in self.pools:
            pool.set_usable(usable)

    def synchronize(self) -> None:
        """Waits until the device has done all the work that is queued."""
        self.pools[0].synchronize()

    @property
    def _caches(self) -> list[Tensor]:
        return [cache for pool in self.pools for cache in pool.caches.values()]

    def _allocate(self) -> None:
        self._draft_runner.allocate(self.num_pages)
        if sparse := self._model.sparse_attention:
            sparse.allocate(self.num_pages, self.num_device_cache_pages or 1)
        main_layers, hybrid_layers = self._model.cache_specs
        self.pools = [
            KVPool(self._backend, self.num_pages, main_layers, sparse),
            KVPool(self._backend, self.num_hybrid_pages, hybrid_layers),
        ]
