"""What a model's folder of weights holds: its `state.json`, and questions about it that change nothing."""

from dataclasses import dataclass
from pathlib import Path

from shoal.actors.saving import read_saved
from shoal.api.buckets import checksum
from shoal.api.training import PauseMode
from shoal.configs.errors import StartupError
from shoal.engine.request import FIRST_VERSION, Part
from shoal.models.headers import Header, Mapped, read_headers
from shoal.models.manifest import SUFFIX, Manifest, read_manifest

FILE = "state.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Version:
    label: str = FIRST_VERSION
    manifest: str | None = None  # None for the start-up checkpoint, while the store has no copy of it


@dataclass(frozen=True)
class Saved:
    version: int = FORMAT_VERSION
    current: Version = Version()
    previous: Version | None = None
    # These hold only for the controller that wrote them:
    owner: str = ""
    paused: PauseMode | None = None
    asleep: frozenset[Part] = frozenset()
    staging: str | None = None  # the label of the update that is open, or "" for one with none


def giving_up(folder: Path) -> str:
    """Returns the way out for an operator whose stored weights cannot be used."""
    return f"remove {folder} to give up the weights that were pushed"


def pushed_version(folder: Path) -> Version | None:
    """Returns the current version, if a trainer has made it. Raises StartupError if that cannot be told."""
    saved = read_saved(folder / FILE, Saved, FORMAT_VERSION, giving_up(folder))
    if not saved and any(read_manifest(path).content for path in folder.glob(f"*{SUFFIX}")):
        raise StartupError(f"{folder / FILE} is missing; restore it, or {giving_up(folder)}")
    return saved.current if saved and saved.previous else None


def holds_checkpoint(folder: Path, checkpoint: Path) -> bool:
    """Returns whether a checkpoint has the very tensors of the current version, or of the start-up copy."""
    try:
        saved = read_saved(folder / FILE, Saved, FORMAT_VERSION, giving_up(folder)) or Saved()
        headers = read_headers(checkpoint)
        for version in (saved.current, saved.previous):
            if version and version.manifest:
                manifest = read_manifest(folder / version.manifest)
                if (version is saved.current or not manifest.content) and _is_same(manifest.tensors, headers):
                    return True
    except (StartupError, OSError):
        pass  # what cannot be read proves nothing
    return False


def find_damage(manifest: Manifest) -> str | None:
    """Returns which of a version's files is missing or cut short, if one is. The ranks check what is in them."""
    for path, size in manifest.extents.items():
        try:
            if path.stat().st_size < size:
                return f"{path} is cut short"
        except OSError as error:
            return f"cannot read {path}: {error.strerror}"
    return None


def _is_same(stored: dict[str, Header], given: dict[str, Header]) -> bool:
    def outline(tensors: dict[str, Header]) -> dict[str, tuple[str, tuple[int, ...]]]:
        return {name: (header.dtype, header.shape) for name, header in tensors.items()}

    if outline(stored) != outline(given):
        return False
    files = Mapped()
    return all(checksum(files.bits(header)) == stored[name].checksum for name, header in given.items())
