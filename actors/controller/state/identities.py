"""Finds each model's saved state by the model's content.

A model's state lies in `weights/KEY` and `adapters/KEY`, and `models.json` says whose each key is. Folders are never
renamed, so a new name or a new commit changes only that file, in one step.
"""

import functools
import secrets
import shutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from shoal.actors.controller.state.fingerprints import CheckpointFingerprints
from shoal.actors.controller.state.matching import ModelIdentity, match_saved_state
from shoal.actors.controller.state.store import (
    ADAPTERS_FOLDER,
    IDENTITIES_FILE,
    SERVE_AS_SUFFIX,
    WEIGHTS_FOLDER,
    FleetState,
    model_folders,
)
from shoal.actors.controller.target_state import short_hash
from shoal.actors.lora.store import list_runtime_adapters
from shoal.actors.storage.json_files import StateFile, StateFolder
from shoal.actors.weights.saved_state import matches_checkpoint, read_pushed_version
from shoal.configs import private_files
from shoal.configs.errors import StartupError
from shoal.configs.settings import ModelSettings, prefix_errors_with_model
from shoal.models.loading.hub import find_snapshot
from shoal.models.loading.remote.mirror import locate_checkpoint

FORMAT_VERSION = 1

_UNKNOWN = ModelIdentity("", "", None, None)


@dataclass(frozen=True)
class _IdentityListing:
    """The content of `models.json`, which is made at the first start in a folder that has none."""

    version: int = FORMAT_VERSION
    models: dict[str, ModelIdentity] = field(default_factory=dict)  # by key


@dataclass(frozen=True)
class StateAssignment:
    """The folder key that each of a config's models gets, and what becomes of the other keys."""

    keys: dict[str, str]  # by the model's name
    identities: dict[str, ModelIdentity]  # by key, with those of models that have been taken out
    unused_keys: list[str]  # keys that belong to no model, and have nothing that a trainer made
    events: list[str]


