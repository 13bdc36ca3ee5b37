"""The routes that list the models, and the adapters that the caller may use."""

import time
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from shoal.actors.gateway.fleet import FleetView, ServedModel
from shoal.actors.gateway.server.http import json_response


class ModelRoutes:
    """The handlers of /v1/models."""

    def __init__(self, fleet: FleetView) -> None:
        self._fleet = fleet
        self._started = int(time.time())

    async def list_all(self, request: Request) -> Response:
        """Lists the models, and then the adapters that the caller's tenant may use."""
        tenant = request.state.context.tenant
        models = self._fleet.models
        descriptions = [self._describe(model, name) for name, model in models.items()]
        for model in models.values():
            descriptions += [
                self._describe(model, name)
                for name in model.lora_resolver.entries
                if model.lora_resolver.find(name, tenant)
            ]
        return json_response({"object": "list", "data": descriptions})

    async def retrieve(self, request: Request) -> Response:
        """Describes one model or adapter."""
        name = request.path_params["name"]
        return json_response(self._describe(self._fleet.resolve_model(name, request.state.context.tenant), name))

    def _describe(self, model: ServedModel, name: str) -> dict[str, Any]:
        base = model.frontend.model_name
        context = model.frontend.model_config.max_model_len
        description = {
            "id": base,
            "object": "model",
            "created": self._started,
            "owned_by": "shoal",
            "max_model_len": context,
        }
        if name != base and (entry := model.lora_resolver.find(name, None)):
            description |= {"id": name, "created": entry.created, "parent": base, "adapter_id": entry.id}
        return description
