"""The routes that list the models, and the adapters that the caller may use."""

import time
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from shoal.actors.gateway.fleet import Fleet, Model
from shoal.actors.gateway.http import json_response


class ModelRoutes:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._started = int(time.time())

    async def list_all(self, request: Request) -> Response:
        models = self._fleet.models
        adapters = [self._describe(model, name) for model in models.values() for name in model.adapters.entries]
        return json_response({"object": "list", "data": [*map(self._describe, models.values(), models), *adapters]})

    async def retrieve(self, request: Request) -> Response:
        name = request.path_params["name"]
        return json_response(self._describe(self._fleet.serving(name), name))

    def _describe(self, model: Model, name: str) -> dict[str, Any]:
        base, context = model.frontend.name, model.frontend.card.context
        card = {"id": base, "object": "model", "created": self._started, "owned_by": "shoal", "max_model_len": context}
        if name != base and (entry := model.adapters.find(name)):
            card |= {"id": name, "created": entry.created, "parent": base, "adapter_id": entry.id}
        return card
