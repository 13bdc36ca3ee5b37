"""The encoder cache: what the vision tower has made of each image, for the sequences that have yet to pass it.

An image is encoded on another thread, and only once a chunk needs it, so one whose KV is cached costs nothing. A chunk
takes its own rows of the result, so it may begin and end anywhere.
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

CACHE_BYTES = 512 << 20  # beside those in use

ImageFeatures: TypeAlias = NDArray[np.float32]  # as `Tower.encode` gives them


@dataclass
class _EncoderCacheEntry:
    result: Future[ImageFeatures]
    dropped: Event
    users: int = 0


class EncoderCache:
    """For the engine's thread. `wake` is called, from another, as each image is done. With none, `take` waits."""

    def __init__(
        self, encode: Callable[[bytes, bool, Event], ImageFeatures], wake: Callable[[], object] | None
    ) -> None:
        self.failures: list[tuple[str, str]] = []  # requests that must end, each with the cause
        self.is_encoding = False
        self._encode, self._wake = encode, wake
        self._thread = ThreadPoolExecutor(1, "tower")
        self._used: dict[bytes, _EncoderCacheEntry] = {}
        self._idle: OrderedDict[bytes, Future[ImageFeatures]] = OrderedDict()  # the least recently used first

    def acquire(self, image: PromptImage) -> Future[ImageFeatures]:
        """Until `leave`."""
        if image.digest not in self._used:
            dropped, cached = Event(), self._idle.pop(image.digest, None)
            result = cached or self._thread.submit(self._run, image, dropped)
            self._used[image.digest] = _EncoderCacheEntry(result, dropped)
            result.add_done_callback(lambda _: self._wake and self._wake())
            if not self._wake:
                result.exception()
        self._used[image.digest].users += 1
        return self._used[image.digest].result

    def release(self, image: PromptImage) -> None:
        """One that nobody waits for any more is not finished."""
        (use := self._used[image.digest]).users -= 1
        if use.users:
            return
        del self._used[image.digest]
        if not use.result.done():
            use.dropped.set()
            use.result.cancel()
        elif not use.result.exception():
            self._idle[image.digest] = use.result
            while sum(result.result().nbytes for result in self._idle.values()) > CACHE_BYTES:
                self._idle.popitem(last=False)

    def flush(self) -> None:
        """For when the weights have changed. No image may be in use."""
        self._idle.clear()

    def _run(self, image: PromptImage, dropped: Event) -> ImageFeatures:
        self.is_encoding = True
        try:
            return self._encode(image.data, image.low_detail, dropped)
        finally:
            self.is_encoding = False


class ImageInputs:
    """One sequence's images."""

    def __init__(self, gallery: EncoderCache, request: Request) -> None:
        self._gallery, self._request = gallery, request
        self._held: dict[int, Future[ImageFeatures]] = {}  # by the image's number

    @property
    def is_encoding(self) -> bool:
        return not all(result.done() for result in self._held.values())

    def prepare_inputs(self, positions: range) -> bool:
        """Whether those rows can run. If not, the images that they need are under way, and no others are held."""
        images = self._request.images
        needed = {n for n, image in enumerate(images) if any(_overlap(run, positions) for run in image.runs)}
        self._held |= {number: self._gallery.acquire(images[number]) for number in sorted(needed - self._held.keys())}
        for number in self._held.keys() - needed:
            del self._held[number]
            self._gallery.release(images[number])
        if self.is_encoding:
            return False
        errors = [
            f"image {n + 1} could not be encoded: {e!r}" for n, own in self._held.items() if (e := own.exception())
        ]
        self._gallery.failures += [(self._request.id, error) for error in errors[:1]]
        return not errors

    def release(self) -> None:
        self.prepare_inputs(range(0))

    def features(self, positions: range) -> list[tuple[range, ImageFeatures]]:
        """Of rows that it `covers`."""
        found = []
        for number, result in self._held.items():
            for nth, run in enumerate(self._request.images[number].runs):
                if own := _overlap(run, positions):
                    first = nth * len(run) + own.start - run.start
                    found.append((own, result.result()[first : first + len(own)]))
        return found

    def mrope_positions(self, positions: range) -> "array[int]":
        """Each row's time, row and column, for RoPE. After a grid, text goes on from the largest of its numbers."""
        wanted = np.arange(positions.start, positions.stop, dtype=np.int32)
        places, saved = np.repeat(wanted[:, None], 3, 1), 0
        for image in (image for image in self._request.images if image.grid_columns):
            (run,) = image.runs
            if own := _overlap(run, positions):
                cells = np.arange(own.start, own.stop) - run.start
                grid = np.stack([0 * cells, *np.divmod(cells, image.grid_columns)], 1)
                places[own.start - positions.start : own.stop - positions.start] = run.start - saved + grid
            saved += (fewer := len(run) - max(image.grid_columns, len(run) // image.grid_columns))
            places[wanted >= run.stop] -= fewer
        return array("i", places.tobytes())


def _overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))
