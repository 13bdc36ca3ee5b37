"""Large gRPC messages in Serve's gRPC server, with the gateway's handlers in the same process."""

import asyncio
import contextlib
from types import SimpleNamespace
from unittest.mock import Mock

import grpc
import pytest
from ray.serve._private.grpc_util import gRPCGenericServer

from shoal.actors.gateway.routes.grpc import GrpcHandlers
from shoal.api.errors import ApiError
from shoal.api.rpc import messages
from shoal.configs.settings import build_settings

KEY = [("authorization", "Bearer secret")]
LIMIT = 2 << 20


@contextlib.asynccontextmanager
async def proxy(delivered, recorded):
    """Yields a channel. The size of each message that reaches the gateway is appended to `delivered`."""
    settings = build_settings({}, {"model": "m", "api_key": "secret", "max_body_bytes": LIMIT})
    fleet = SimpleNamespace(observers=[SimpleNamespace(on_request_end=recorded.append)])
    gateway = GrpcHandlers(settings, fleet, None)

    async def check(request, context):
        with contextlib.suppress(ApiError):
            gateway.check_message(request, context)
            context.set_code(grpc.StatusCode.OK)

    async def embed(request, context):
        delivered.append(len(request))
        return b""

    async def generate(request, context):
        yield await embed(request, context)

    def make_handler(service_method, streaming_type):
        return {"CheckMessage": check, "Generate": generate}.get(service_method.rpartition("/")[2], embed)

    server = gRPCGenericServer(make_handler)
    messages.add_to_server(Mock(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
            yield channel
    finally:
        await server.stop(None)


async def send(channel, method, size, metadata):
    """Returns the call's status. The deadline only keeps a stalled call from hanging the test."""
    make = channel.unary_stream if method == "Generate" else channel.unary_unary
    return await make(f"/shoal.v1.Shoal/{method}")(bytes(size), metadata=metadata, timeout=60).code()


@pytest.mark.parametrize("method", ["Generate", "Embed", "Abort", "Health"])
def test_a_refused_message_is_not_delivered_and_delays_no_other(method, monkeypatch):
    monkeypatch.setattr(messages, "_PACED_BYTES_PER_SECOND", 1)  # so a paced message holds the next back for weeks
    delivered = []
    recorded = []

    async def run():
        async with proxy(delivered, recorded) as channel:
            assert await send(channel, method, LIMIT, []) == grpc.StatusCode.UNAUTHENTICATED
            assert await send(channel, method, LIMIT + 1, KEY) == grpc.StatusCode.RESOURCE_EXHAUSTED
            assert await send(channel, "Embed", LIMIT, KEY) == grpc.StatusCode.OK
            assert await send(channel, "Embed", 1, KEY) == grpc.StatusCode.OK
            assert await send(channel, "CheckMessage", 1, KEY) == grpc.StatusCode.UNIMPLEMENTED

    asyncio.run(run())
    assert delivered == [LIMIT, 1]
    route = f"shoal.v1.Shoal/{method}"
    assert [(context.route, context.status) for context in recorded] == [(route, 401), (route, 413)]
