"""One rank's KV pages, as tensors and as the bytes that travel to another replica."""

import numpy as np
import torch
from torch import Tensor

from shoal.kernels.backend import Backend
from shoal.kernels.shapes import Heads


class Pool:
    """Any thread may read or write pages that no step is using. The bytes are in the backend's own layout, so
    they suit only a rank with the same numerics and the same part of each layer."""

    def __init__(self, ops: Backend, pages: int, layout: list[Heads], layers: range) -> None:
        self.layers = layers
        self.caches = [ops.new_cache(pages, heads) for heads in layout]
        self._ops = ops

    def read(self, layer: int, pages: list[int]) -> memoryview:
        cache, index = self._locate(layer, pages)
        return cache.index_select(0, index).cpu().view(torch.uint8).numpy().data.cast("B")

    def write(self, layer: int, pages: list[int], data: bytearray) -> None:
        cache, index = self._locate(layer, pages)
        values = torch.frombuffer(data, dtype=cache.dtype).view(len(pages), *cache.shape[1:])
        cache.index_copy_(0, index, values.to(cache.device))

    def wait(self) -> None:
        """Until the device has done all that is queued."""
        self._ops.download(self.caches[0].view(-1)[:1])()

    def _locate(self, layer: int, pages: list[int]) -> tuple[Tensor, Tensor]:
        cache = self.caches[self.layers.index(layer)]
        return cache, torch.from_numpy(np.array(pages, np.int64)).to(cache.device)
