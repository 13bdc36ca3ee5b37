"""Brings the bytes that a rank is about to load into memory, on several threads, while it loads the ones before."""

import math
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from shoal.models.loading.headers import MappedFiles, TensorHeader
from shoal.models.loading.remote.partial_file import NUM_CONNECTIONS, split_into_pieces
from shoal.models.quantization.tensors import QuantizedHeader

_WINDOW_BYTES = 1 << 30  # how far the threads run ahead, so that the page cache keeps what they have read


class ReadAhead:
    """Follows a plan of reads. A plan only saves time: what is not in it is read when it is needed."""

    def __init__(self, files: MappedFiles) -> None:
        self._files = files
        self._threads = ThreadPoolExecutor(NUM_CONNECTIONS, "shoal-read")
        self._waiting: deque[tuple[TensorHeader, range]] = deque()  # pieces of files, in the order of the plan
        self._bytes_ahead = 0  # given to the threads, and not yet loaded

    def plan(self, header: TensorHeader, spans: Sequence[range]) -> None:
        """Adds a read of a tensor, cut to `spans` along its leading dimensions."""
        for stored, byte_range in _stored_ranges(header, spans):
            self._waiting += [(stored, piece) for piece in split_into_pieces(byte_range)]
        self._start_reads()

    def on_read(self, header: TensorHeader, spans: Sequence[range]) -> None:
        """Notes that the rank is loading such a part of a tensor, which lets the threads go further."""
        num_bytes = sum(len(byte_range) for _, byte_range in _stored_ranges(header, spans))
        self._bytes_ahead = max(self._bytes_ahead - num_bytes, 0)
        self._start_reads()

    def close(self) -> None:
        """Drops the reads that have not begun."""
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _start_reads(self) -> None:
        while self._waiting and self._bytes_ahead < _WINDOW_BYTES:
            header, piece = self._waiting.popleft()
            self._bytes_ahead += len(piece)
            # A failure is left for the rank's own read of those bytes to report.
            self._threads.submit(self._files.page_in, header.file, piece)


def _stored_ranges(header: TensorHeader, spans: Sequence[range]) -> list[tuple[TensorHeader, range]]:
    """Returns the stored tensors that a part of a tensor is read from, each with the bytes that are needed."""
    if not isinstance(header, QuantizedHeader):
        return [(header, header.byte_range(spans))]
    spans = [*spans, *map(range, header.shape[len(spans) :])]
    stack = spans[:-2]
    outputs, inputs = reversed(spans[-2:]) if header.is_transposed else spans[-2:]
    num_outputs, num_inputs = header.matrix_shape
    ranges = []
    for grid in header.stored.grids:
        items = header.grid_header(grid)
        span, size = (inputs, num_inputs) if grid.inputs_first else (outputs, num_outputs)
        num_rows = items.shape[-2]
        rows = range(span.start * num_rows // size, math.ceil(span.stop * num_rows / size))
        matrices = stack if items.numel > 1 else [range(1)] * len(stack)  # one scale may serve them all
        ranges.append((items, items.byte_range([*matrices, rows])))
    return ranges
