"""The gRPC methods, which Serve's proxy calls."""

import contextlib
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Any

from ray.serve.grpc_util import RayServegRPCContext
from starlette.datastructures import Headers

from shoal.actors.gateway.call import Call
from shoal.actors.gateway.fleet import Fleet
from shoal.actors.gateway.guard import Guard
from shoal.actors.gateway.http import forget_frames
from shoal.actors.gateway.resources import CallResources, GatewayResources
from shoal.actors.gateway.visit import Visit, visiting
from shoal.api.errors import ApiError
from shoal.api.frontend import Frontend
from shoal.api.replies import Json, Reply, chat_reply, completion_reply
from shoal.api.rpc.messages import as_body, generation_body, generation_response, parse, pb, status_of
from shoal.api.vectors.replies import embeddings
from shoal.configs.settings import Settings

_SERVICE = next(iter(pb.DESCRIPTOR.services_by_name.values())).full_name
_DECODED_BYTES = 24  # of memory, for each byte of a message: a token id of two bytes becomes an object in two lists


@contextlib.contextmanager
def _refusals(context: RayServegRPCContext) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        context.set_code(status_of(error))
        context.set_details(str(error))
        forget_frames(error)
        raise


class Rpc:
    def __init__(self, settings: Settings, fleet: Fleet, resources: GatewayResources) -> None:
        self._fleet, self._guard, self._limit = fleet, Guard(settings), settings.max_body_bytes
        self._resources = resources

    async def generate(self, data: bytes, context: RayServegRPCContext) -> AsyncGenerator[Any]:
        def prepare(frontend: Frontend, body: Json) -> Reply:
            return (chat_reply if "messages" in body else completion_reply)(frontend, body)

        with self._visiting("Generate", context) as visit, self._resources.call() as resources:
            request = await self._parse(pb.GenerateRequest, data, resources)
            call = await self._call(request, len(data), visit, resources, generation_body, prepare)
            for choice in call.reply.job.choices.values() if request.request_id else ():
                choice.rids = {self._rid(visit.tenant, request.request_id)}
            async with contextlib.aclosing(call.progress()) as progress:
                async for moved in progress:
                    for choice in moved:
                        yield generation_response(choice)
                        if len(moved) > 1:
                            await resources.turns.take()

    async def embed(self, data: bytes, context: RayServegRPCContext) -> Any:
        with self._visiting("Embed", context) as visit, self._resources.call() as resources:
            request = await self._parse(pb.EmbedRequest, data, resources)
            call = await self._call(request, len(data), visit, resources, as_body, embeddings)
            async for _ in call.progress():
                pass
            content: Any = call.reply.content()
            response = pb.EmbedResponse(prompt_tokens=content["usage"]["prompt_tokens"])
            for entry in content["data"]:
                response.embeddings.add(values=entry["embedding"])
                await resources.turns.take()
        return response

    async def abort(self, data: bytes, context: RayServegRPCContext) -> Any:
        with _refusals(context):
            tenant = self._admit(context)
            request = parse(pb.AbortRequest, data)
            if not 0 < len(request.request_id) <= 1024:
                raise ApiError("give a request_id of up to 1024 characters")
            model = self._fleet.serving(request.model, tenant)
            await self._fleet.ask_desk(model, "conductor.abort", "named", self._rid(tenant, request.request_id))
        return pb.AbortResponse()

    async def health(self, context: RayServegRPCContext) -> Any:
        with _refusals(context):
            await self._fleet.check_health()
        return pb.HealthResponse()

    async def _parse(self, kind: Any, data: bytes, resources: CallResources) -> Any:
        """Returns the message, once there is memory for it and for the body that it becomes."""
        if len(data) > self._limit:
            raise ApiError(f"the message is larger than the limit of {self._limit} bytes", 413)
        await resources.memory.grow_to(_DECODED_BYTES * len(data))
        await resources.turns.take()
        return parse(kind, data)

    async def _call(
        self,
        request: Any,
        size: int,
        visit: Visit,
        resources: CallResources,
        read: Callable[[Any], Json],
        prepare: Callable[[Frontend, Json], Reply],
    ) -> Call:
        await self._fleet.catch_up()
        found = await self._resources.survey(getattr(request, "extra_json", "").encode())
        resources.set_timeout(found.timeout)

        def work() -> Reply:
            body = read(request)
            return prepare(self._fleet.frontend_for(body, visit.tenant), body)

        threads = self._resources.threads_for(size, found.has_images)
        reply = await resources.in_time(resources.prepare_in(threads, work, 0))
        return Call(self._fleet, reply, visit, resources)

    @contextlib.contextmanager
    def _visiting(self, method: str, context: RayServegRPCContext) -> Iterator[Visit]:
        metadata = dict(context.invocation_metadata())
        with _refusals(context), visiting(self._fleet.witnesses, f"{_SERVICE}/{method}", metadata) as visit:
            visit.tenant = self._admit(context)
            yield visit
            visit.status = 200

    def _admit(self, context: RayServegRPCContext) -> str | None:
        key = dict(context.invocation_metadata()).get("authorization", "")
        return self._guard.admit_client(Headers({"authorization": key}))

    def _rid(self, tenant: str | None, request_id: str) -> str:
        return f"grpc:{self._fleet.accounts[tenant or ''].salt(f':{request_id}')}"
