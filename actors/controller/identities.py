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

import huggingface_hub
from huggingface_hub.errors import HFValidationError

from shoal.actors.adapters.library import loaded_by_routes
from shoal.actors.controller.desire import tag
from shoal.actors.controller.fingerprints import Fingerprints
from shoal.actors.controller.matching import Identity, match
from shoal.actors.controller.store import ADAPTERS, IDENTITIES, SERVE_AS, WEIGHTS, State, model_folders
from shoal.actors.saving import SavedFile, StateFolder
from shoal.actors.weights.stored import holds_checkpoint, pushed_version
from shoal.configs import private
from shoal.configs.errors import StartupError
from shoal.configs.settings import ModelSettings, naming_model
from shoal.models.hub import locate

FORMAT_VERSION = 1

_UNKNOWN = Identity("", "", None, None)


@dataclass(frozen=True)
class _Listing:
    version: int = FORMAT_VERSION
    models: dict[str, Identity] = field(default_factory=dict)  # by key


@dataclass(frozen=True)
class Assignment:
    """Where the state of a config's models is to be."""

    keys: dict[str, str]  # by the model's name
    identities: dict[str, Identity]  # by key, with those of models that have been taken out
    unused: list[str]  # keys that belong to no model, and have nothing that a trainer made
    notices: list[str]


