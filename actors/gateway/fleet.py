"""The fleet as a gateway sees it: each model's frontend and replicas, and the controller."""

import asyncio
from dataclasses import dataclass
from typing import Any

from ray.exceptions import RayError

from shoal.actors.controller import Handle, watch
from shoal.actors.gateway.dispatch import Dispatcher
from shoal.api.errors import ApiError, quoted
from shoal.api.frontend import Frontend
from shoal.configs.layout import Layout, read_layout
from shoal.configs.settings import Settings
from shoal.models.card import read_card

_CONTROLLER_SECONDS = 5


@dataclass(frozen=True)
class Model:
    layout: Layout
    frontend: Frontend
    dispatcher: Dispatcher


class Fleet:
    def __init__(self, settings: Settings, controller: Handle) -> None:
        self._controller = controller
        self.models = {
            model.name: Model(
                read_layout(model), Frontend(model, read_card(model)), Dispatcher(model.max_queued_requests)
            )
            for model in settings.models
        }

    def model(self, name: object) -> Model:
        if name in (None, "") and len(self.models) == 1:
            return next(iter(self.models.values()))
        served = ", ".join(self.models)
        if not (name and isinstance(name, str)):
            raise ApiError(f"`model` must be one of: {served}", param="model")
        if name not in self.models:
            message = f"the model {quoted(name)} does not exist; this server has: {served}"
            raise ApiError(message, 404, param="model", code="model_not_found")
        return self.models[name]

    async def follow_roster(self) -> None:
        async for roster in watch(self._controller):
            for name, model in self.models.items():
                model.dispatcher.update(roster.ready[name], roster.expelled)

    async def ask_controller(self, method: str, *arguments: object, seconds: float | None = _CONTROLLER_SECONDS) -> Any:
        try:
            async with asyncio.timeout(seconds):
                return await getattr(self._controller, method).remote(*arguments)
        except (RayError, TimeoutError):
            raise ApiError("the controller does not answer; generation is not affected", 503) from None
