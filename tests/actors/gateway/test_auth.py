import asyncio
import socket

import pytest
from starlette.datastructures import Headers

from shoal.actors.gateway.auth import Auth
from shoal.actors.protocol import connection, engine_messages
from shoal.actors.replica.engine_server import EngineServer
from shoal.api.errors import ApiError
from shoal.configs.engine import EngineConfig
from shoal.configs.settings import build_settings

GUARDED = ["/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize", "/admin/scale"]
GUARDED += ["/admin/configure", "/admin/drain", "/admin/undrain"]


@pytest.mark.parametrize("authorization", ["", "Bearer", "Bearer wrong", "Basic secret", "Bearer sécret"])
def test_every_route_but_health_and_metrics_needs_the_key(shared_server, authorization):
    def status(path, body=None):
        return shared_server.call(path, body, {"Authorization": authorization}).status

    assert [status(path, {}) for path in GUARDED] == [401] * len(GUARDED)
    assert [status(path) for path in ("/v1/models", "/v1/models/tiny", "/admin/status")] == [401] * 3
    assert [status(path) for path in ("/health", "/metrics")] == [200] * 2


@pytest.mark.parametrize("headers", [{"Origin": "http://pages.example"}, {"Host": "rebound.example"}], ids=str)
def test_a_foreign_page_cannot_use_control_routes(shared_server, headers):
    assert shared_server.call("/admin/status", headers=headers).status == 403
    assert shared_server.call("/admin/scale", {"model": "tiny", "replicas": 1}, headers).status == 403


OPEN = {"host": "0.0.0.0"}
KEYS = {"api_key": "user", "admin_key": "root"}


@pytest.mark.parametrize(
    ("settings", "headers", "status"),
    [
        ({}, {}, 200),
        ({"host": "::1"}, {"host": "[::1]:8000"}, 200),
        ({}, {"origin": "http://localhost:8000", "sec-fetch-site": "same-origin"}, 200),
        ({}, {"origin": "http://localhost:3000"}, 403),
        ({}, {"origin": "null"}, 403),
        ({}, {"sec-fetch-site": "cross-site"}, 403),
        ({}, {"host": "localhost.rebound.example", "origin": "http://localhost.rebound.example"}, 403),
        ({}, {"host": "192.0.2.1"}, 403),
        ({}, {"host": "[broken"}, 403),
        (OPEN, {}, 403),
        (OPEN | {"api_key": "user"}, {"authorization": "Bearer user"}, 403),
        (OPEN | {"trust_network": True}, {"host": "192.0.2.1:8000"}, 200),
        (OPEN | {"trust_network": True}, {"host": socket.gethostname()}, 200),
        (OPEN | {"trust_network": True}, {"host": "rebound.example"}, 403),
        (KEYS, {}, 401),
        (KEYS, {"authorization": "Bearer user"}, 401),
        (OPEN | KEYS, {"authorization": "bearer root", "host": "fleet.example"}, 200),
    ],
    ids=str,
)
def test_who_may_use_control_routes(settings, headers, status):
    auth = Auth(build_settings({}, {"model": "m"} | settings))
    try:
        auth.authorize_operator(Headers({"host": "localhost:8000"} | headers))
    except ApiError as error:
        assert error.status == status
    else:
        assert status == 200


def test_a_replica_answers_only_a_link_that_knows_its_secret(tiny_folder):
    async def first_message(address):
        with await connection.connect(address, engine_messages.ToGateway) as peer:
            return await anext(aiter(peer), None)

    async def main():
        server = EngineServer(EngineConfig(model=str(tiny_folder)))
        address = (await server.listen("127.0.0.1"))[0].address
        assert await first_message(connection.Address(address.host, address.port, bytes(32))) is None
        assert isinstance(await first_message(address), engine_messages.EngineOutputs)
        server.stop()

    asyncio.run(main())
