"""A gateway's links to one model's replicas."""

import asyncio
import contextlib

from shoal.actors.gateway.routing.disaggregation import forward_to_decode_pool
from shoal.actors.gateway.routing.engine_client import EngineClient
from shoal.actors.gateway.routing.migration import migrate_streams
from shoal.actors.gateway.routing.router import Router
from shoal.actors.protocol import connection, engine_messages
from shoal.actors.protocol.control import Heartbeat


class ReplicaConnections:
    def __init__(self, dispatcher: Router) -> None:
        self._dispatcher = dispatcher
        self._listed: dict[str, Heartbeat] = {}
        self._followers: dict[str, asyncio.Task[None]] = {}

    def update(self, listed: dict[str, Heartbeat], expelled: tuple[str, ...]) -> None:
        """A replica that is merely not listed keeps its link: the controller may have just restarted."""
        self._listed = listed
        for name in listed.keys() - self._followers.keys():
            self._followers[name] = asyncio.create_task(self._follow(name))
        for lane in self._dispatcher.engines:
            if lane.replica_id in expelled:
                lane.connection.close()

    async def _follow(self, name: str) -> None:
        """Keeps links to the replica for as long as it is listed."""
        try:
            while report := self._listed.get(name):
                with contextlib.suppress(OSError), contextlib.ExitStack() as links:
                    lanes = []
                    for number, info in enumerate(report.engines):
                        peer = links.enter_context(await connection.connect(info.address, engine_messages.ToGateway))
                        lanes.append(EngineClient(report, number, peer))
                        first = await lanes[-1].connection.receive(
                            connection.REPLY_TIMEOUT_SECONDS
                        )  # with all that it has cached
                        assert isinstance(first, engine_messages.EngineOutputs)
                        lanes[-1].update_state(first)
                    await self._use(lanes)
                await asyncio.sleep(1)
        finally:
            del self._followers[name]

    async def _use(self, lanes: list[EngineClient]) -> None:
        """Until the first link ends, since a replica's lanes live and die together; or until it has left."""
        leaving = asyncio.Event()

        async def leave() -> None:
            await leaving.wait()
            await migrate_streams(self._dispatcher, lanes)

        self._dispatcher.add_engines(lanes)
        tasks = [asyncio.create_task(work) for work in (leave(), *(self._read(lane, lanes, leaving) for lane in lanes))]
        tasks += [
            asyncio.create_task(forward_to_decode_pool(self._dispatcher, lane)) for lane in lanes if lane.is_prefill
        ]
        try:
            for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
                task.result()
        finally:
            for task in tasks:
                task.cancel()
            self._dispatcher.remove_engines(lanes)

    async def _read(self, lane: EngineClient, fellows: list[EngineClient], leaving: asyncio.Event) -> None:
        async for message in lane.connection:
            lane.silent_ticks = 0
            if isinstance(message, engine_messages.EngineOutputs):
                self._dispatcher.on_outputs(lane, message)
            elif isinstance(message, engine_messages.MigrationPrepared):
                lane.on_kv_prefetched(message.ticket, message)
            elif isinstance(message, engine_messages.KVFetched):
                self._dispatcher.meter.record_kv_transfer(message.size_bytes)
            else:
                for fellow in fellows:
                    fellow.is_draining = True
                self._dispatcher.refresh_available_engines()
                leaving.set()
