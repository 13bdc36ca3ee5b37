"""An engine behind a socket: takes requests from gateways' links, and sends each its own outputs."""

import asyncio
import secrets
from collections import defaultdict

from shoal.actors import link
from shoal.configs.engine import EngineConfig
from shoal.engine.group import Meeting
from shoal.engine.loop import EngineLoop
from shoal.engine.request import Output

GatewayLink = link.Link[link.ToReplica, link.ToGateway]


class EngineServer:
    def __init__(self, config: EngineConfig, place: tuple[int, int] = (0, 1), meeting: Meeting | None = None) -> None:
        loop = asyncio.get_running_loop()

        def emit(outputs: list[Output]) -> None:
            loop.call_soon_threadsafe(self._deliver, outputs)

        self.engine = EngineLoop(config, place, emit, meeting)
        self._secret = secrets.token_bytes(32)
        self._links: set[GatewayLink] = set()
        self._owners: dict[str, GatewayLink] = {}
        self._listener: asyncio.Server | None = None

    async def listen(self, host: str) -> link.Address:
        self._listener = await asyncio.start_server(self._serve, host, 0)
        return link.Address(host, self._listener.sockets[0].getsockname()[1], self._secret)

    async def leave(self) -> None:
        """Hands the unfinished requests back. Each gateway hangs up when it has taken its own."""
        self._stop()
        for gateway in self._links:
            gateway.send(link.Leaving())
        while self._links:
            await asyncio.sleep(0.01)

    def crash(self) -> None:
        self._stop()
        for gateway in self._links:
            gateway.cut()

    def _stop(self) -> None:
        if self._listener:
            self._listener.close()
        self.engine.stop()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        gateway = await link.accept(reader, writer, self._secret)
        if gateway is None:
            return
        self._links.add(gateway)
        try:
            async for message in gateway:
                if isinstance(message, link.Submit):
                    requests = message.requests()
                    self._owners |= {request.id: gateway for request in requests}
                    self.engine.add(requests)
                else:
                    self._abort(message.ids)
        finally:
            gateway.cut()
            self._links.remove(gateway)
            self._abort([request_id for request_id, owner in self._owners.items() if owner is gateway])

    def _abort(self, ids: list[str]) -> None:
        self.engine.abort([request_id for request_id in ids if self._owners.pop(request_id, None)])

    def _deliver(self, outputs: list[Output]) -> None:
        theirs: defaultdict[GatewayLink, list[Output]] = defaultdict(list)
        for output in outputs:
            if owner := self._owners.get(output.id):
                theirs[owner].append(output)
                if output.finish:
                    del self._owners[output.id]
        for gateway, own in theirs.items():
            gateway.send(link.Outputs(own))
