"""Holds one rank's KV pages as tensors, and converts them to and from the bytes that go to a replica or a store."""

import contextlib
import itertools
import threading
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shoal.kernels.backend import Backend
from shoal.kernels.interface.shapes import CacheShape, Heads, RowCacheShape
from shoal.models.layers.caches import allocate_cache
from shoal.models.long_context.sparse import SparseAttention

ByteArray = NDArray[np.uint8]


def _are_finite(data: ByteArray, dtype: torch.dtype) -> bool:
    """Returns whether the bytes, read as numbers of `dtype`, hold no infinity or NaN.

    It compares them as integers, among which infinities and NaNs are the largest of their sign.
    """
    signed = np.dtype(f"i{dtype.itemsize}")
    unsigned = np.dtype(f"u{dtype.itemsize}")
    infinities = torch.tensor([torch.inf, -torch.inf], dtype=dtype).view(torch.uint8).numpy()
    return bool(
        data.view(signed).max(initial=0) < infinities.view(signed)[0]
        and data.view(unsigned).max(initial=0) < infinities.view(unsigned)[1]
    )


class KVPool:
    """The tensors of one pool of pages, one for each layer.

    Any thread may read or write pages that no step is using, and gets OSError while the pool is asleep. The bytes are
    in the backend's own layout. A `heads` argument picks some of the rank's KV heads, for a peer that shards them
    differently.
    """

    def __init__(
        self,
        backend: Backend,
        num_pages: int,
        layout: Mapping[int, CacheShape],
        sparse: SparseAttention | None = None,
    ) -> None:
        """`layout` may have no layers. If `sparse` is given, it makes the caches and is told of each page written."""
        self._sparse = sparse
        self.caches: dict[int, Tensor] = {}
        for layer, shape in layout.items():
            if sparse and isinstance(shape, Heads):
                self.caches[layer] = sparse.new_cache(layer, num_pages, shape)
            else:
                self.caches[layer] = allocate_cache(backend, num_pages, shape)
        self._backend = backend
        self._layout = layout
        ends = [0, *itertools.accumulate(cache[0].nbytes for cache in self.caches.values())]
        # Where each layer's bytes lie within a page's.
        self._spans = dict(zip(layout, itertools.starmap(slice, itertools.pairwise(ends)), strict=True))
        self.page_bytes = ends[-1]
        self._sync_tensor = torch.zeros(1, device=backend.device)
        self._usable = True
        self._lock = threading.Lock()

    def set_usable(self, usable: bool) -> None:
        """Allows or forbids reads and writes. It waits for one that is in progress."""
        with self._lock:
            self._usable = usable

    def read_layer(self, layer: int, pages: list[int], heads: slice | None = None) -> ByteArray:
        """Returns one layer's bytes of those pages, with shape [len(pages), bytes per page]."""
        with self._open(layer, pages, heads) as (cache, index):
            rows: ByteArray = cache.index_select(0, index).cpu().flatten(1).view(torch.uint8).numpy()
            return rows

    def write_layer(self, layer: int, pages: list[int], rows: ByteArray, heads: slice | None = None) -> None:
        """Writes bytes from `read_layer` to one layer of those pages."""
        with self._open(layer, pages, heads) as (cache, index):
            values = torch.from_numpy(rows).view(cache.dtype).view(len(pages), *cache.shape[1:])
            cache.index_copy_(0, index, values.to(cache.device))
        if self._sparse:
            self._sparse.invalidate_pages(pages)

    def is_finite(self, layer: int, data: ByteArray) -> bool:
        """Returns whether bytes from `read_layer` hold no infinity or NaN. A quantized cache's codes never do."""
        shape = self._layout[layer]
        if not (isinstance(shape, Heads) and shape.coded):
            return _are_finite(data, self.caches[layer].dtype)
        if shape.latent:
            dtype = self._backend.dtype
            row = shape.quantized_latent_row(dtype.itemsize)
            tokens = data.reshape(-1, row.size)
            rotary_keys = tokens[:, row.rope_start : row.codes_start]
            return _are_finite(tokens[:, :4], torch.float32) and _are_finite(rotary_keys, dtype)
        page_size = self._backend.page_size
        scales = data.reshape(-1, shape.quantized_head_bytes(page_size))[:, : 8 * page_size]
        return _are_finite(scales, torch.float32)

    def read_pages(self, pages: list[int]) -> list[memoryview | None]:
        """Returns each page's bytes, layer after layer, or None for a page with a number that is not finite."""
        page_data = np.empty((len(pages), self.page_bytes), np.uint8)
        are_finite = np.ones(len(pages), bool)
        for layer, span in self._spans.items():
            rows = self.read_layer(layer, pages)
            page_data[:, span] = rows
            if not self.is_finite(layer, rows):
                are_finite &= [self.is_finite(layer, row) for row in rows]
        return [page.data if finite else None for page, finite in zip(page_data, are_finite, strict=True)]

    def write_pages(self, pages: list[int], data: Sequence[bytes | memoryview]) -> None:
        """Writes bytes from `read_pages` to those pages."""
        page_data = np.stack([np.frombuffer(page, np.uint8) for page in data])
        for layer, span in self._spans.items():
            self.write_layer(layer, pages, page_data[:, span])

    def synchronize(self) -> None:
        """Waits until the device has done all the work that is queued."""
        with self._awake():
            self._backend.download(self._sync_tensor)()

    @contextlib.contextmanager
    def _awake(self) -> Iterator[None]:
        with self._lock:
            if not self._usable:
                raise OSError("the KV pool is asleep")
            yield

    @contextlib.contextmanager
    def _open(self, layer: int, pages: list[int], heads: slice | None) -> Iterator[tuple[Tensor, Tensor]]:
        """Locks the pool, and yields a layer's cache, cut down to `heads`, with the pages as an index tensor."""
        with self._awake():
            cache = self.caches[layer]
            shape = self._layout[layer]
            if heads and not isinstance(shape, RowCacheShape):  # such rows are all of the one KV head
                split = self._backend.by_head(cache, shape) if isinstance(shape, Heads) else None
                if split is None:
                    raise OSError("this device cannot take its pages apart")
                cache = split[:, heads]
            yield cache, torch.from_numpy(np.array(pages, np.int64)).to(cache.device)
