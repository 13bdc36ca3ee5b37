"""Defines a weight store's `state.json`, and inspects a store's folder without opening the store or changing it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct, field

from shoal.actors.storage.json_files import read_state_file
from shoal.api.protocol.training import FleetPauseMode
from shoal.api.protocol.weight_buckets import compute_checksum
from shoal.configs.errors import StartupError
from shoal.engine.request import INITIAL_WEIGHT_VERSION, MemoryTag
from shoal.models.families import read_spec
from shoal.models.loading.headers import MappedFiles, TensorHeader, read_headers
from shoal.models.loading.hub import read_json
from shoal.models.loading.manifest import MANIFEST_SUFFIX, WeightManifest, read_manifest
from shoal.models.loading.normalization import with_model_names

STATE_FILE = "state.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class WeightVersion:
    """A version of a model's weights: the label that clients see, and the manifest file that lists its tensors."""

    label: str = INITIAL_WEIGHT_VERSION
    manifest: str | None = None  # None for the start-up checkpoint, while the store has no copy of it


class WeightStoreState(Struct, frozen=True):
    """The content of `state.json`. The names of the fields are the saved keys."""

    version: int = FORMAT_VERSION
    current: WeightVersion = WeightVersion()
    previous: WeightVersion | None = None  # None until a trainer has pushed weights
    # `owner` identifies the controller that wrote the file. The fields after it survive that controller's restart, but
    # another controller ignores them.
    owner: str = ""
    paused: FleetPauseMode | None = None
    asleep: frozenset[MemoryTag] = frozenset()
    # The label of the open or dropped updates whose buckets may still arrive with no transaction id. A restarted
    # controller has lost their earlier buckets, so it refuses the rest. "" stands for any label, and None for no such
    # update. See `WeightUpdateTracker.unfinished_label`.
    unfinished_label: str | None = field(default=None, name="staging")
    node_ids: tuple[str, ...] = ()  # the nodes, other than the head, that may hold files of the versions
    # Set while some of the current version's files are only on those nodes: the last version that is whole in the
    # store's folder. It has no manifest if that is the start-up checkpoint.
    last_durable: WeightVersion | None = None

    def for_new_owner(self, owner: str) -> "WeightStoreState":
        """Returns what outlives a cluster: the pushed weights, as far as they had reached the store's folder."""
        if self.last_durable and self.last_durable.manifest:
            # The lost version keeps its label, so that the next update gets a later one.
            return WeightStoreState(current=self.last_durable, previous=WeightVersion(self.current.label), owner=owner)
        if self.previous and not self.last_durable:
            return WeightStoreState(current=self.current, previous=self.previous, owner=owner)
        return WeightStoreState(owner=owner)


def discard_weights_hint(folder: Path) -> str:
    """Returns what an error tells an operator whose stored weights cannot be used."""
    return f"remove {folder} to give up the weights that were pushed"


def read_pushed_version(folder: Path) -> WeightVersion | None:
    """Returns the current version if a trainer pushed it. Raises StartupError if the state is missing or damaged."""
    saved = _read_state(folder)
    # Only a pushed version has a weights hash. So such a manifest without a state file means that the file was lost.
    if not saved and any(read_manifest(path).weights_hash for path in folder.glob(f"*{MANIFEST_SUFFIX}")):
        raise StartupError(f"{folder / STATE_FILE} is missing; restore it, or {discard_weights_hint(folder)}")
    return saved.current if saved and saved.previous else None


def matches_checkpoint(folder: Path, checkpoint: Path) -> bool:
    """Returns whether a checkpoint has exactly the tensors of the current version in the store at `folder`.

    The previous version counts too, if it is the store's copy of the start-up checkpoint.
    """
    try:
        saved = _read_state(folder) or WeightStoreState()
        spec = read_spec(read_json(checkpoint / "config.json"))
        headers = with_model_names(read_headers(checkpoint), spec)
        for version in (saved.current, saved.previous):
            if version and version.manifest:
                manifest = read_manifest(folder / version.manifest)
                # The store's copy of the start-up checkpoint is the only version that has no weights hash.
                is_startup_copy = not manifest.weights_hash
                stored = with_model_names(manifest.tensors, spec)
                if (version is saved.current or is_startup_copy) and _are_same_tensors(stored, headers):
                    return True
    except (StartupError, OSError):
        pass  # what cannot be read proves nothing
    return False


def find_damage(manifest: WeightManifest, is_elsewhere: Callable[[str], bool]) -> str | None:
    """Returns a message if one of a version's files is cut short, or is missing here and `is_elsewhere` denies it.

    The workers check the files' content.
    """
    for path, size in manifest.min_file_bytes.items():
        if is_elsewhere(path.name) and not path.exists():
            continue
        try:
            if path.stat().st_size < size:
                return f"{path} is cut short"
        except OSError as error:
            return f"cannot read {path}: {error.strerror}"
    return None


def _read_state(folder: Path) -> WeightStoreState | None:
    saved = read_state_file(folder / STATE_FILE, WeightStoreState, FORMAT_VERSION, discard_weights_hint(folder))
    return saved.for_new_owner(saved.owner) if saved and saved.last_durable else saved


def _are_same_tensors(stored: dict[str, TensorHeader], given: dict[str, TensorHeader]) -> bool:
    """Returns whether the `given` tensors have the names, types, shapes and checksums of the `stored` ones."""

    def types_and_shapes(tensors: dict[str, TensorHeader]) -> dict[str, tuple[str, tuple[int, ...]]]:
        return {name: (header.dtype, header.shape) for name, header in tensors.items()}

    if types_and_shapes(stored) != types_and_shapes(given):
        return False
    files = MappedFiles()
    return all(compute_checksum(files.raw_bits(header)) == stored[name].checksum for name, header in given.items())
