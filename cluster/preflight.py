"""The checks that need no cluster, so that most mistakes end start-up at once."""

import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from shoal.actors.gateway.http import bind
from shoal.api.frontend import Frontend
from shoal.configs.engine import StartupError
from shoal.configs.layout import read_layout
from shoal.configs.settings import ModelSettings, Settings
from shoal.kernels.devices import find_device
from shoal.models.card import read_card
from shoal.models.shard import Shard


def preflight(settings: Settings, say: Callable[[str], None]) -> Settings:
    """Downloads the models, and pins the settings so that every process finds the same files and port."""
    with bind(settings.host, settings.port) as listener:
        port = listener.getsockname()[1]
    models = []
    for model in settings.models:
        say(f"{model.name}: finding its files")
        models.append(_check(model))
    return replace(settings, port=port, models=tuple(models))


def _check(model: ModelSettings) -> ModelSettings:
    if model.device != "auto":
        find_device(model.device)
    layout = read_layout(model)
    if layout.size > 1 and sys.platform != "linux":
        raise StartupError("a replica of several ranks needs Linux")
    card = read_card(model)
    Shard(card.spec, layout, 0)
    Frontend(model, card)
    template = model.chat_template and str(Path(model.chat_template).expanduser().resolve())
    model = replace(model, served_model_name=model.name, chat_template=template)
    if Path(model.model).expanduser().is_dir():
        return replace(model, model=str(card.folder))
    return replace(model, revision=card.folder.name)  # a snapshot's folder is named for its commit
