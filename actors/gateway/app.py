"""Builds the gateway's HTTP application: the table of routes, each with its handler and its authorization check."""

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
from starlette.routing import BaseRoute, Mount, Route
from starlette.types import ASGIApp

from shoal.actors.gateway.auth import Auth
from shoal.actors.gateway.conversation_client import ConversationClient
from shoal.actors.gateway.fleet import FleetView
from shoal.actors.gateway.routes.admin import AdminRoutes
from shoal.actors.gateway.routes.kv_events import stream_kv_events
from shoal.actors.gateway.routes.lora import LoraRoutes, with_sglang_reply, with_vllm_reply
from shoal.actors.gateway.routes.models import ModelRoutes
from shoal.actors.gateway.routes.monitoring import MonitoringRoutes
from shoal.actors.gateway.routes.openai import InferenceRoutes
from shoal.actors.gateway.routes.profiles import ProfileRoutes
from shoal.actors.gateway.routes.responses import ResponseRoutes
from shoal.actors.gateway.routes.sessions import SessionRoutes
from shoal.actors.gateway.routes.sglang import SglangInfoRoutes
from shoal.actors.gateway.routes.status_page import StatusPage
from shoal.actors.gateway.routes.vllm import VllmRoutes, finish_session
from shoal.actors.gateway.routes.vllm_transfer import IpcTransferBackend, NcclTransferBackend, WeightTransferBackend
from shoal.actors.gateway.routes.weights import WeightRoutes, with_success_field
from shoal.actors.gateway.server.http import BodyReader, RouteHandler, error_response, json_response, with_resources
from shoal.actors.gateway.server.resources import GatewayResources
from shoal.actors.gateway.telemetry.context import RequestContextMiddleware
from shoal.actors.storage.files import UploadInbox
from shoal.api import openapi
from shoal.api.errors import ApiError
from shoal.api.outputs.replies import create_chat_reply, create_completion_reply
from shoal.api.pooling import replies as pooling
from shoal.api.pooling.protocol import ClassifyBody, EmbeddingBody, LabelScoreBody, RerankBody, ScoreBody
from shoal.api.protocol import openai
from shoal.api.protocol.sessions import CloseSessionBody, OpenSessionBody
from shoal.api.vllm_generate import RoutedExpertsReply, TokenGenerateBody, TokenGenerateReply
from shoal.configs.settings import Settings


