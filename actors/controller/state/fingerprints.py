"""Tells checkpoints apart by the content of their weight files, wherever those lie and whatever they are called."""

import contextlib
import hashlib
import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from shoal.actors.storage.json_files import StateFile
from shoal.configs.errors import ShoalError, StartupError
from shoal.models.loading.hub import weight_files
from shoal.models.loading.remote.partial_file import PartialFile

DIGESTS_FILE = "digests.json"
FORMAT_VERSION = 1
SETTLED_SECONDS = 2.0  # a file that is younger could be written again with no change to its times

_MAX_CACHED_FILES = 4096
_NUM_READER_THREADS = 8


@dataclass(frozen=True)
class _FileDigest:
    """A file's hash, with the stamp that the file had when it was read."""

    stamp: tuple[int, int, int]  # size, mtime and ctime. A copy can be given the first two, but not the last
    sha256: str


@dataclass(frozen=True)
class _FileDigestCache:
    """The content of `digests.json`."""

    version: int = FORMAT_VERSION
    files: dict[str, _FileDigest] = field(default_factory=dict)  # by real path, the most recently used last


class CheckpointFingerprints:
    """Hashes checkpoints. It reads a file again only if it changes. The hub and object stores give their hashes."""

    def __init__(self, state_folder: Path) -> None:
        self._file = StateFile[_FileDigestCache](state_folder / DIGESTS_FILE, None)
        self._known: dict[str, _FileDigest] = {}
        with contextlib.suppress(ShoalError):
            if cache := self._file.load(_FileDigestCache, FORMAT_VERSION, False, "remove it"):
                self._known = cache.files

    def compute(self, checkpoint: Path) -> str:
        """Returns a hash of the checkpoint's weights. It blocks, and raises StartupError if a file is unreadable."""
        try:
            with ThreadPoolExecutor(_NUM_READER_THREADS) as readers:
                digests = sorted(readers.map(self._digest, weight_files(checkpoint)))
        except OSError as error:
            raise StartupError(f"cannot read {error.filename or checkpoint}: {error.strerror}") from None
        most_recent = dict(list(self._known.items())[-_MAX_CACHED_FILES:])
        self._file.save_best_effort(_FileDigestCache(files=most_recent))
        return hashlib.sha256(" ".join(digests).encode()).hexdigest()

    def _digest(self, path: Path) -> str:
        if partial := PartialFile.find(path):
            return partial.remote.digest
        real = path.resolve()
        status = real.stat()
        stamp = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        known = self._known.pop(str(real), None)
        if known and known.stamp == stamp:
            sha256 = known.sha256
        elif not known and real.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", real.name):
            sha256 = real.name  # as the hub's cache names its large files
        else:
            sha256 = hash_file(real)
        settled = time.time() - status.st_ctime >= SETTLED_SECONDS
        self._known[str(real)] = _FileDigest(stamp if settled else (0, 0, 0), sha256)
        return sha256


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
