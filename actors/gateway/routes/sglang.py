"""The routes by which trainers learn about an SGLang server and its router.

To them the fleet is one server with one GPU, so that the size of their process group never has to change.
"""

import asyncio
import uuid
from importlib.metadata import version
from typing import Any
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import Response

from shoal.actors.gateway.fleet import FleetView, ServedModel, controller_result
from shoal.actors.gateway.server.http import BodyReader, json_response
from shoal.api.errors import ApiError, quote_for_error
from shoal.api.protocol.training import RegisterWorkerBody
from shoal.api.serialization.validation import validate_body
from shoal.engine import request as engine
from shoal.models.config import resolve_dtype

_PROBE_TIMEOUT_SECONDS = 20


class SglangInfoRoutes:
    """The handlers of SGLang's informational routes. With several models, `?model=` chooses one."""

    def __init__(self, fleet: FleetView, body_reader: BodyReader) -> None:
        self._fleet = fleet
        self._body_reader = body_reader
        self._version = version("shoal")

    async def model_info(self, request: Request) -> Response:
        """Returns the model's path, name and weight version."""
        return json_response(_describe_model(self._model(request)))

    async def weight_version(self, request: Request) -> Response:
        """Returns the label of the weights that are served."""
        return json_response({"weight_version": self._model(request).pause_control.weight_version})

    async def server_info(self, request: Request) -> Response:
        """Returns the model's information with the server arguments that trainers read."""
        model = self._model(request)
        settings = model.router.settings
        model_config = model.frontend.model_config
        return json_response(
            _describe_model(model)
            | dict.fromkeys(("num_gpus", "tp_size", "pp_size", "dp_size", "ep_size"), 1)
            | {
                "version": self._version,
                "device": settings.device,
                "dtype": resolve_dtype(settings, model_config.spec),
                "context_length": model_config.max_model_len,
                "disaggregation_mode": "null",
                "enable_memory_saver": settings.enable_memory_saver,
                "enable_return_routed_experts": bool(model_config.spec.moe and model_config.spec.is_native),
            }
        )

    async def loads(self, request: Request) -> Response:
        """Returns the model's running and waiting requests, summed over all gateways."""
        call = self._fleet.controller.count_requests.remote(self._model(request).name)
        running, waiting = await controller_result(call, timeout_seconds=None)
        return json_response({"loads": [{"dp_rank": 0, "num_running_reqs": running, "num_waiting_reqs": waiting}]})

    async def health_generate(self, request: Request) -> Response:
        """Has each model generate one token, unless a trainer has paused it or it has scaled to zero."""
        models = [self._model(request)] if "model" in request.query_params else self._fleet.models.values()
        await asyncio.gather(*(self._probe(model) for model in models))
        return json_response({"status": "ok"})

    async def workers(self, request: Request) -> Response:
        """Lists the router's workers, of which this fleet is the only one."""
        healthy = all(model.can_serve for model in self._fleet.models.values())
        worker = {
            "id": "shoal",
            "url": str(request.base_url).rstrip("/"),
            "worker_type": "regular",
            "is_healthy": healthy,
        }
        return json_response({"workers": [worker], "total": 1})

    async def add_worker(self, request: Request) -> Response:
        """Accepts this fleet as a worker, and refuses any other. A server has many names, so it compares ports."""
        body = await self._body_reader.read(request, lambda content: validate_body(RegisterWorkerBody, content))
        try:
            is_this_server = urlsplit(body.url).port in (request.url.port, request.scope["server"][1])
        except ValueError:
            is_this_server = False
        if not is_this_server:
            raise ApiError(
                f"this gateway routes only to its own fleet, and {quote_for_error(body.url)} is another server"
            )
        return json_response({"status": "accepted", "worker_id": "shoal", "url": body.url})

    def _model(self, request: Request) -> ServedModel:
        return self._fleet.get_model(request.query_params.get("model"))

    async def _probe(self, model: ServedModel) -> None:
        """Raises a 503 unless the model generates a token in time, is paused, or has scaled to zero."""
        router = model.router
        if not model.can_serve:
            raise ApiError("a model has no ready replica", 503)
        if router.hold_mode != "none" or not router.available_engines():
            return
        probe = engine.Request(uuid.uuid4().hex, [0], engine.SamplingParams(max_tokens=1), priority=-(2**63))
        stream = router.submit([probe], self._fleet.accounts[""])
        try:
            async with asyncio.timeout(_PROBE_TIMEOUT_SECONDS):
                outputs = await stream.next_outputs()
                if error := outputs[0].error:
                    raise ApiError(error, 503)
        except TimeoutError:
            if router.hold_mode == "none":
                raise ApiError(f"no token came within {_PROBE_TIMEOUT_SECONDS} seconds", 503) from None
        finally:
            router.abort(stream, [probe.id])


def _describe_model(model: ServedModel) -> dict[str, Any]:
    path = model.router.settings.model
    return {
        "model_path": path,
        "tokenizer_path": path,
        "served_model_name": model.frontend.model_name,
        "is_generation": not model.frontend.model_config.spec.pooler,
        "weight_version": model.pause_control.weight_version,
    }