class Identities:
    def __init__(self, home: StateFolder, durable: bool, resume: bool) -> None:
        """State that is not `durable` ends with the cluster, so there a checkpoint's place stands for its content."""
        self._folder = home.path
        self._fingerprints = Fingerprints(home.path) if durable else None
        self.file = SavedFile[_Listing](home.path / IDENTITIES, home)
        remedy = "remove it, and start with the models, names and revisions of the last start"
        self._listing = self.file.load(_Listing, FORMAT_VERSION, resume, remedy) or _Listing()

    def assign(self, models: Collection[ModelSettings], state: State, running: bool) -> Assignment:
        """Finds the state of a config's models, and changes nothing. It blocks.

        Raises StartupError if pushed weights or adapters would be passed over, or could go to either of two models.
        """
        staying = {model.name: state.key_of(model.name) for model in models if running and model.name in state.models}
        new = {model.name: self._identify(model) for model in models if model.name not in staying}
        known = self._known(state, new.values())
        saved = {key: identity for key, identity in known.items() if key not in staying.values()}
        trained = {key: what for key in saved if (what := self._trained(key))}

        chosen = self._read_choices(saved, new)
        free = {key: identity for key, identity in saved.items() if key not in chosen.values()}
        if running:  # untrained state may still be in use, and has nothing that another model needs
            same = {(identity.name, identity.content) for identity in new.values()}
            free = {key: own for key, own in free.items() if key in trained or (own.name, own.content) in same}
        matches = match(
            [identity for name, identity in new.items() if name not in chosen],
            free,
            trained,
            functools.cache(self._holds),
        )
        for key, names in matches.ambiguous.items():
            cause = f"and its match with {' or '.join(map(repr, names))} is not the only one"
            raise StartupError(self._dilemma(key, saved[key], trained[key], cause))
        found = chosen | matches.keys
        left = {key: identity for key, identity in saved.items() if key not in found.values()}
        last_served = {state.key_of(name) for name in state.models}
        for key in left.keys() & trained.keys():
            if not running and (key in last_served or not left[key].retired):
                raise StartupError(self._dilemma(key, left[key], trained[key], "and no model here has that checkpoint"))

        keys = staying | {name: found.get(name) or secrets.token_hex(4) for name in new}
        kept = {key: replace(own, retired=True) for key, own in left.items() if running or key in trained}
        identities = kept | {key: new.get(name) or known[key] for name, key in keys.items()}
        notices = [
            f"{name}: goes on with {trained[key]}, saved for {_describe(saved[key])}"
            for name, key in found.items()
            if key in trained and replace(saved[key], retired=False) != new[name]
        ]
        notices += [
            f"warning: {trained[key]} of {own.name!r}, which is out of the config, stay in {self._places(key)}"
            for key, own in kept.items()
            if key in trained and not (running and left[key].retired)
        ]
        return Assignment(keys, identities, [key for key in left if key not in kept], notices)

    def save(self, assignment: Assignment) -> None:
        """Raises FleetError, and then nothing has changed."""
        listing = _Listing(models=assignment.identities)
        if listing != self._listing:
            self.file.save(listing)

    def undo(self) -> None:
        """Takes back what `save` wrote."""
        self.file.note(self._listing)

    def confirm(self, assignment: Assignment) -> None:
        """Clears away what the assignment has made needless, once the fleet goes by it."""
        self._listing = _Listing(models=assignment.identities)
        for key in assignment.keys.values():
            private.discard(self._choice_file(key))
        for key in assignment.unused:
            for folder in (self._folder / WEIGHTS / key, self._folder / ADAPTERS / key):
                shutil.rmtree(folder, ignore_errors=True)

    def _identify(self, model: ModelSettings) -> Identity:
        if not self._fingerprints:
            return Identity(model.name, model.model, model.revision, tag(model.model, model.revision))
        with naming_model(model.name):
            content = self._fingerprints.of(locate(model.model, model.revision))
        return Identity(model.name, model.model, model.revision, content)

    def _known(self, state: State, models: Collection[Identity]) -> dict[str, Identity]:
        """Returns the identity of every key. Those from before `models.json` hash a name, a model and a revision."""
        places = {state.key_of(name): (name, *desire.source) for name, desire in state.models.items()}
        keys = {*places, *(folder.name for folder in model_folders(self._folder))}
        unlisted = keys - self._listing.models.keys()
        for model in models if unlisted else ():
            for name in {model.name, model.model, *state.models}:
                for revision in {model.revision, *_cached_commits(model)}:
                    places[tag(name, model.model, revision)] = (name, model.model, revision)
        recovered = {key: self._recover(*places[key]) if key in places else _UNKNOWN for key in unlisted}
        return self._listing.models | recovered

    def _recover(self, name: str, model: str, revision: str | None) -> Identity:
        checkpoint = _find_locally(model, revision)
        try:
            content = self._fingerprints.of(checkpoint) if self._fingerprints and checkpoint else None
        except StartupError:
            content = None
        return Identity(name, model, revision, content)

    def _trained(self, key: str) -> str:
        """Returns, in words, what trainers have left under a key; or nothing."""
        version = pushed_version(self._folder / WEIGHTS / key)
        adapters = loaded_by_routes(self._folder / ADAPTERS / key)
        parts = [f"pushed weights (version {version.label})"] if version else []
        if adapters:
            parts.append(f"adapters ({adapters[0]!r}{' and others' if adapters[1:] else ''})")
        return " and ".join(parts)

    def _holds(self, key: str, model: Identity) -> bool:
        checkpoint = _find_locally(model.model, model.revision)
        return checkpoint is not None and holds_checkpoint(self._folder / WEIGHTS / key, checkpoint)

    def _read_choices(self, saved: Mapping[str, Identity], names: Collection[str]) -> dict[str, str]:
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

    def _dilemma(self, key: str, identity: Identity, what: str, cause: str) -> str:
        start = "start with that checkpoint under that name, or " if identity.name else ""
        return (
            f"--state-dir has {what} for {_describe(identity)}, {cause}. To serve them, {start}write the name of the "
            f"model that is to take them into {self._choice_file(key)}; to give them up, remove {self._places(key)}"
        )

    def _choice_file(self, key: str) -> Path:
        return self._folder / f"{key}{SERVE_AS}"

    def _places(self, key: str) -> str:
        return f"{self._folder / WEIGHTS / key} and {self._folder / ADAPTERS / key}"


def _describe(identity: Identity) -> str:
    if not identity.name:
        return "a model that it does not name"
    revision = f" at revision {identity.revision}" if identity.revision else ""
    return f"{identity.name!r} ({identity.model}{revision}, as it was then)"


def _find_locally(model: str, revision: str | None) -> Path | None:
    """Returns a checkpoint's folder, if it can be had without a download."""
    if Path(model).is_dir():
        return Path(model)
    try:
        config = huggingface_hub.try_to_load_from_cache(model, "config.json", revision=revision)
    except HFValidationError:
        return None
    return Path(config).parent if isinstance(config, str) else None


def _cached_commits(model: Identity) -> list[str]:
    snapshot = _find_locally(model.model, model.revision) if model.revision else None
    return [path.name for path in snapshot.parent.iterdir()] if snapshot else []
