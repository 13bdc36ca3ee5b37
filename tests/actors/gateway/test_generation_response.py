"""A streamed call from the gateway's application down to an engine, with a client that the test controls."""

import asyncio
import json

import pytest

from shoal.actors.gateway.app import build_app
from shoal.actors.gateway.fleet import FleetView
from shoal.api.errors import ApiError
from shoal.configs.settings import Settings, build_model_settings
from shoal.models.config import read_model_config
from tests.support.harness.local_fleet import STEP_DELAY_SECONDS, LocalFleet, async_test, wait_until


class Client:
    """Sends one completion. The server's `send` takes its first event. Then it blocks while `reading` is clear, as it
    does on a full socket."""

    def __init__(self, site, max_tokens, beside=None):
        model = build_model_settings(site.values)
        settings = Settings(models=(model,))
        self.fleet = fleet = beside.fleet if beside else FleetView(settings, {model: read_model_config(model)}, None)
        fleet.models[model.name].replica_connections.update(site.listed, ())
        self.router = fleet.models[model.name].router
        self.reading = asyncio.Event()
        self.messages = []
        self.incoming = asyncio.Queue()
        body = {"prompt": [1, 2, 3], "max_tokens": max_tokens, "ignore_eos": True}
        body |= {"stream": True, "return_token_ids": True}
        self.incoming.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
        self.scope = {"type": "http", "method": "POST", "path": "/v1/completions", "headers": []}
        self.served = asyncio.create_task(build_app(settings, fleet, None)(self.scope, self.incoming.get, self._send))

    async def _send(self, message):
        self.messages.append(message)
        if message.get("more_body") and len(self.messages) > 2:
            await self.reading.wait()

    def chunks(self):
        *events, done, _ = b"".join(message["body"] for message in self.messages[1:]).split(b"\n\n")
        assert done == b"data: [DONE]"
        return [json.loads(event.removeprefix(b"data: ")) for event in events]


@async_test
async def test_a_client_that_stops_reading_gets_the_rest_in_one_event(tiny_folder):
    async with LocalFleet(tiny_folder) as site:
        await site.add("a")
        site.pace = STEP_DELAY_SECONDS
        client = Client(site, max_tokens=50)
        await wait_until(lambda: client.messages and not client.router.streams())
        assert len(client.messages) == 3  # the headers, the first event, and the one that is stuck
        client.reading.set()
        await client.served
        first, stuck, rest = (chunk["choices"][0] for chunk in client.chunks())
        assert len(first["token_ids"] + stuck["token_ids"] + rest["token_ids"]) == 50
        assert rest["finish_reason"] == "length"
        assert b"x-request-id" in dict(client.messages[0]["headers"])
        assert client._send not in client.scope.values()  # that would be a cycle, left for the garbage collector


@async_test
async def test_a_call_that_fails_sends_the_tokens_that_it_has_before_its_error(tiny_folder):
    async with LocalFleet(tiny_folder) as site:
        await site.add("a")
        site.pace = STEP_DELAY_SECONDS
        client = Client(site, max_tokens=900)
        await wait_until(lambda: len(client.messages) == 3 and client.router.streams()[0].pending_outputs)
        (stream,) = client.router.streams()
        (request,) = stream.unfinished.values()
        client.router.fail(stream, ApiError("cut off", 503))
        client.reading.set()
        await client.served
        *chunks, last = client.chunks()
        assert [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]] == request.output
        assert last["error"]["message"] == "cut off"


@async_test
async def test_a_client_that_leaves_while_its_socket_is_full_frees_its_pages(tiny_folder):
    async with LocalFleet(tiny_folder) as site:
        await site.add("a")
        site.pace = STEP_DELAY_SECONDS
        client = Client(site, max_tokens=900)
        await wait_until(lambda: len(client.messages) == 3)
        (stream,) = client.router.streams()
        client.incoming.put_nowait({"type": "http.disconnect"})
        await client.served
        assert stream.attempts[-1].outcome == "aborted"
        await site.idle()


class Broken(Client):
    async def _send(self, message):
        self.messages.append(message)
        if len(self.messages) == 4:
            raise BrokenPipeError


@async_test
async def test_a_write_that_fails_or_blocks_leaves_the_other_calls_of_its_step_alone(tiny_folder):
    async with LocalFleet(tiny_folder) as site:
        await site.add("a")
        site.pace = STEP_DELAY_SECONDS
        stuck = Client(site, max_tokens=900)
        broken = Broken(site, max_tokens=900, beside=stuck)
        well = Client(site, max_tokens=30, beside=stuck)
        well.reading.set()
        with pytest.raises(BrokenPipeError):
            await broken.served
        await well.served
        assert sum(len(chunk["choices"][0]["token_ids"]) for chunk in well.chunks()) == 30
        assert len(stuck.messages) == 3 and len(stuck.router.streams()) == 1
        stuck.incoming.put_nowait({"type": "http.disconnect"})
        await stuck.served
        await site.idle()
