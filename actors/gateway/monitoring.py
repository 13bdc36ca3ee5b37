"""The routes that load balancers and Prometheus call. They need no key."""

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.requests import Request
from starlette.responses import Response

from shoal.actors.gateway.fleet import Fleet
from shoal.actors.gateway.guard import Guard
from shoal.actors.gateway.http import json_response
from shoal.api.errors import ApiError

_CATCH_UP_SECONDS = 2  # after which a gateway that cannot serve calls says so


class MonitoringRoutes:
    def __init__(self, fleet: Fleet, guard: Guard) -> None:
        self._fleet = fleet
        self._guard = guard

    async def health(self, request: Request) -> Response:
        await self._fleet.catch_up(_CATCH_UP_SECONDS)
        if not all(model.can_answer for model in self._fleet.models.values()):
            raise ApiError("a model has no ready replica", 503)
        return json_response({"status": "ok"})

    async def metrics(self, request: Request) -> Response:
        with_tenants = self._guard.bears_admin_key(request.headers)
        return Response(await self._fleet.render_metrics(with_tenants), media_type=CONTENT_TYPE_PLAIN_0_0_4)