def build_app(
    settings: Settings, fleet: FleetView, inbox: UploadInbox, resources: GatewayResources | None = None
) -> ASGIApp:
    """Returns the gateway's ASGI application. `resources` is given if the application shares them with gRPC."""
    auth = Auth(settings)
    body_reader = BodyReader(settings.max_body_bytes, settings.client_timeout)
    inference = InferenceRoutes(fleet, body_reader)
    admin = AdminRoutes(fleet, body_reader)
    sglang_info = SglangInfoRoutes(fleet, body_reader)
    training = WeightRoutes(fleet, body_reader, inbox, settings.allow_path)
    adapters = LoraRoutes(fleet, body_reader, inbox, settings.allow_path)
    conversations = ConversationClient(fleet, settings.response_store_bytes)
    profiles = ProfileRoutes(fleet, body_reader, settings.allow_path)
    monitoring = MonitoringRoutes(fleet, auth)
    transfer_backends: dict[str, WeightTransferBackend] = {
        "nccl": NcclTransferBackend(fleet, settings.trainer_vllm_version),
        "ipc": IpcTransferBackend(training),
    }
    vllm = VllmRoutes(fleet, body_reader, transfer_backends, settings.allow_path)
    vllm_queries = [
        ("/get_world_size", vllm.world_size),
        ("/weight_info", vllm.weight_info),
        ("/is_paused", vllm.is_paused),
        ("/is_sleeping", vllm.is_sleeping),
    ]
    vllm_controls = [
        ("/init_weight_transfer_engine", vllm.init_weight_transfer),
        ("/shutdown_weight_transfer_engine", vllm.shut_down_weight_transfer),
        ("/start_weight_update", vllm.start_update),
        ("/update_weights", vllm.update_weights),
        ("/finish_weight_update", vllm.finish_update),
        ("/pause", vllm.pause),
        ("/resume", vllm.resume),
        ("/sleep", vllm.sleep),
        ("/wake_up", vllm.wake_up),
        ("/abort_requests", vllm.abort_requests),
        ("/reset_prefix_cache", vllm.reset_prefix_cache),
        ("/reset_encoder_cache", vllm.reset_encoder_cache),
        ("/collective_rpc", vllm.collective_rpc),
        ("/init_broadcaster", vllm.init_broadcaster),
    ]
    replace_adapter = with_vllm_reply(functools.partial(adapters.load, always_replaces=True))
    for_trainers = [
        ("POST", "/begin_weight_update", training.begin_update),
        ("POST", "/end_weight_update", training.end_update),
        ("POST", "/cancel_weight_update", training.cancel_update),
        ("POST", "/rollback_weights", training.roll_back),
        ("POST", "/init_weights_update_group", training.init_update_group),
        ("POST", "/destroy_weights_update_group", training.destroy_update_group),
        ("POST", "/update_weights_from_distributed", training.update_from_distributed),
        ("POST", "/update_weights_from_disk", training.update_from_disk),
        ("POST", "/update_weights_from_tensor", training.update_from_tensor),
        ("POST", "/update_weights_from_shared_memory", training.update_from_shared_memory),
        ("POST", "/update_weights_from_node", training.update_from_node),
        ("POST", "/wait_until_durable", training.wait_until_durable),
        ("POST", "/update_weight_version", training.update_weight_version),
        ("POST", "/pause_generation", training.pause_generation),
        ("POST", "/continue_generation", training.continue_generation),
        ("POST", "/abort_request", training.abort_request),
        ("GET POST", "/flush_cache", training.flush_cache),
        ("GET POST", "/release_memory_occupation", training.sleep),
        ("GET POST", "/resume_memory_occupation", training.wake),
        ("GET POST", "/weights_checker", training.check_weights),
    ]
    for_clients = _client_routes(
        inference,
        ModelRoutes(fleet),
        ResponseRoutes(fleet, body_reader, conversations),
        SessionRoutes(fleet, body_reader, conversations),
    )

    @functools.cache
    def document() -> object:
        return openapi.build_openapi_document(
            (methods.split()[0], path, tuple(schemas)) for methods, path, _, schemas in for_clients
        )

    async def describe(request: Request) -> Response:
        return json_response(await asyncio.to_thread(document))

    async def server_info(request: Request) -> Response:
        """Answers as vLLM does if the query has vLLM's `config_format`, and otherwise as SGLang does."""
        is_for_vllm = "config_format" in request.query_params
        return await (vllm.make_handler(vllm.server_info) if is_for_vllm else sglang_info.server_info)(request)

    def client_route(methods: str, path: str, handler: RouteHandler) -> Route:
        async def endpoint(request: Request) -> Response:
            request.state.context.tenant = auth.authorize_client(request.headers)
            await fleet.wait_until_synced()
            return await handler(request)

        return Route(
            path,
            endpoint,
            methods=methods.split(),
            middleware=[Middleware(RequestContextMiddleware, fleet.observers, path)],
        )

    def guarded(methods: str, path: str, handler: RouteHandler, authorize: Callable[[Headers], object]) -> Route:
        async def endpoint(request: Request) -> Response:
            authorize(request.headers)
            await fleet.wait_until_synced()
            return await handler(request)

        return Route(path, endpoint, methods=methods.split())

    routes: list[BaseRoute] = [
        *(client_route(methods, path, handler) for methods, path, handler, _ in for_clients),
        Route("/openapi.json", describe),
        Route("/health", monitoring.health),
        Route("/metrics", monitoring.metrics),
        guarded("GET", "/admin/status", admin.status, auth.authorize_operator),
        Route("/admin/ui", StatusPage(auth).show),
        guarded("GET", "/admin/kv_events", functools.partial(stream_kv_events, fleet), auth.authorize_operator),
        guarded("POST", "/admin/scale", admin.scale, auth.authorize_operator),
        guarded("POST", "/admin/configure", admin.configure, auth.authorize_operator),
        guarded("POST", "/admin/drain", admin.drain, auth.authorize_operator),
        guarded("POST", "/admin/undrain", admin.undrain, auth.authorize_operator),
        guarded("POST", "/admin/rebalance", admin.rebalance, auth.authorize_operator),
        guarded("GET POST", "/start_profile", profiles.start, auth.authorize_operator),
        guarded("GET POST", "/stop_profile", profiles.stop, auth.authorize_operator),
        guarded("POST", "/v1/load_lora_adapter", with_vllm_reply(adapters.load), auth.authorize_operator),
        guarded("POST", "/v1/unload_lora_adapter", with_vllm_reply(adapters.unload), auth.authorize_operator),
        guarded("POST", "/load_lora_adapter", with_sglang_reply(adapters.load), auth.authorize_operator),
        guarded(
            "POST",
            "/load_lora_adapter_from_tensors",
            with_sglang_reply(adapters.load_from_tensors),
            auth.authorize_operator,
        ),
        guarded("POST", "/unload_lora_adapter", with_sglang_reply(adapters.unload), auth.authorize_operator),
        guarded("GET", "/health_generate", sglang_info.health_generate, auth.authorize_client),
        guarded("GET", "/server_info", server_info, auth.authorize_client),
        guarded("GET", "/get_server_info", sglang_info.server_info, auth.authorize_client),
        guarded("GET", "/model_info", sglang_info.model_info, auth.authorize_client),
        guarded("GET", "/get_model_info", sglang_info.model_info, auth.authorize_client),
        guarded("GET", "/get_weight_version", sglang_info.weight_version, auth.authorize_client),
        guarded("GET", "/v1/loads", sglang_info.loads, auth.authorize_client),
        guarded("GET", "/workers", sglang_info.workers, auth.authorize_client),
        guarded("POST", "/workers", sglang_info.add_worker, auth.authorize_client),
        guarded("GET POST", "/get_weights_by_name", training.get_weights_by_name, auth.authorize_operator),
        *(
            guarded(methods, path, with_success_field(handler), auth.authorize_operator)
            for methods, path, handler in for_trainers
        ),
        *(guarded("GET", path, vllm.make_handler(query), auth.authorize_client) for path, query in vllm_queries),
        *(
            guarded("POST", path, vllm.make_handler(control), auth.authorize_operator)
            for path, control in vllm_controls
        ),
        guarded("POST", "/finish_session", finish_session, auth.authorize_client),
        guarded("POST", "/skyrl/v1/load_lora_adapter", replace_adapter, auth.authorize_operator),
    ]
    # prime-rl gives this path of SGLang's another meaning, so it has a base URL of its own.
    prime_rl_load = guarded("POST", "/load_lora_adapter", replace_adapter, auth.authorize_operator)
    routes.append(Mount("/prime-rl", routes=[prime_rl_load, *routes]))
    handled = (ApiError, HTTPException, ClientDisconnect, Exception)
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys(handled, error_response))
    return with_resources(app, resources or GatewayResources(settings))


