"""Says which bytes of which tensors each broadcast of a vLLM trainer holds. It must agree with the trainer exactly."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

_ALIGNMENT = 16  # in a chunk, each tensor starts at a multiple of this many bytes


@dataclass
class BroadcastLayout:
    """One broadcast. Its `spans`, followed by those of the next broadcasts, are the tensors' bytes in their order."""

    spans: list[slice] = field(default_factory=list)

    @property
    def size_bytes(self) -> int:
        return int(self.spans[-1].stop) if self.spans else 0

    def add(self, start: int, size_bytes: int) -> None:
        self.spans.append(slice(start, start + size_bytes))


def pack_whole_tensors(sizes: Sequence[int], buffer_bytes: int) -> Iterator[BroadcastLayout]:
    """Packs as vLLM does up to 0.34: tensors lie end to end, and the one that overflows the buffer ends a broadcast.

    With a buffer of 0 bytes, each tensor has a broadcast of its own, as when a trainer does not pack.
    """
    layout = BroadcastLayout()
    for size in filter(None, sizes):
        layout.add(layout.size_bytes, size)
        if layout.size_bytes > buffer_bytes:
            yield layout
            layout = BroadcastLayout()
    if layout.spans:
        yield layout


def pack_in_chunks(sizes: Sequence[int], buffer_bytes: int) -> Iterator[BroadcastLayout]:
    """Packs as vLLM does from 0.35 on: tensors are aligned, and one that does not fit goes on in the next broadcast."""
    capacity = buffer_bytes - buffer_bytes % _ALIGNMENT
    layout = BroadcastLayout()
    for remaining in sizes:
        while remaining:
            start = _aligned(layout.size_bytes)
            taken = min(remaining, capacity - start)
            layout.add(start, taken)
            remaining -= taken
            if _aligned(layout.size_bytes) == capacity:
                yield layout
                layout = BroadcastLayout()
    if layout.spans:
        yield layout


def _aligned(offset: int) -> int:
    return offset + -offset % _ALIGNMENT
