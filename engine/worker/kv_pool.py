"""One rank's KV pages, as tensors and as the bytes that travel to another replica or to a store."""

import contextlib
import itertools
import threading
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shoal.kernels.backend import Backend
from shoal.kernels.interface.shapes import Heads, RecurrentLayerShape
from shoal.models.long_context.sparse import SparseAttention

ByteArray = NDArray[np.uint8]


class KVPool:
    """Any thread may read or write pages that no step is using, and gets OSError while the pool sleeps.

    The bytes are in the backend's own layout. `heads` picks some of the rank's KV heads, for a rank that has others.
    """

    def __init__(
        self,
        ops: Backend,
        pages: int,
        layout: Mapping[int, Heads | RecurrentLayerShape],
        sparse: SparseAttention | None = None,
    ) -> None:
        """There may be no layers. `sparse` makes its caches, and is told of what is written."""
        self._sparse = sparse
        self.caches = {
            layer: (sparse.new_cache(layer, pages, kept) if sparse else ops.new_cache(pages, kept))
            if isinstance(kept, Heads)
            else ops.new_states(pages, kept)
            for layer, kept in layout.items()
        }
        self._ops, self._layout = ops, layout
        ends = [0, *itertools.accumulate(cache[0].nbytes for cache in self.caches.values())]
        self._spans = dict(zip(layout, itertools.starmap(slice, itertools.pairwise(ends)), strict=True))  # in a page
        self.page_bytes = ends[-1]
        self._anything = torch.zeros(1, device=ops.device)
        self._usable, self._lock = True, threading.Lock()

    def set_usable(self, usable: bool) -> None:
        with self._lock:
            self._usable = usable

    def read_layer(self, layer: int, pages: list[int], heads: slice | None = None) -> ByteArray:
        """A row for each page."""
        with self._open(layer, pages, heads) as (cache, index):
            rows: ByteArray = cache.index_select(0, index).cpu().flatten(1).view(torch.uint8).numpy()
            return rows

    def write_layer(self, layer: int, pages: list[int], rows: ByteArray, heads: slice | None = None) -> None:
        with self._open(layer, pages, heads) as (cache, index):
            values = torch.from_numpy(rows).view(cache.dtype).view(len(pages), *cache.shape[1:])
            cache.index_copy_(0, index, values.to(cache.device))
        if self._sparse:
            self._sparse.invalidate_pages(pages)

    def is_finite(self, layer: int, data: ByteArray) -> bool:
        """Of rows from `read`. As integers, infinities and NaNs are the largest of their sign."""
        dtype, kept = self.caches[layer].dtype, self._layout[layer]
        if isinstance(kept, Heads) and kept.coded:  # then only its scales can tell
            size = self._ops.page_size
            dtype, data = torch.float32, data.reshape(-1, kept.quantized_head_bytes(size))[:, : 8 * size]
        signed, unsigned = np.dtype(f"i{dtype.itemsize}"), np.dtype(f"u{dtype.itemsize}")
        infinities = torch.tensor([torch.inf, -torch.inf], dtype=dtype).view(torch.uint8).numpy()
        return bool(
            data.view(signed).max(initial=0) < infinities.view(signed)[0]
            and data.view(unsigned).max(initial=0) < infinities.view(unsigned)[1]
        )

    def read_pages(self, pages: list[int]) -> list[memoryview | None]:
        """Each page's layers in turn; or None, if it has a number that is not finite."""
        whole, sound = np.empty((len(pages), self.page_bytes), np.uint8), np.ones(len(pages), bool)
        for layer, span in self._spans.items():
            whole[:, span] = rows = self.read_layer(layer, pages)
            if not self.is_finite(layer, rows):
                sound &= [self.is_finite(layer, row) for row in rows]
        return [page.data if finite else None for page, finite in zip(whole, sound, strict=True)]

    def write_pages(self, pages: list[int], data: Sequence[bytes | memoryview]) -> None:
        whole = np.stack([np.frombuffer(page, np.uint8) for page in data])
        for layer, span in self._spans.items():
            self.write_layer(layer, pages, whole[:, span])

    def synchronize(self) -> None:
        """Until the device has done all that is queued."""
        with self._awake():
            self._ops.download(self._anything)()

    @contextlib.contextmanager
    def _awake(self) -> Iterator[None]:
        with self._lock:
            if not self._usable:
                raise OSError("the KV pool is asleep")
            yield

    @contextlib.contextmanager
    def _open(self, layer: int, pages: list[int], heads: slice | None) -> Iterator[tuple[Tensor, Tensor]]:
        with self._awake():
            cache = self.caches[layer]
            if heads:
                kept = self._layout[layer]
                if not isinstance(kept, Heads) or (split := self._ops.by_head(cache, kept)) is None:
                    raise OSError("this device cannot take its pages apart")
                cache = split[:, heads]
            yield cache, torch.from_numpy(np.array(pages, np.int64)).to(cache.device)
