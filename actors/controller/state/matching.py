"""Decides which saved state belongs to which of a config's models. It reads no files."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class ModelIdentity:
    """The model that some saved state was made for."""

    name: str  # as it was last served
    model: str  # where its checkpoint was then
    revision: str | None
    content: str | None  # a hash of that checkpoint's weights, unless they could not be read
    retired: bool = False  # it was taken out of a running fleet, so start-up does not insist on it


@dataclass(frozen=True)
class StateMatches:
    """The outcome of pairing models with saved state."""

    keys: dict[str, str]  # by model name, the key of its saved state, if it has any
    ambiguous: dict[str, list[str]]  # the models that could each own some state, by its key


def match_saved_state(
    models: Collection[ModelIdentity],
    saved: Mapping[str, ModelIdentity],
    trained: Collection[str],
    stores_checkpoint: Callable[[str, ModelIdentity], bool],
) -> StateMatches:
    """Pairs models with saved state, which is given by key. The keys in `trained` have pushed weights or adapters.

    `stores_checkpoint` says whether the stored weights of a key are the very tensors of a model's checkpoint.
    """
    # The rules go from the strongest evidence to the weakest. Each pairs only what the earlier ones have left.
    rules: list[Callable[[str, ModelIdentity], bool]] = [
        lambda key, model: (saved[key].content, saved[key].name) == (model.content, model.name),
        lambda key, model: saved[key].content == model.content,
        lambda key, model: key in trained and saved[key].name == model.name and stores_checkpoint(key, model),
        lambda key, model: key in trained and stores_checkpoint(key, model),
        # Untrained state holds only settings, which still apply if the checkpoint has been overwritten in place.
        lambda key, model: key not in trained and _place(saved[key]) == _place(model),
    ]
    keys: dict[str, str] = {}
    for rule in rules:
        free = [key for key in sorted(saved) if key not in keys.values()]
        fitting = {model.name: [key for key in free if rule(key, model)] for model in models if model.name not in keys}
        candidates = {
            name: [key for key in fitting_keys if key in trained] or fitting_keys
            for name, fitting_keys in fitting.items()
        }
        ambiguous = {}
        for key in free:
            names = [name for name, fitting_keys in candidates.items() if key in fitting_keys]
            if len(names) == 1 and len(candidates[names[0]]) == 1:
                keys[names[0]] = key
            elif names and key in trained:
                ambiguous[key] = names
        if ambiguous:
            return StateMatches(keys, ambiguous)
    return StateMatches(keys, {})


def _place(identity: ModelIdentity) -> tuple[str, str, str | None]:
    return identity.name, identity.model, identity.revision
