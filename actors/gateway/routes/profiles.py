"""/start_profile and /stop_profile."""

import secrets
import time

from pydantic import Field, StrictBool, StrictInt
from starlette.requests import Request
from starlette.responses import Response

from shoal.actors.gateway.fleet import FleetView
from shoal.actors.gateway.server.http import BodyReader, json_response
from shoal.actors.protocol.profiling import (
    DEFAULT_PROFILE_STEPS,
    MAX_PROFILE_STEPS,
    MAX_PROFILE_STEPS_WITH_STACK,
    ProfileRequest,
)
from shoal.api.errors import ApiError
from shoal.api.protocol.openai import ModelScopedBody
from shoal.api.serialization.validation import validate_body


class StartProfileBody(ModelScopedBody):
    replica: str | None = Field(None, max_length=256)
    num_steps: StrictInt | None = Field(None, ge=1, le=MAX_PROFILE_STEPS)
    output_dir: str | None = Field(None, pattern=r"^/[^\x00]*$", max_length=2048)
    with_stack: StrictBool = False
    record_shapes: StrictBool = False


class ProfileRoutes:
    def __init__(self, fleet: FleetView, bodies: BodyReader, allowed: tuple[str, ...]) -> None:
        self._fleet, self._bodies, self._allowed = fleet, bodies, allowed

    async def start(self, request: Request) -> Response:
        body = await self._bodies.read(request, lambda content: validate_body(StartProfileBody, content), optional=True)
        steps = body.num_steps or (MAX_PROFILE_STEPS_WITH_STACK if body.with_stack else DEFAULT_PROFILE_STEPS)
        if body.with_stack and steps > MAX_PROFILE_STEPS_WITH_STACK:
            raise ApiError(f"with_stack takes at most {MAX_PROFILE_STEPS_WITH_STACK} steps", param="num_steps")
        name = f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{secrets.token_hex(2)}"
        order = ProfileRequest(name, steps, body.output_dir, self._allowed, body.with_stack, body.record_shapes)
        return json_response({"replicas": await self._ask("start_profile", body, order, body.replica)})

    async def stop(self, request: Request) -> Response:
        body = await self._bodies.read(request, lambda content: validate_body(ModelScopedBody, content), optional=True)
        return json_response({"files": await self._ask("stop_profile", body)})

    async def _ask(self, method: str, body: ModelScopedBody, *arguments: object) -> object:
        model = self._fleet.get_model(body.model).frontend.model_name
        return await self._fleet.call_controller(method, model, *arguments, timeout_seconds=None)
