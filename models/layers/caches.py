"""Types and keys by which layers declare the caches that they need, and find them in the engine's two pools.

The main pool holds the KV of layers that attend to the whole past. The hybrid pool holds sliding windows and recurrent
states: the caches whose spec has `sheds` set.
"""

from collections.abc import Mapping, Sequence

from torch import Tensor

from shoal.kernels.backend import Backend
from shoal.kernels.interface.shapes import CacheShape, Heads, RowCacheShape

# The caches that one layer's mixer needs: its KV cache or recurrent state, and then its indexer's, if it has one.
LayerCacheSpecs = tuple[CacheShape, ...]

# The cache tensors of the main pool and of the hybrid pool, each by cache key, as `Model.cache_specs` describes them.
LayerCaches = Sequence[Mapping[int, Tensor]]

# Indices into `LayerCaches`.
MAIN_POOL = 0
HYBRID_POOL = 1


def cache_keys(layer_index: int) -> tuple[int, int]:
    """Returns the keys of a layer's first and second cache in a pool. The second is negative, so no two clash."""
    return layer_index, -1 - layer_index


def pool_of(spec: CacheShape) -> int:
    """Returns the index of the pool that holds a cache."""
    return HYBRID_POOL if spec.sheds else MAIN_POOL


def allocate_cache(backend: Backend, num_pages: int, shape: CacheShape) -> Tensor:
    """Allocates one cache, which has a row for each page."""
    if isinstance(shape, RowCacheShape):
        return backend.new_zeros(num_pages, shape.rows, shape.size)
    return backend.new_cache(num_pages, shape) if isinstance(shape, Heads) else backend.new_states(num_pages, shape)


def group_by_pool(
    specs: Sequence[tuple[int, CacheShape]],
) -> list[dict[int, CacheShape]]:
    """Sorts pairs of cache key and spec into the main pool's and the hybrid pool's, keeping their order."""
    return [{key: spec for key, spec in specs if pool_of(spec) == pool} for pool in (MAIN_POOL, HYBRID_POOL)]