class ModelIdentityIndex:
    """Assigns each model its folder key. A removed model's trained state is kept until it is served again."""

    def __init__(self, state_folder: StateFolder, durable: bool, resume: bool) -> None:
        """Unless the state is `durable`, a checkpoint is identified by its path and revision, and is not hashed."""
        self._folder = state_folder.path
        self._fingerprints = CheckpointFingerprints(state_folder.path) if durable else None
        self.file = StateFile[_IdentityListing](state_folder.path / IDENTITIES_FILE, state_folder)
        remedy = "remove it, and start with the models, names and revisions of the last start"
        self._listing = self.file.load(_IdentityListing, FORMAT_VERSION, resume, remedy) or _IdentityListing()

    def assign(self, models: Collection[ModelSettings], state: FleetState, running: bool) -> StateAssignment:
        """Finds the state of a config's models, and changes nothing. It blocks.

        Raises StartupError if pushed weights or adapters would be passed over, or could go to either of two models.
        """
        staying = {
            model.name: state.folder_key_of(model.name) for model in models if running and model.name in state.models
        }
        new = {model.name: self._identify(model) for model in models if model.name not in staying}
        known = self._known_identities(state, new.values())
        saved = {key: identity for key, identity in known.items() if key not in staying.values()}
        trained = {key: what for key in saved if (what := self._describe_trained_state(key))}

        chosen = self._read_choices(saved, new)
        free = {key: identity for key, identity in saved.items() if key not in chosen.values()}
        if running:  # untrained state may still be in use, and has nothing that another model needs
            same = {(identity.name, identity.content) for identity in new.values()}
            free = {
                key: identity
                for key, identity in free.items()
                if key in trained or (identity.name, identity.content) in same
            }
        matches = match_saved_state(
            [identity for name, identity in new.items() if name not in chosen],
            free,
            trained,
            functools.cache(self._stores_checkpoint),
        )
        for key, names in matches.ambiguous.items():
            cause = f"and its match with {' or '.join(map(repr, names))} is not the only one"
            raise StartupError(self._conflict_message(key, saved[key], trained[key], cause))
        found = chosen | matches.keys
        left = {key: identity for key, identity in saved.items() if key not in found.values()}
        last_served = {state.folder_key_of(name) for name in state.models}
        for key in left.keys() & trained.keys():
            if not running and (key in last_served or not left[key].retired):
                raise StartupError(
                    self._conflict_message(key, left[key], trained[key], "and no model here has that checkpoint")
                )

        keys = staying | {name: found.get(name) or secrets.token_hex(4) for name in new}
        kept = {key: replace(identity, retired=True) for key, identity in left.items() if running or key in trained}
        identities = kept | {key: new.get(name) or known[key] for name, key in keys.items()}
        events = [
            f"{name}: goes on with {trained[key]}, saved for {_describe(saved[key])}"
            for name, key in found.items()
            if key in trained and replace(saved[key], retired=False) != new[name]
        ]
        events += [
            f"warning: {trained[key]} of {identity.name!r}, which is out of the config, stay in {self._folders(key)}"
            for key, identity in kept.items()
            if key in trained and not (running and left[key].retired)
        ]
        return StateAssignment(keys, identities, [key for key in left if key not in kept], events)

    def save(self, assignment: StateAssignment) -> None:
        """Writes an assignment to `models.json`. If it raises FleetError, nothing has changed."""
        listing = _IdentityListing(models=assignment.identities)
        if listing != self._listing:
            self.file.save(listing)

    def undo(self) -> None:
        """Takes back what `save` wrote."""
        self.file.save_best_effort(self._listing)

    def confirm(self, assignment: StateAssignment) -> None:
        """Removes the choice files and unused folders that are left over once an assignment has taken effect."""
        self._listing = _IdentityListing(models=assignment.identities)
        for key in assignment.keys.values():
            private_files.remove_quietly(self._choice_file(key))
        for key in assignment.unused_keys:
            for folder in (self._folder / WEIGHTS_FOLDER / key, self._folder / ADAPTERS_FOLDER / key):
                shutil.rmtree(folder, ignore_errors=True)

    def _identify(self, model: ModelSettings) -> ModelIdentity:
        if not self._fingerprints:
            return ModelIdentity(model.name, model.model, model.revision, short_hash(model.model, model.revision))
        with prefix_errors_with_model(model.name):
            content = self._fingerprints.compute(locate_checkpoint(model.model, model.revision))
        return ModelIdentity(model.name, model.model, model.revision, content)

    def _known_identities(self, state: FleetState, models: Collection[ModelIdentity]) -> dict[str, ModelIdentity]:
        """Returns the identity of every key. A key older than `models.json` is a hash of name, model and revision."""
        places = {state.folder_key_of(name): (name, *target.checkpoint_source) for name, target in state.models.items()}
        keys = {*places, *(folder.name for folder in model_folders(self._folder))}
        unlisted = keys - self._listing.models.keys()
        if not unlisted:
            return dict(self._listing.models)
        for model in models:
            for name in {model.name, model.model, *state.models}:
                for revision in {model.revision, *_cached_commits(model)}:
                    places[short_hash(name, model.model, revision)] = (name, model.model, revision)
        recovered = {key: self._recover(*places[key]) if key in places else _UNKNOWN for key in unlisted}
        return self._listing.models | recovered

    def _recover(self, name: str, model: str, revision: str | None) -> ModelIdentity:
        checkpoint = _find_locally(model, revision)
        try:
            content = self._fingerprints.compute(checkpoint) if self._fingerprints and checkpoint else None
        except StartupError:
            content = None
        return ModelIdentity(name, model, revision, content)

    def _describe_trained_state(self, key: str) -> str:
        """Describes the weights and adapters that trainers have left under a key. It is empty if there are none."""
        version = read_pushed_version(self._folder / WEIGHTS_FOLDER / key)
        adapters = list_runtime_adapters(self._folder / ADAPTERS_FOLDER / key)
        parts = [f"pushed weights (version {version.label})"] if version else []
        if adapters:
            parts.append(f"adapters ({adapters[0]!r}{' and others' if adapters[1:] else ''})")
        return " and ".join(parts)

    def _stores_checkpoint(self, key: str, model: ModelIdentity) -> bool:
        checkpoint = _find_locally(model.model, model.revision)
        return checkpoint is not None and matches_checkpoint(self._folder / WEIGHTS_FOLDER / key, checkpoint)

    def _read_choices(self, saved: Mapping[str, ModelIdentity], names: Collection[str]) -> dict[str, str]:
        """Returns the keys that the operator has given to models, by name."""
        chosen: dict[str, str] = {}
        for key in saved:
            path = self._choice_file(key)
            if path.is_file():
                name = path.read_text("utf-8-sig", errors="replace").strip()
                if name not in names or name in chosen:
                    raise StartupError(f"{path} must hold the name of a model that no other such file names")
                chosen[name] = key
        return chosen

    def _conflict_message(self, key: str, identity: ModelIdentity, what: str, cause: str) -> str:
        start = "start with that checkpoint under that name, or " if identity.name else ""
        return (
            f"--state-dir has {what} for {_describe(identity)}, {cause}. To serve them, {start}write the name of the "
            f"model that is to take them into {self._choice_file(key)}; to give them up, remove {self._folders(key)}"
        )

    def _choice_file(self, key: str) -> Path:
        return self._folder / f"{key}{SERVE_AS_SUFFIX}"

    def _folders(self, key: str) -> str:
        return f"{self._folder / WEIGHTS_FOLDER / key} and {self._folder / ADAPTERS_FOLDER / key}"


def _describe(identity: ModelIdentity) -> str:
    if not identity.name:
        return "a model that it does not name"
    revision = f" at revision {identity.revision}" if identity.revision else ""
    return f"{identity.name!r} ({identity.model}{revision}, as it was then)"


def _find_locally(model: str, revision: str | None) -> Path | None:
    """Returns a checkpoint's folder, if it can be had without a download."""
    return Path(model) if Path(model).is_dir() else find_snapshot(model, revision)


def _cached_commits(model: ModelIdentity) -> list[str]:
    snapshot = _find_locally(model.model, model.revision) if model.revision else None
    return [path.name for path in snapshot.parent.iterdir()] if snapshot else []
