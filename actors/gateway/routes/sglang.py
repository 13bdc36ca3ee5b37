"""What trainers ask of an SGLang server, and of its router, to learn about it. To them the fleet is one server
with one GPU, so that the size of their group never has to change."""

import asyncio
import uuid
from importlib.metadata import version
from typing import Any
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import Response

from shoal.actors.gateway.fleet import FleetView, ServedModel
from shoal.actors.gateway.server.http import BodyReader, json_response
from shoal.api.errors import ApiError, quote_for_error
from shoal.api.protocol.training import RegisterWorkerBody
from shoal.api.serialization.validation import validate_body
from shoal.engine import request as engine
from shoal.models.config import resolve_dtype

_HEALTH_SECONDS = 20


class SglangInfoRoutes:
    def __init__(self, fleet: FleetView, bodies: BodyReader) -> None:
        self._fleet, self._bodies, self._version = fleet, bodies, version("shoal")

    async def model_info(self, request: Request) -> Response:
        return json_response(_describe(self._model(request)))

    async def weight_version(self, request: Request) -> Response:
        return json_response({"weight_version": self._model(request).pause_control.weight_version})

    async def server_info(self, request: Request) -> Response:
        model = self._model(request)
        settings, card = model.router.settings, model.frontend.model_config
        return json_response(
            _describe(model)
            | dict.fromkeys(("num_gpus", "tp_size", "pp_size", "dp_size", "ep_size"), 1)
            | {
                "version": self._version,
                "device": settings.device,
                "dtype": resolve_dtype(settings, card),
                "context_length": card.max_model_len,
                "disaggregation_mode": "null",
                "enable_memory_saver": settings.enable_memory_saver,
                "enable_return_routed_experts": card.spec.moe is not None,
            }
        )

    async def loads(self, request: Request) -> Response:
        begun, waiting = await self._fleet.call_model_control(self._model(request), "coordinator.count_requests")
        return json_response({"loads": [{"dp_rank": 0, "num_running_reqs": begun, "num_waiting_reqs": waiting}]})

    async def health_generate(self, request: Request) -> Response:
        """Has a token made, unless a trainer holds the model or it has scaled to zero."""
        named = "model" in request.query_params
        await asyncio.gather(*map(self._try, [self._model(request)] if named else self._fleet.models.values()))
        return json_response({"status": "ok"})

    async def workers(self, request: Request) -> Response:
        healthy = all(model.can_serve for model in self._fleet.models.values())
        worker = {
            "id": "shoal",
            "url": str(request.base_url).rstrip("/"),
            "worker_type": "regular",
            "is_healthy": healthy,
        }
        return json_response({"workers": [worker], "total": 1})

    async def add_worker(self, request: Request) -> Response:
        """A server has many names, so it goes by the port."""
        body = await self._bodies.read(request, lambda content: validate_body(RegisterWorkerBody, content))
        try:
            own = urlsplit(body.url).port in (request.url.port, request.scope["server"][1])
        except ValueError:
            own = False
        if not own:
            raise ApiError(
                f"this gateway routes only to its own fleet, and {quote_for_error(body.url)} is another server"
            )
        return json_response({"status": "accepted", "worker_id": "shoal", "url": body.url})

    def _model(self, request: Request) -> ServedModel:
        return self._fleet.get_model(request.query_params.get("model"))

    async def _try(self, model: ServedModel) -> None:
        dispatcher = model.router
        if not model.can_serve:
            raise ApiError("a model has no ready replica", 503)
        if dispatcher.pause_mode != "none" or not dispatcher.available_engines():
            return
        probe = engine.Request(uuid.uuid4().hex, [0], engine.SamplingParams(max_tokens=1), priority=-(2**63))
        stream = dispatcher.submit([probe], self._fleet.accounts[""])
        try:
            async with asyncio.timeout(_HEALTH_SECONDS):
                if error := (await stream.next_outputs())[0].error:
                    raise ApiError(error, 503)
        except TimeoutError:
            if dispatcher.pause_mode == "none":
                raise ApiError(f"no token came within {_HEALTH_SECONDS} seconds", 503) from None
        finally:
            dispatcher.abort(stream, [probe.id])


def _describe(model: ServedModel) -> dict[str, Any]:
    path = model.router.settings.model
    return {
        "model_path": path,
        "tokenizer_path": path,
        "served_model_name": model.frontend.model_name,
        "is_generation": not model.frontend.model_config.spec.pooler,
        "weight_version": model.pause_control.weight_version,
    }
