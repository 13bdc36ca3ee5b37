"""The gRPC methods, which Serve's proxy calls."""

import contextlib
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Any

from google.protobuf.empty_pb2 import Empty
from ray.serve.grpc_util import RayServegRPCContext
from starlette.datastructures import Headers

from shoal.actors.gateway.auth import Auth
from shoal.actors.gateway.call import InferenceCall
from shoal.actors.gateway.fleet import FleetView, controller_result
from shoal.actors.gateway.server.http import clear_tracebacks
from shoal.actors.gateway.server.resources import CallResources, GatewayResources
from shoal.actors.gateway.telemetry.context import RequestContext, track_request
from shoal.api.errors import ApiError
from shoal.api.frontend import Frontend
from shoal.api.outputs.replies import Json, Reply, create_chat_reply, create_completion_reply
from shoal.api.pooling.replies import create_embeddings_reply
from shoal.api.rpc.messages import (
    PendingMessage,
    build_generate_response,
    message_to_body,
    parse_message,
    pb,
    to_generation_body,
    to_grpc_status,
)
from shoal.configs.settings import Settings

_SERVICE = next(iter(pb.DESCRIPTOR.services_by_name.values())).full_name
_MEMORY_PER_MESSAGE_BYTE = 24  # a token id of two bytes becomes an object in two lists


@contextlib.contextmanager
def _reporting_errors(context: RayServegRPCContext) -> Iterator[None]:
    """Sets the call's gRPC status from an ApiError that the block raises."""
    try:
        yield
    except ApiError as error:
        context.set_code(to_grpc_status(error))
        context.set_details(str(error))
        clear_tracebacks(error)
        raise


class GrpcHandlers:
    """Implements the gRPC service. Each method takes a serialized message, and runs the same code as HTTP does."""

    def __init__(self, settings: Settings, fleet: FleetView, resources: GatewayResources) -> None:
        self._fleet = fleet
        self._auth = Auth(settings)
        self._max_message_bytes = settings.max_body_bytes
        self._resources = resources

    async def generate(self, data: bytes, context: RayServegRPCContext) -> AsyncGenerator[Any]:
        """Runs a completion or a chat, and yields a response each time that a choice has new output."""

        def prepare(frontend: Frontend, body: Json) -> Reply:
            create_reply = create_chat_reply if "messages" in body else create_completion_reply
            return create_reply(frontend, body)

        with self._tracking("Generate", context) as request_context, self._resources.open_call() as resources:
            request = await self._parse(pb.GenerateRequest, data, resources)
            call = await self._prepare_call(request, len(data), request_context, resources, to_generation_body, prepare)
            if request.request_id:
                for choice in call.reply.output_processor.choices.values():
                    choice.rids = {self._rid(request_context.tenant, request.request_id)}
            async with contextlib.aclosing(call.iter_updates()) as updates:
                async for updated_choices in updates:
                    for choice in updated_choices:
                        yield build_generate_response(choice)
                        if len(updated_choices) > 1:
                            await resources.time_slicer.wait_for_turn()

    async def embed(self, data: bytes, context: RayServegRPCContext) -> Any:
        """Returns the embeddings of the message's inputs."""
        with self._tracking("Embed", context) as request_context, self._resources.open_call() as resources:
            request = await self._parse(pb.EmbedRequest, data, resources)
            call = await self._prepare_call(
                request, len(data), request_context, resources, message_to_body, create_embeddings_reply
            )
            async for _ in call.iter_updates():
                pass
            content: Any = call.reply.build_body()
            response = pb.EmbedResponse(prompt_tokens=content["usage"]["prompt_tokens"])
            for entry in content["data"]:
                response.embeddings.add(values=entry["embedding"])
                await resources.time_slicer.wait_for_turn()
        return response

    async def abort(self, data: bytes, context: RayServegRPCContext) -> Any:
        """Aborts the caller's requests that have an id, at whichever gateway has them."""
        with _reporting_errors(context):
            tenant = self._authorize(context)
            request = parse_message(pb.AbortRequest, data)
            if not 0 < len(request.request_id) <= 1024:
                raise ApiError("give a request_id of up to 1024 characters")
            model = self._fleet.resolve_model(request.model, tenant)
            rid = self._rid(tenant, request.request_id)
            call = self._fleet.controller.abort_requests.remote(model.name, "named", rid)
            await controller_result(call, timeout_seconds=None)
        return pb.AbortResponse()

    async def health(self, context: RayServegRPCContext) -> Any:
        """Succeeds if this gateway can serve every model."""
        with _reporting_errors(context):
            await self._fleet.check_health()
        return pb.HealthResponse()

    def check_message(self, message: PendingMessage, context: RayServegRPCContext) -> Any:
        """Refuses a large message by its key or size, before the proxy sends it. Only a refusal counts as a request."""
        try:
            self._authorize(context)
            self._check_size(message.size_bytes)
        except ApiError:
            with self._tracking(message.method, context):
                raise
        return Empty()

    def _check_size(self, size_bytes: int) -> None:
        if size_bytes > self._max_message_bytes:
            raise ApiError(f"the message is larger than the limit of {self._max_message_bytes} bytes", 413)

    async def _parse(self, kind: Any, data: bytes, resources: CallResources) -> Any:
        """Returns the message, once there is memory for it and for the body that it becomes."""
        self._check_size(len(data))
        await resources.memory_reservation.grow_to(_MEMORY_PER_MESSAGE_BYTE * len(data))
        await resources.time_slicer.wait_for_turn()
        return parse_message(kind, data)

    async def _prepare_call(
        self,
        request: Any,
        size: int,
        request_context: RequestContext,
        resources: CallResources,
        to_body: Callable[[Any], Json],
        prepare: Callable[[Frontend, Json], Reply],
    ) -> InferenceCall:
        """Tokenizes a message of `size` bytes on a worker thread, and returns the call that will run it."""
        await self._fleet.wait_until_synced()
        scan = await self._resources.scan_body(getattr(request, "extra_json", "").encode())
        resources.set_timeout(scan.timeout)

        def work() -> Reply:
            body = to_body(request)
            return prepare(self._fleet.frontend_for(body, request_context.tenant), body)

        threads = self._resources.thread_pool_for(size, scan.has_images)
        reply = await resources.run_with_deadline(resources.run_in_thread(threads, work, 0))
        return InferenceCall(self._fleet, reply, request_context, resources)

    @contextlib.contextmanager
    def _tracking(self, method: str, context: RayServegRPCContext) -> Iterator[RequestContext]:
        """Authorizes a call, and reports its start and end to the request observers."""
        metadata = dict(context.invocation_metadata())
        with (
            _reporting_errors(context),
            track_request(self._fleet.observers, f"{_SERVICE}/{method}", metadata) as request_context,
        ):
            request_context.tenant = self._authorize(context)
            yield request_context
            request_context.status = 200

    def _authorize(self, context: RayServegRPCContext) -> str | None:
        key = dict(context.invocation_metadata()).get("authorization", "")
        return self._auth.authorize_client(Headers({"authorization": key}))

    def _rid(self, tenant: str | None, request_id: str) -> str:
        """Returns the id under which a request can be aborted. It is scoped, so that no other tenant can name it."""
        return f"grpc:{self._fleet.accounts[tenant or ''].scope_cache_salt(f':{request_id}')}"
