"""The routes that load balancers and Prometheus call. They need no key."""

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.requests import Request
from starlette.responses import Response

from shoal.actors.gateway.auth import Auth
from shoal.actors.gateway.fleet import FleetView
from shoal.actors.gateway.server.http import json_response


class MonitoringRoutes:
    """The handlers of /health and /metrics. Only the admin key shows metrics by tenant."""

    def __init__(self, fleet: FleetView, auth: Auth) -> None:
        self._fleet = fleet
        self._auth = auth

    async def health(self, request: Request) -> Response:
        await self._fleet.check_health()
        return json_response({"status": "ok"})

    async def metrics(self, request: Request) -> Response:
        with_tenants = self._auth.has_admin_key(request.headers)
        return Response(await self._fleet.render_metrics(with_tenants), media_type=CONTENT_TYPE_PLAIN_0_0_4)
