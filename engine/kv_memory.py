"""All of a rank's memory that has a row for each page: its pools, and what others keep at their page numbers."""

from collections.abc import Callable

from torch import Tensor

from shoal.engine.group import Group
from shoal.engine.passenger import Passenger
from shoal.engine.pool import Pool
from shoal.engine.sizing import Appetite
from shoal.kernels.batch import Capacity
from shoal.models.card import ModelCard
from shoal.models.model import Model

# Of the pools, in times the weights' bytes and in bytes: a replica that replaces another must start soon.
_TOUCHED, _MOST_TOUCHED = 4, 2 << 30


class KvMemory:
    """It has one page of each kind until it is told to `grow`."""

    def __init__(self, card: ModelCard, model: Model, passenger: Passenger, capacity: Capacity) -> None:
        self._model, self._passenger, self._ops = model, passenger, model.ops
        self._far_bytes = card.methods.sparsity.offload if card.methods.sparsity else 0  # of a pool in host memory
        self.pages = self.annex_pages = 1
        self.slots = 0  # as in `Near`
        self._allocate()
        plain, annex = (pool.page_bytes for pool in self.pools)
        main = (0 if self._far_bytes else plain) + (model.sparse.page_bytes if model.sparse else 0)
        main += sum(page.nbytes for page in passenger.memory())
        kind = (model.shard.spec.shed_window * model.ops.sheds, bool(card.spec.recurrent))
        limits = (card.context, capacity.sequences, capacity.rows, card.methods.contexts_held)
        self.appetite = Appetite(model.ops.page_size, main, annex, *kind, *limits)

    def grow(self, wanted: int | None, adapter_bytes: int, group: Group, rehearse: Callable[[], object]) -> int:
        """To the bytes that are `wanted`, or to the usual share of what `rehearse` leaves. All ranks get as many pages.
        Gives how many of those `adapter_bytes` there is still room for."""
        appetite, room = self.appetite, self._ops.kv_room(rehearse)
        if self._ops.device.type == "cpu":  # host memory is taken only as adapters come
            size = appetite.budget(wanted, min(appetite.usual(room.usual), room.most), room.most)
        else:
            size = appetite.budget(wanted, room.usual - adapter_bytes, room.most)
            adapter_bytes = adapter_bytes and max(1, min(adapter_bytes, *group.gather(room.most - size)))
        self.annex_pages = min(group.gather(appetite.annex_pages(size)))
        if self._far_bytes:
            pages, self.slots = appetite.offloaded(size, self.annex_pages, self._far_bytes, self.pools[0].page_bytes)
        else:
            pages = appetite.pages(size, self.annex_pages)
        self.pages = min(group.gather(pages))
        self._allocate()
        return adapter_bytes

    def touch(self) -> None:
        """For a new server. A page's first write can take a sixth as long as computing it, so that is done ahead."""
        if size := sum(cache.nbytes for cache in self._caches):
            share = min(size, _TOUCHED * self._model.weight_bytes(), _MOST_TOUCHED) / size
            for cache in self._caches:
                self._ops.touch(cache[: int(share * len(cache))])

    def tensors(self) -> list[Tensor]:
        return self._caches + self._passenger.memory() + (self._model.sparse.memory() if self._model.sparse else [])

    def set_usable(self, usable: bool) -> None:
        for pool in self.pools:
            pool.set_usable(usable)

    def wait(self) -> None:
        """As `Pool.wait`."""
        self.pools[0].wait()

    @property
    def _caches(self) -> list[Tensor]:
        return [cache for pool in self.pools for cache in pool.caches.values()]

    def _allocate(self) -> None:
        self._passenger.allocate(self.pages)
        if sparse := self._model.sparse:
            sparse.allocate(self.pages, self.slots or 1)
        main, annex = self._model.cache_layouts
        self.pools = [Pool(self._ops, self.pages, main, sparse), Pool(self._ops, self.annex_pages, annex)]
