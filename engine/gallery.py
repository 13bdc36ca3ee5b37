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

from shoal.engine.request import Image, Request

CACHE_BYTES = 512 << 20  # beside those in use

Features: TypeAlias = NDArray[np.float32]  # as `Tower.encode` gives them


@dataclass
class _Use:
    result: Future[Features]
    dropped: Event
    users: int = 0


class Gallery:
    """For the engine's thread. `wake` is called, from another, as each image is done. With none, `take` waits."""

    def __init__(self, encode: Callable[[bytes, bool, Event], Features], wake: Callable[[], object] | None) -> None:
        self.failures: list[tuple[str, str]] = []  # requests that must end, each with the cause
        self.encoding = False
        self._encode, self._wake = encode, wake
        self._thread = ThreadPoolExecutor(1, "tower")
        self._used: dict[bytes, _Use] = {}
        self._idle: OrderedDict[bytes, Future[Features]] = OrderedDict()  # the least recently used first

    def take(self, image: Image) -> Future[Features]:
        """Until `leave`."""
        if image.digest not in self._used:
            dropped, cached = Event(), self._idle.pop(image.digest, None)
            result = cached or self._thread.submit(self._run, image, dropped)
            self._used[image.digest] = _Use(result, dropped)
            result.add_done_callback(lambda _: self._wake and self._wake())
            if not self._wake:
                result.exception()
        self._used[image.digest].users += 1
        return self._used[image.digest].result

    def leave(self, image: Image) -> None:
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

    def _run(self, image: Image, dropped: Event) -> Features:
        self.encoding = True
        try:
            return self._encode(image.data, image.low, dropped)
        finally:
            self.encoding = False


class Sight:
    """One sequence's images."""

    def __init__(self, gallery: Gallery, request: Request) -> None:
        self._gallery, self._request = gallery, request
        self._held: dict[int, Future[Features]] = {}  # by the image's number

    @property
    def busy(self) -> bool:
        return not all(result.done() for result in self._held.values())

    def covers(self, positions: range) -> bool:
        """Whether those rows can run. If not, the images that they need are under way, and no others are held."""
        images = self._request.images
        needed = {n for n, image in enumerate(images) if any(_overlap(run, positions) for run in image.runs)}
        self._held |= {number: self._gallery.take(images[number]) for number in sorted(needed - self._held.keys())}
        for number in self._held.keys() - needed:
            del self._held[number]
            self._gallery.leave(images[number])
        if self.busy:
            return False
        errors = [
            f"image {n + 1} could not be encoded: {e!r}" for n, own in self._held.items() if (e := own.exception())
        ]
        self._gallery.failures += [(self._request.id, error) for error in errors[:1]]
        return not errors

    def close(self) -> None:
        self.covers(range(0))

    def features(self, positions: range) -> list[tuple[range, Features]]:
        """Of rows that it `covers`."""
        found = []
        for number, result in self._held.items():
            for nth, run in enumerate(self._request.images[number].runs):
                if own := _overlap(run, positions):
                    first = nth * len(run) + own.start - run.start
                    found.append((own, result.result()[first : first + len(own)]))
        return found

    def places(self, positions: range) -> "array[int]":
        """Each row's time, row and column, for RoPE. After a grid, text goes on from the largest of its numbers."""
        wanted = np.arange(positions.start, positions.stop, dtype=np.int32)
        places, saved = np.repeat(wanted[:, None], 3, 1), 0
        for image in (image for image in self._request.images if image.columns):
            (run,) = image.runs
            if own := _overlap(run, positions):
                cells = np.arange(own.start, own.stop) - run.start
                grid = np.stack([0 * cells, *np.divmod(cells, image.columns)], 1)
                places[own.start - positions.start : own.stop - positions.start] = run.start - saved + grid
            saved += (fewer := len(run) - max(image.columns, len(run) // image.columns))
            places[wanted >= run.stop] -= fewer
        return array("i", places.tobytes())


def _overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))
