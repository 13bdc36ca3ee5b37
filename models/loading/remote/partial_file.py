"""A node's copy of a remote weight file, which is filled in as its bytes are needed.

In place of the file `NAME`, a checkpoint's folder has the folder `NAME.partial`, with:

- `source.json`, which says where the file is;
- `data`, a sparse file of the full size, which is mapped like any weight file;
- `blocks`, with a byte for each block of `data` that is 1 once the block is on the disk.

The node's ranks and replicas share the copy, so a byte is fetched once, and a restart fetches nothing.
"""

import contextlib
import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from shoal.configs import private_files
from shoal.configs.errors import StartupError
from shoal.models.loading.hub import read_json
from shoal.models.loading.node_cache import locked
from shoal.models.loading.remote.hub_ranges import HubRangeReader
from shoal.models.loading.remote.object_store import is_object_url, read_object

BLOCK_BYTES = 4096
PIECE_BYTES = 16 << 20  # the most that one request asks for
NUM_CONNECTIONS = 16

_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_NUM_LOCKS = 251  # for each file. A prime, since pieces begin at multiples of a power of two


@dataclass(frozen=True)
class RemoteFile:
    """The content of `source.json`. It holds no credentials."""

    model: str  # a name on the hub, or an object store's URL
    name: str  # within the model
    version: str  # the hub's commit, or the object's ETag
    size_bytes: int
    digest: str  # stands for the content: its SHA-256 on the hub, and a hash of size and ETag in an object store


class PartialFile:
    """Fetches ranges of a remote file into its sparse copy. Any threads and processes may do so at once."""

    def __init__(self, path: Path, remote: RemoteFile) -> None:
        """`path` is where the whole file would be."""
        self.remote = remote
        self._path = path
        self.source_path = _source_path(path)
        self.data_path = self.source_path.with_name("data")
        self._blocks_path = self.source_path.with_name("blocks")
        self._hub_reader = HubRangeReader(remote.model, remote.version, remote.name)

    @classmethod
    def find(cls, path: Path) -> Self | None:
        """Returns what stands in for the weight file at `path`, or None if the file is there, or nothing does."""
        if path.exists() or not _source_path(path).exists():
            return None
        try:
            return cls(path, RemoteFile(**read_json(_source_path(path))))
        except TypeError:
            raise StartupError(f"{_source_path(path)} is damaged; remove the model's folder there") from None

    def save_source(self) -> None:
        """Writes `source.json`, by which `find` knows the file."""
        with private_files.open_file(self.source_path) as file:
            file.write(json.dumps(asdict(self.remote)).encode())

    def fetch_header(self) -> None:
        """Fetches the header of a safetensors file. Raises StartupError."""
        self.fetch(range(8))
        with self.data_path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
        if length <= _MAX_HEADER_BYTES:  # any other file is refused by whoever reads the header
            self.fetch(range(8 + length))

    def fetch_all(self) -> Path:
        """Fetches the whole file, and returns the path of its content. Raises StartupError."""
        self.fetch(range(self.remote.size_bytes))
        return self.data_path

    def fetch(self, span: range) -> None:
        """Returns once those bytes are in `data`, and fetches the missing ones in parallel. Raises StartupError."""
        self.create()
        with self._disk_errors():
            pieces = split_into_pieces(range(span.start, min(span.stop, self.remote.size_bytes)))
            missing = [piece for piece in pieces if self._missing_blocks(piece)]
            if len(missing) == 1:
                self._fetch_piece(missing[0])
            elif missing:
                with ThreadPoolExecutor(NUM_CONNECTIONS) as connections:
                    list(connections.map(self._fetch_piece, missing))

    def create(self) -> Path:
        """Makes the empty copy, unless there is one, and returns the path of its `data`. Raises StartupError."""
        if not self._exists():
            with self._disk_errors(), locked(self.source_path.with_name("create.lock")):
                if not self._exists():
                    self._blocks_path.unlink(missing_ok=True)
                    with private_files.open_file(self.data_path, "ab") as data:
                        data.truncate(self.remote.size_bytes)
                    private_files.open_file(self._blocks_path).close()
        return self.data_path

    def _exists(self) -> bool:
        return self.data_path.exists() and self._blocks_path.exists()

    @contextlib.contextmanager
    def _disk_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StartupError(
                f"cannot keep the model's weights in {self._path.parent}: {error.strerror}; "
                "make room there, or set HF_HOME to another folder"
            ) from None

    def _missing_blocks(self, span: range) -> range:
        """Returns the numbers of the blocks from the first that a span lacks to the last."""
        first = span.start // BLOCK_BYTES
        count = (span.stop - 1) // BLOCK_BYTES + 1 - first
        with self._blocks_path.open("rb", buffering=0) as file:
            marks = os.pread(file.fileno(), count, first).ljust(count, b"\0")
        return range(first + marks.find(0), first + marks.rfind(0) + 1) if 0 in marks else range(0)

    def _fetch_piece(self, piece: range) -> None:
        # The lock only keeps two readers of one piece from both fetching it. Writing a block twice does no harm.
        with locked(self.source_path.with_name(f"{piece.start // BLOCK_BYTES % _NUM_LOCKS}.lock")):
            blocks = self._missing_blocks(piece)
            if not blocks:
                return
            span = range(blocks.start * BLOCK_BYTES, min(blocks.stop * BLOCK_BYTES, self.remote.size_bytes))
            content = self._read_remote(span)
            with self.data_path.open("r+b") as data:
                data.seek(span.start)
                data.write(content)
                data.flush()
                os.fsync(data.fileno())  # or a power cut could leave a hole that is marked as fetched
            with self._blocks_path.open("r+b") as marks:
                marks.seek(blocks.start)
                marks.write(b"\1" * len(blocks))

    def _read_remote(self, span: range) -> bytes | memoryview:
        remote = self.remote
        if is_object_url(remote.model):
            return read_object(remote.model, remote.name, remote.version, span)
        return self._hub_reader.read(span)


def split_into_pieces(span: range) -> list[range]:
    """Cuts a range of a file's bytes at each multiple of `PIECE_BYTES`."""
    starts = range(span.start - span.start % PIECE_BYTES, span.stop, PIECE_BYTES) if span else ()
    return [range(max(start, span.start), min(start + PIECE_BYTES, span.stop)) for start in starts]


def _source_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.partial") / "source.json"
