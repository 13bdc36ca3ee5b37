"""All of a rank's memory that has a row for each page: its pools, and what others keep at their page numbers."""

from collections.abc import Callable

from torch import Tensor

from shoal.engine.cache.sizing import KVCacheSpec
from shoal.engine.distributed.parallel_state import ParallelState
from shoal.engine.speculation.draft_runner import DraftRunner
from shoal.engine.worker.kv_pool import KVPool
from shoal.kernels.batch import Capacity
from shoal.models.config import ModelConfig
from shoal.models.model import Model

# Of the pools, in times the weights' bytes and in bytes: a replica that replaces another must start soon.
_TOUCHED, _MOST_TOUCHED = 4, 2 << 30


class KVMemory:
    """It has one page of each kind until it is told to `grow`."""

    def __init__(self, card: ModelConfig, model: Model, passenger: DraftRunner, capacity: Capacity) -> None:
        self._model, self._passenger, self._ops = model, passenger, model.backend
        self._far_bytes = (
            card.long_context.sparse_attention.offload_bytes if card.long_context.sparse_attention else 0
        )  # of a pool in host memory
        self.num_pages = self.num_hybrid_pages = 1
        self.num_device_cache_pages = 0  # as in `Near`
        self._allocate()
        plain, annex = (pool.page_bytes for pool in self.pools)
        main = (0 if self._far_bytes else plain) + (model.sparse_attention.page_bytes if model.sparse_attention else 0)
        main += sum(page.nbytes for page in passenger.kv_tensors())
        kind = (model.shard.spec.hybrid_cache_window * model.backend.sheds, bool(card.spec.recurrent))
        limits = (card.max_model_len, capacity.sequences, capacity.rows, card.long_context.num_contexts_held)
        self.spec = KVCacheSpec(model.backend.page_size, main, annex, *kind, *limits)

    def allocate_pools(
        self, wanted: int | None, adapter_bytes: int, group: ParallelState, rehearse: Callable[[], object]
    ) -> int:
        """To the bytes that are `wanted`, or to the usual share of what `rehearse` leaves. All ranks get as many pages.
        Gives how many of those `adapter_bytes` there is still room for."""
        appetite, room = self.spec, self._ops.kv_room(rehearse)
        if self._ops.device.type == "cpu":  # host memory is taken only as adapters come
            size = appetite.budget_bytes(wanted, min(appetite.default_bytes(room.usual), room.most), room.most)
        else:
            size = appetite.budget_bytes(wanted, room.usual - adapter_bytes, room.most)
            adapter_bytes = adapter_bytes and max(1, min(adapter_bytes, *group.all_gather_object(room.most - size)))
        self.num_hybrid_pages = min(group.all_gather_object(appetite.num_hybrid_pages(size)))
        if self._far_bytes:
            pages, self.num_device_cache_pages = appetite.num_offloaded_pages(
                size, self.num_hybrid_pages, self._far_bytes, self.pools[0].page_bytes
            )
        else:
            pages = appetite.num_pages(size, self.num_hybrid_pages)
        self.num_pages = min(group.all_gather_object(pages))
        self._allocate()
        return adapter_bytes

    def prefault(self) -> None:
        """For a new server. A page's first write can take a sixth as long as computing it, so that is done ahead."""
        if size := sum(cache.nbytes for cache in self._caches):
            share = min(size, _TOUCHED * self._model.weight_bytes(), _MOST_TOUCHED) / size
            for cache in self._caches:
                self._ops.prefault(cache[: int(share * len(cache))])

    def tensors(self) -> list[Tensor]:
        return (
            self._caches
            + self._passenger.kv_tensors()
            + (self._model.sparse_attention.paged_tensors() if self._model.sparse_attention else [])
        )

    def set_usable(self, usable: bool) -> None:
        for pool in self.pools:
            pool.set_usable(usable)

    def synchronize(self) -> None:
        """As `Pool.wait`."""
        self.pools[0].synchronize()

    @property
    def _caches(self) -> list[Tensor]:
        return [cache for pool in self.pools for cache in pool.caches.values()]

    def _allocate(self) -> None:
        self._passenger.allocate(self.num_pages)
        if sparse := self._model.sparse_attention:
            sparse.allocate(self.num_pages, self.num_device_cache_pages or 1)
        main, annex = self._model.cache_specs
        self.pools = [KVPool(self._ops, self.num_pages, main, sparse), KVPool(self._ops, self.num_hybrid_pages, annex)]
