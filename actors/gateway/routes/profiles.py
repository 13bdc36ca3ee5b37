"""The routes that profile the steps of a model's ranks."""

import secrets
import time

from pydantic import Field, StrictBool, StrictInt
from starlette.requests import Request
from starlette.responses import Response

from shoal.actors.gateway.fleet import FleetView, controller_result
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
    """The body of /start_profile. Without `replica`, every ready replica is profiled."""

    replica: str | None = Field(None, max_length=256)
    num_steps: StrictInt | None = Field(None, ge=1, le=MAX_PROFILE_STEPS)
    output_dir: str | None = Field(None, pattern=r"^/[^\x00]*$", max_length=2048)
    with_stack: StrictBool = False
    record_shapes: StrictBool = False


class ProfileRoutes:
    """The handlers of /start_profile and /stop_profile."""

    def __init__(self, fleet: FleetView, body_reader: BodyReader, allowed_folders: tuple[str, ...]) -> None:
        self._fleet = fleet
        self._body_reader = body_reader
        self._allowed_folders = allowed_folders

    async def start(self, request: Request) -> Response:
        """Starts a profile, and returns the ids of the replicas that take it."""
        body = await self._body_reader.read(
            request, lambda content: validate_body(StartProfileBody, content), optional=True
        )
        steps = body.num_steps or (MAX_PROFILE_STEPS_WITH_STACK if body.with_stack else DEFAULT_PROFILE_STEPS)
        if body.with_stack and steps > MAX_PROFILE_STEPS_WITH_STACK:
            raise ApiError(f"with_stack takes at most {MAX_PROFILE_STEPS_WITH_STACK} steps", param="num_steps")
        name = f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{secrets.token_hex(2)}"
        profile = ProfileRequest(
            name, steps, body.output_dir, self._allowed_folders, body.with_stack, body.record_shapes
        )
        model = self._fleet.get_model(body.model)
        call = self._fleet.controller.start_profile.remote(model.name, profile, body.replica)
        return json_response({"replicas": await controller_result(call, timeout_seconds=None)})

    async def stop(self, request: Request) -> Response:
        """Stops the profile, and returns where each rank has written its trace."""
        body = await self._body_reader.read(
            request, lambda content: validate_body(ModelScopedBody, content), optional=True
        )
        call = self._fleet.controller.stop_profile.remote(self._fleet.get_model(body.model).name)
        return json_response({"files": await controller_result(call, timeout_seconds=None)})
