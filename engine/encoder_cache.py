"""The encoder cache keeps the vision tower's output for each image, for sequences that have yet to run its tokens.

The engine's leader rank encodes one image at a time, on another thread, and only once a chunk needs it. So an image
whose KV is cached costs nothing. A chunk takes only its own tokens' features, so it may begin and end anywhere.
"""

from array import array
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from threading import Event
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from shoal.engine.request import PromptImage, Request

CACHE_BYTES = 512 << 20  # the most bytes of features that are kept while no sequence uses them

ImageFeatures: TypeAlias = NDArray[np.float32]  # one row for each of the image's tokens


@dataclass
class _EncoderCacheEntry:
    """An image that some sequence is using or waiting for."""

    result: Future[ImageFeatures]
    dropped: Event  # set to interrupt the encoding
    users: int = 0


class EncoderCache:
    """Encodes images, and caches their features by digest. Only the engine's thread may call it.

    `wake` is called from another thread as each image is done. Without `wake`, `acquire` waits for the encoding.
    """

    def __init__(
        self, encode: Callable[[bytes, bool, Event], ImageFeatures], wake: Callable[[], object] | None
    ) -> None:
        self.failures: list[tuple[str, str]] = []  # the id and the error of each request that must end
        self.is_encoding = False
        self._encode = encode
        self._wake = wake
        self._thread = ThreadPoolExecutor(1, "tower")
        self._used: dict[bytes, _EncoderCacheEntry] = {}
        self._idle: OrderedDict[bytes, Future[ImageFeatures]] = OrderedDict()  # the least recently used first

    def acquire(self, image: PromptImage) -> Future[ImageFeatures]:
        """Returns the image's future features, starting to encode it if need be. They are kept until `release`."""
        if image.digest not in self._used:
            dropped = Event()
            cached = self._idle.pop(image.digest, None)
            result = cached or self._thread.submit(self._encode_image, image, dropped)
            self._used[image.digest] = _EncoderCacheEntry(result, dropped)
            result.add_done_callback(lambda _: self._wake and self._wake())
            if not self._wake:
                result.exception()  # waits for the encoding, without raising its error
        self._used[image.digest].users += 1
        return self._used[image.digest].result

    def release(self, image: PromptImage) -> None:
        """Drops one use of an image. If it was the last and the image is not yet encoded, the encoding is cancelled."""
        entry = self._used[image.digest]
        entry.users -= 1
        if entry.users:
            return
        del self._used[image.digest]
        if not entry.result.done():
            entry.dropped.set()
            entry.result.cancel()
        elif not entry.result.exception():
            self._idle[image.digest] = entry.result
            while sum(result.result().nbytes for result in self._idle.values()) > CACHE_BYTES:
                self._idle.popitem(last=False)

    def flush(self) -> None:
        """Empties the cache after the weights have changed. No image may be in use."""
        self._idle.clear()

    def _encode_image(self, image: PromptImage, dropped: Event) -> ImageFeatures:
        self.is_encoding = True
        try:
            return self._encode(image.data, image.low_detail, dropped)
        finally:
            self.is_encoding = False


class ImageInputs:
    """One sequence's images, and its hold on the features of those that its next chunk needs."""

    def __init__(self, encoder_cache: EncoderCache, request: Request) -> None:
        self._encoder_cache = encoder_cache
        self._request = request
        self._held: dict[int, Future[ImageFeatures]] = {}  # by the image's index in the request

    @property
    def is_encoding(self) -> bool:
        return not all(result.done() for result in self._held.values())

    def request_features(self, positions: range) -> bool:
        """Acquires the images that overlap `positions`, releases all others, and returns whether they are ready.

        An image that could not be encoded is reported in the cache's `failures`.
        """
        images = self._request.images
        needed = {index for index, image in enumerate(images) if any(_overlap(run, positions) for run in image.runs)}
        for index in sorted(needed - self._held.keys()):
            self._held[index] = self._encoder_cache.acquire(images[index])
        for index in self._held.keys() - needed:
            del self._held[index]
            self._encoder_cache.release(images[index])
        if self.is_encoding:
            return False
        for index, result in self._held.items():
            if error := result.exception():
                message = f"image {index + 1} could not be encoded: {error!r}"
                self._encoder_cache.failures.append((self._request.id, message))
                return False
        return True

    def release(self) -> None:
        """Releases every image."""
        self.request_features(range(0))

    def features(self, positions: range) -> list[tuple[range, ImageFeatures]]:
        """Returns each run of image tokens within `positions`, with its features. They must be ready."""
        found = []
        for index, result in self._held.items():
            for run_index, run in enumerate(self._request.images[index].runs):
                if overlap := _overlap(run, positions):
                    first = run_index * len(run) + overlap.start - run.start
                    found.append((overlap, result.result()[first : first + len(overlap)]))
        return found

    def mrope_positions(self, positions: range) -> "array[int]":
        """Returns each token's time, row and column for M-RoPE, as a flat array of shape [len(positions), 3].

        After an image's grid, text goes on from the largest of the grid's coordinates.
        """
        token_positions = np.arange(positions.start, positions.stop, dtype=np.int32)
        coordinates = np.repeat(token_positions[:, None], 3, 1)
        total_shift = 0  # how far the grids so far have put the coordinates behind the positions
        for image in self._request.images:
            if not image.grid_columns:
                continue
            (run,) = image.runs
            if overlap := _overlap(run, positions):
                cells = np.arange(overlap.start, overlap.stop) - run.start
                grid = np.stack([np.zeros_like(cells), *np.divmod(cells, image.grid_columns)], 1)
                rows = slice(overlap.start - positions.start, overlap.stop - positions.start)
                coordinates[rows] = run.start - total_shift + grid
            shift = len(run) - max(image.grid_columns, len(run) // image.grid_columns)
            total_shift += shift
            coordinates[token_positions >= run.stop] -= shift
        return array("i", coordinates.tobytes())


def _overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))