def _client_routes(
    inference: InferenceRoutes, models: ModelRoutes, responses: ResponseRoutes, sessions: SessionRoutes
) -> list[tuple[str, str, RouteHandler, Sequence[type[BaseModel]]]]:
    """Returns the methods, path, handler and body schemas of each route that clients call."""
    run = inference.make_handler
    rerank_paths = ("/v1/rerank", "/v2/rerank", "/rerank")
    score_paths = ("/v1/score", "/score")
    classify_paths = ("/v1/classify", "/classify")
    return [
        ("POST", "/v1/completions", run(create_completion_reply), [openai.CompletionBody]),
        ("POST", "/v1/chat/completions", run(create_chat_reply), [openai.ChatBody]),
        ("POST", "/v1/responses", responses.create, [openapi.RESPONSES_BODY_MODEL]),
        ("GET", "/v1/responses/{id}", responses.retrieve, []),
        ("DELETE", "/v1/responses/{id}", responses.delete, []),
        ("GET", "/v1/responses/{id}/input_items", responses.input_items, []),
        ("POST", "/v1/embeddings", run(pooling.create_embeddings_reply), [EmbeddingBody]),
        ("POST", "/pooling", run(pooling.create_pooling_reply), [EmbeddingBody]),
        ("POST PUT", "/encode", run(pooling.create_encode_reply), [EmbeddingBody]),
        *(("POST", path, run(pooling.create_rerank_reply), [RerankBody]) for path in rerank_paths),
        *(("POST", path, run(pooling.create_score_reply), (ScoreBody, LabelScoreBody)) for path in score_paths),
        *(("POST", path, run(pooling.create_classify_reply), [ClassifyBody]) for path in classify_paths),
        ("POST PUT", "/generate", sessions.generate, [openapi.GENERATE_BODY_MODEL]),
        ("POST", "/inference/v1/generate", run(TokenGenerateReply), [TokenGenerateBody]),
        ("POST", "/skyrl/v1/generate", run(RoutedExpertsReply), [TokenGenerateBody]),
        ("POST GET", "/open_session", sessions.open, [OpenSessionBody]),
        ("POST GET", "/close_session", sessions.close, [CloseSessionBody]),
        ("GET", "/v1/models", models.list_all, []),
        ("GET", "/v1/models/{name:path}", models.retrieve, []),
        ("POST", "/tokenize", inference.tokenize, [openai.TokenizePromptBody, openai.TokenizeChatBody]),
        ("POST", "/detokenize", inference.detokenize, [openai.DetokenizeBody]),
    ]
