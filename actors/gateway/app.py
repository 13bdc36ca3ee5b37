"""The table of routes, each with the check that guards it."""

import asyncio
import functools
from collections.abc import Callable, Sequence

from pydantic import BaseModel
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from shoal.actors.gateway.adapters import AdapterRoutes, as_sglang, as_vllm
from shoal.actors.gateway.admin import AdminRoutes
from shoal.actors.gateway.cache_events import follow_cache
from shoal.actors.gateway.discovery import DiscoveryRoutes
from shoal.actors.gateway.fleet import Fleet
from shoal.actors.gateway.guard import Guard
from shoal.actors.gateway.http import BodyReader, Handler, error_response, json_response, with_resources
from shoal.actors.gateway.memory import Memory
from shoal.actors.gateway.model_list import ModelRoutes
from shoal.actors.gateway.monitoring import MonitoringRoutes
from shoal.actors.gateway.page import StatusPage
from shoal.actors.gateway.profiles import ProfileRoutes
from shoal.actors.gateway.resources import GatewayResources
from shoal.actors.gateway.responses import ResponseRoutes
from shoal.actors.gateway.routes import ClientRoutes
from shoal.actors.gateway.sessions import SessionRoutes
from shoal.actors.gateway.training import TrainingRoutes, with_success
from shoal.actors.gateway.visit import Visited
from shoal.actors.weights.depot import Inbox
from shoal.api import openapi, schemas
from shoal.api.errors import ApiError
from shoal.api.replies import chat_reply, completion_reply
from shoal.api.sessions import CloseBody, OpenBody
from shoal.api.vectors import replies as vectors
from shoal.api.vectors.bodies import ClassifyBody, EmbeddingBody, LabelScoreBody, RerankBody, ScoreBody
from shoal.configs.settings import Settings


def build_app(settings: Settings, fleet: Fleet, inbox: Inbox, resources: GatewayResources | None = None) -> ASGIApp:
    """The `resources` are given if the application shares them with gRPC."""
    guard, bodies = Guard(settings), BodyReader(settings.max_body_bytes, settings.client_timeout)
    client, admin = ClientRoutes(fleet, bodies), AdminRoutes(fleet, bodies)
    about, training = DiscoveryRoutes(fleet, bodies), TrainingRoutes(fleet, bodies, inbox, settings.allow_path)
    adapters = AdapterRoutes(fleet, bodies, inbox, settings.allow_path)
    memory = Memory(fleet, settings.response_store_bytes)
    profiles = ProfileRoutes(fleet, bodies, settings.allow_path)
    monitoring = MonitoringRoutes(fleet, guard)
    for_trainers = [
        ("POST", "/begin_weight_update", training.begin),
        ("POST", "/end_weight_update", training.end),
        ("POST", "/cancel_weight_update", training.cancel),
        ("POST", "/rollback_weights", training.roll_back),
        ("POST", "/init_weights_update_group", training.open_group),
        ("POST", "/destroy_weights_update_group", training.close_group),
        ("POST", "/update_weights_from_distributed", training.from_broadcast),
        ("POST", "/update_weights_from_disk", training.from_disk),
        ("POST", "/update_weights_from_tensor", training.from_body),
        ("POST", "/update_weights_from_shared_memory", training.from_shared_memory),
        ("POST", "/update_weight_version", training.relabel),
        ("POST", "/pause_generation", training.pause),
        ("POST", "/continue_generation", training.proceed),
        ("POST", "/abort_request", training.abort),
        ("GET POST", "/flush_cache", training.flush),
        ("GET POST", "/release_memory_occupation", training.sleep),
        ("GET POST", "/resume_memory_occupation", training.wake),
        ("GET POST", "/weights_checker", training.check),
    ]
    for_clients = _client_routes(
        client, ModelRoutes(fleet), ResponseRoutes(fleet, bodies, memory), SessionRoutes(fleet, bodies, memory)
    )

    @functools.cache
    def document() -> object:
        return openapi.describe((methods.split()[0], path, tuple(own)) for methods, path, _, own in for_clients)

    async def describe(request: Request) -> Response:
        return json_response(await asyncio.to_thread(document))

    def visited(methods: str, path: str, handler: Handler) -> Route:
        async def endpoint(request: Request) -> Response:
            request.state.visit.tenant = guard.admit_client(request.headers)
            await fleet.catch_up()
            return await handler(request)

        return Route(path, endpoint, methods=methods.split(), middleware=[Middleware(Visited, fleet.witnesses, path)])

    def guarded(methods: str, path: str, handler: Handler, admit: Callable[[Headers], object]) -> Route:
        async def endpoint(request: Request) -> Response:
            admit(request.headers)
            await fleet.catch_up()
            return await handler(request)

        return Route(path, endpoint, methods=methods.split())

    routes = [
        *(visited(methods, path, handler) for methods, path, handler, _ in for_clients),
        Route("/openapi.json", describe),
        Route("/health", monitoring.health),
        Route("/metrics", monitoring.metrics),
        guarded("GET", "/admin/status", admin.status, guard.admit_operator),
        Route("/admin/ui", StatusPage(guard).show),
        guarded("GET", "/admin/kv_events", functools.partial(follow_cache, fleet), guard.admit_operator),
        guarded("POST", "/admin/scale", admin.scale, guard.admit_operator),
        guarded("POST", "/admin/configure", admin.configure, guard.admit_operator),
        guarded("POST", "/admin/drain", admin.drain, guard.admit_operator),
        guarded("POST", "/admin/undrain", admin.undrain, guard.admit_operator),
        guarded("POST", "/admin/rebalance", admin.rebalance, guard.admit_operator),
        guarded("GET POST", "/start_profile", profiles.start, guard.admit_operator),
        guarded("GET POST", "/stop_profile", profiles.stop, guard.admit_operator),
        guarded("POST", "/v1/load_lora_adapter", as_vllm(adapters.load), guard.admit_operator),
        guarded("POST", "/v1/unload_lora_adapter", as_vllm(adapters.unload), guard.admit_operator),
        guarded("POST", "/load_lora_adapter", as_sglang(adapters.load), guard.admit_operator),
        guarded("POST", "/load_lora_adapter_from_tensors", as_sglang(adapters.push), guard.admit_operator),
        guarded("POST", "/unload_lora_adapter", as_sglang(adapters.unload), guard.admit_operator),
        guarded("GET", "/health_generate", about.health_generate, guard.admit_client),
        guarded("GET", "/server_info", about.server_info, guard.admit_client),
        guarded("GET", "/get_server_info", about.server_info, guard.admit_client),
        guarded("GET", "/model_info", about.model_info, guard.admit_client),
        guarded("GET", "/get_model_info", about.model_info, guard.admit_client),
        guarded("GET", "/get_weight_version", about.weight_version, guard.admit_client),
        guarded("GET", "/v1/loads", about.loads, guard.admit_client),
        guarded("GET", "/workers", about.workers, guard.admit_client),
        guarded("POST", "/workers", about.add_worker, guard.admit_client),
        guarded("GET POST", "/get_weights_by_name", training.peek, guard.admit_operator),
        *(guarded(methods, path, with_success(work), guard.admit_operator) for methods, path, work in for_trainers),
    ]
    handled = (ApiError, HTTPException, ClientDisconnect, Exception)
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys(handled, error_response))
    return with_resources(app, resources or GatewayResources(settings))


