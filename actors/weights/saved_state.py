"""What a model's folder of weights holds: its `state.json`, and questions about it that change nothing."""

from dataclasses import dataclass
from pathlib import Path

from shoal.actors.storage.json_files import read_state_file
from shoal.api.protocol.training import PauseMode
from shoal.api.protocol.weight_buckets import compute_checksum
from shoal.configs.errors import StartupError
from shoal.engine.request import INITIAL_WEIGHT_VERSION, MemoryTag
from shoal.models.loading.headers import MappedFiles, TensorHeader, read_headers
from shoal.models.loading.manifest import MANIFEST_SUFFIX, WeightManifest, read_manifest

STATE_FILE = "state.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class WeightVersion:
    label: str = INITIAL_WEIGHT_VERSION
    manifest: str | None = None  # None for the start-up checkpoint, while the store has no copy of it


@dataclass(frozen=True)
class WeightStoreState:
    version: int = FORMAT_VERSION
    current: WeightVersion = WeightVersion()
    previous: WeightVersion | None = None
    # These hold only for the controller that wrote them:
    owner: str = ""
    paused: PauseMode | None = None
    asleep: frozenset[MemoryTag] = frozenset()
    staging: str | None = None  # the label of the update that is open, or "" for one with none


def discard_weights_hint(folder: Path) -> str:
    """Returns the way out for an operator whose stored weights cannot be used."""
    return f"remove {folder} to give up the weights that were pushed"


def read_pushed_version(folder: Path) -> WeightVersion | None:
    """Returns the current version, if a trainer has made it. Raises StartupError if that cannot be told."""
    saved = read_state_file(folder / STATE_FILE, WeightStoreState, FORMAT_VERSION, discard_weights_hint(folder))
    if not saved and any(read_manifest(path).weights_hash for path in folder.glob(f"*{MANIFEST_SUFFIX}")):
        raise StartupError(f"{folder / STATE_FILE} is missing; restore it, or {discard_weights_hint(folder)}")
    return saved.current if saved and saved.previous else None


def matches_checkpoint(folder: Path, checkpoint: Path) -> bool:
    """Returns whether a checkpoint has the very tensors of the current version, or of the start-up copy."""
    try:
        saved = (
            read_state_file(folder / STATE_FILE, WeightStoreState, FORMAT_VERSION, discard_weights_hint(folder))
            or WeightStoreState()
        )
        headers = read_headers(checkpoint)
        for version in (saved.current, saved.previous):
            if version and version.manifest:
                manifest = read_manifest(folder / version.manifest)
                if (version is saved.current or not manifest.weights_hash) and _is_same(manifest.tensors, headers):
                    return True
    except (StartupError, OSError):
        pass  # what cannot be read proves nothing
    return False


def find_damage(manifest: WeightManifest) -> str | None:
    """Returns which of a version's files is missing or cut short, if one is. The ranks check what is in them."""
    for path, size in manifest.min_file_bytes.items():
        try:
            if path.stat().st_size < size:
                return f"{path} is cut short"
        except OSError as error:
            return f"cannot read {path}: {error.strerror}"
    return None


def _is_same(stored: dict[str, TensorHeader], given: dict[str, TensorHeader]) -> bool:
    def outline(tensors: dict[str, TensorHeader]) -> dict[str, tuple[str, tuple[int, ...]]]:
        return {name: (header.dtype, header.shape) for name, header in tensors.items()}

    if outline(stored) != outline(given):
        return False
    files = MappedFiles()
    return all(compute_checksum(files.raw_bits(header)) == stored[name].checksum for name, header in given.items())
