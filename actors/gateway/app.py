"""The table of routes, each with the check that guards it."""

from collections.abc import Awaitable, Callable

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from shoal.actors.gateway.admin import AdminRoutes
from shoal.actors.gateway.fleet import Fleet
from shoal.actors.gateway.guard import Guard
from shoal.actors.gateway.http import BodyReader, error_response
from shoal.actors.gateway.routes import ClientRoutes
from shoal.api.errors import ApiError
from shoal.configs.settings import Settings

Handler = Callable[[Request], Awaitable[Response]]


def build_app(settings: Settings, fleet: Fleet) -> Starlette:
    guard, bodies = Guard(settings), BodyReader(settings.max_body_bytes)
    client, admin = ClientRoutes(fleet, bodies), AdminRoutes(fleet, bodies)
    routes = [
        _route("POST", "/v1/completions", client.completions, guard.admit_client),
        _route("POST", "/v1/chat/completions", client.chat, guard.admit_client),
        _route("GET", "/v1/models", client.models, guard.admit_client),
        _route("GET", "/v1/models/{name:path}", client.model, guard.admit_client),
        _route("POST", "/tokenize", client.tokenize, guard.admit_client),
        _route("POST", "/detokenize", client.detokenize, guard.admit_client),
        _route("GET", "/health", client.health, None),
        _route("GET", "/metrics", client.metrics, None),
        _route("GET", "/admin/status", admin.status, guard.admit_operator),
        _route("POST", "/admin/scale", admin.scale, guard.admit_operator),
        _route("POST", "/admin/configure", admin.configure, guard.admit_operator),
        _route("POST", "/admin/drain", admin.drain, guard.admit_operator),
        _route("POST", "/admin/undrain", admin.undrain, guard.admit_operator),
        _route("POST", "/admin/rebalance", admin.rebalance, guard.admit_operator),
    ]
    handled = (ApiError, HTTPException, ClientDisconnect, Exception)
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(handled, error_response))


def _route(method: str, path: str, handler: Handler, admit: Callable[[Headers], str | None] | None) -> Route:
    async def endpoint(request: Request) -> Response:
        if admit:
            request.state.tenant = admit(request.headers)
        return await handler(request)

    return Route(path, endpoint, methods=[method])