def _client_routes(
    client: ClientRoutes, models: ModelRoutes, responses: ResponseRoutes, sessions: SessionRoutes
) -> list[tuple[str, str, Handler, Sequence[type[BaseModel]]]]:
    """Each with the bodies that it takes."""
    run = client.running
    return [
        ("POST", "/v1/completions", run(completion_reply), [schemas.CompletionBody]),
        ("POST", "/v1/chat/completions", run(chat_reply), [schemas.ChatBody]),
        ("POST", "/v1/responses", responses.create, [openapi.RESPONSE]),
        ("GET", "/v1/responses/{id}", responses.retrieve, []),
        ("DELETE", "/v1/responses/{id}", responses.delete, []),
        ("GET", "/v1/responses/{id}/input_items", responses.input_items, []),
        ("POST", "/v1/embeddings", run(vectors.embeddings), [EmbeddingBody]),
        ("POST", "/pooling", run(vectors.pooling), [EmbeddingBody]),
        ("POST PUT", "/encode", run(vectors.encode), [EmbeddingBody]),
        *(("POST", f"{v}/rerank", run(vectors.rerank), [RerankBody]) for v in ("/v1", "/v2", "")),
        *(("POST", f"{v}/score", run(vectors.score), (ScoreBody, LabelScoreBody)) for v in ("/v1", "")),
        *(("POST", f"{v}/classify", run(vectors.classify), [ClassifyBody]) for v in ("/v1", "")),
        ("POST PUT", "/generate", sessions.generate, [openapi.GENERATE]),
        ("POST GET", "/open_session", sessions.open, [OpenBody]),
        ("POST GET", "/close_session", sessions.close, [CloseBody]),
        ("GET", "/v1/models", models.list_all, []),
        ("GET", "/v1/models/{name:path}", models.retrieve, []),
        ("POST", "/tokenize", client.tokenize, [schemas.TokenizePromptBody, schemas.TokenizeChatBody]),
        ("POST", "/detokenize", client.detokenize, [schemas.DetokenizeBody]),
    ]
