"""The gRPC methods, which Serve's proxy calls."""

import contextlib
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Any

from ray.serve.grpc_util import RayServegRPCContext
from starlette.datastructures import Headers

from shoal.actors.gateway.auth import Auth
from shoal.actors.gateway.call import InferenceCall
from shoal.actors.gateway.fleet import FleetView
from shoal.actors.gateway.server.http import clear_tracebacks
from shoal.actors.gateway.server.resources import CallResources, GatewayResources
from shoal.actors.gateway.telemetry.context import RequestContext, track_request
from shoal.api.errors import ApiError
from shoal.api.frontend import Frontend
from shoal.api.outputs.replies import Json, Reply, create_chat_reply, create_completion_reply
from shoal.api.pooling.replies import create_embeddings_reply
from shoal.api.rpc.messages import (
    build_generate_response,
    message_to_body,
    parse_message,
    pb,
    to_generation_body,
    to_grpc_status,
)
from shoal.configs.settings import Settings

_SERVICE = next(iter(pb.DESCRIPTOR.services_by_name.values())).full_name
_DECODED_BYTES = 24  # of memory, for each byte of a message: a token id of two bytes becomes an object in two lists


@contextlib.contextmanager
def _refusals(context: RayServegRPCContext) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        context.set_code(to_grpc_status(error))
        context.set_details(str(error))
        clear_tracebacks(error)
        raise


class GrpcHandlers:
    def __init__(self, settings: Settings, fleet: FleetView, resources: GatewayResources) -> None:
        self._fleet, self._guard, self._limit = fleet, Auth(settings), settings.max_body_bytes
        self._resources = resources

    async def generate(self, data: bytes, context: RayServegRPCContext) -> AsyncGenerator[Any]:
        def prepare(frontend: Frontend, body: Json) -> Reply:
            return (create_chat_reply if "messages" in body else create_completion_reply)(frontend, body)

        with self._visiting("Generate", context) as visit, self._resources.open_call() as resources:
            request = await self._parse(pb.GenerateRequest, data, resources)
            call = await self._call(request, len(data), visit, resources, to_generation_body, prepare)
            for choice in call.reply.output_processor.choices.values() if request.request_id else ():
                choice.rids = {self._rid(visit.tenant, request.request_id)}
            async with contextlib.aclosing(call.iter_updates()) as progress:
                async for moved in progress:
                    for choice in moved:
                        yield build_generate_response(choice)
                        if len(moved) > 1:
                            await resources.time_slicer.wait_for_turn()

    async def embed(self, data: bytes, context: RayServegRPCContext) -> Any:
        with self._visiting("Embed", context) as visit, self._resources.open_call() as resources:
            request = await self._parse(pb.EmbedRequest, data, resources)
            call = await self._call(request, len(data), visit, resources, message_to_body, create_embeddings_reply)
            async for _ in call.iter_updates():
                pass
            content: Any = call.reply.build_body()
            response = pb.EmbedResponse(prompt_tokens=content["usage"]["prompt_tokens"])
            for entry in content["data"]:
                response.embeddings.add(values=entry["embedding"])
                await resources.time_slicer.wait_for_turn()
        return response

    async def abort(self, data: bytes, context: RayServegRPCContext) -> Any:
        with _refusals(context):
            tenant = self._admit(context)
            request = parse_message(pb.AbortRequest, data)
            if not 0 < len(request.request_id) <= 1024:
                raise ApiError("give a request_id of up to 1024 characters")
            model = self._fleet.resolve_model(request.model, tenant)
            await self._fleet.call_model_control(
                model, "coordinator.abort", "named", self._rid(tenant, request.request_id)
            )
        return pb.AbortResponse()

    async def health(self, context: RayServegRPCContext) -> Any:
        with _refusals(context):
            await self._fleet.check_health()
        return pb.HealthResponse()

    async def _parse(self, kind: Any, data: bytes, resources: CallResources) -> Any:
        """Returns the message, once there is memory for it and for the body that it becomes."""
        if len(data) > self._limit:
            raise ApiError(f"the message is larger than the limit of {self._limit} bytes", 413)
        await resources.memory_reservation.grow_to(_DECODED_BYTES * len(data))
        await resources.time_slicer.wait_for_turn()
        return parse_message(kind, data)

    async def _call(
        self,
        request: Any,
        size: int,
        visit: RequestContext,
        resources: CallResources,
        read: Callable[[Any], Json],
        prepare: Callable[[Frontend, Json], Reply],
    ) -> InferenceCall:
        await self._fleet.wait_until_synced()
        found = await self._resources.scan_body(getattr(request, "extra_json", "").encode())
        resources.set_timeout(found.timeout)

        def work() -> Reply:
            body = read(request)
            return prepare(self._fleet.frontend_for(body, visit.tenant), body)

        threads = self._resources.thread_pool_for(size, found.has_images)
        reply = await resources.run_with_deadline(resources.run_in_thread(threads, work, 0))
        return InferenceCall(self._fleet, reply, visit, resources)

    @contextlib.contextmanager
    def _visiting(self, method: str, context: RayServegRPCContext) -> Iterator[RequestContext]:
        metadata = dict(context.invocation_metadata())
        with _refusals(context), track_request(self._fleet.observers, f"{_SERVICE}/{method}", metadata) as visit:
            visit.tenant = self._admit(context)
            yield visit
            visit.status = 200

    def _admit(self, context: RayServegRPCContext) -> str | None:
        key = dict(context.invocation_metadata()).get("authorization", "")
        return self._guard.authorize_client(Headers({"authorization": key}))

    def _rid(self, tenant: str | None, request_id: str) -> str:
        return f"grpc:{self._fleet.accounts[tenant or ''].scope_cache_salt(f':{request_id}')}"
