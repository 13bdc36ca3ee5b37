"""Connects a gateway to one model's replicas, and passes the engines' messages to the router."""

import asyncio
import contextlib

from shoal.actors.gateway.routing.disaggregation import forward_to_decode_pool
from shoal.actors.gateway.routing.engine_client import EngineClient
from shoal.actors.gateway.routing.migration import migrate_streams
from shoal.actors.gateway.routing.router import Router
from shoal.actors.protocol import connection, engine_messages
from shoal.actors.protocol.control import Heartbeat

_RECONNECT_SECONDS = 1


class ReplicaConnections:
    """Runs one task for each replica in the routing table, which keeps a connection to each of its engines."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self._ready_replicas: dict[str, Heartbeat] = {}  # by replica id
        self._tasks: dict[str, asyncio.Task[None]] = {}  # by replica id

    def update(self, ready_replicas: dict[str, Heartbeat], dead_replicas: tuple[str, ...]) -> None:
        """Connects to newly ready replicas, and disconnects from those that the controller has declared dead.

        A replica that is in neither group keeps its connections. The controller may have just restarted, and not have
        heard from that replica yet.
        """
        self._ready_replicas = ready_replicas
        for replica_id in ready_replicas.keys() - self._tasks.keys():
            self._tasks[replica_id] = asyncio.create_task(self._stay_connected(replica_id))
        for engine in self._router.engines:
            if engine.replica_id in dead_replicas:
                engine.connection.close()

    async def _stay_connected(self, replica_id: str) -> None:
        """Connects to a replica's engines, and reconnects for as long as the replica is listed as ready."""
        try:
            while heartbeat := self._ready_replicas.get(replica_id):
                with contextlib.suppress(OSError), contextlib.ExitStack() as open_connections:
                    engines = []
                    for dp_rank in range(len(heartbeat.engines)):
                        engines.append(await _connect(heartbeat, dp_rank, open_connections))
                    await self._serve(engines)
                await asyncio.sleep(_RECONNECT_SECONDS)
        finally:
            del self._tasks[replica_id]

    async def _serve(self, engines: list[EngineClient]) -> None:
        """Lends a replica's engines to the router, until the replica has drained or any connection closes.

        A replica's engines live and die together, so one closed connection starts the failover of all.
        """
        draining = asyncio.Event()

        async def migrate_when_draining() -> None:
            await draining.wait()
            await migrate_streams(self._router, engines)

        self._router.add_engines(engines)
        jobs = [migrate_when_draining()]
        jobs += [self._read_messages(engine, engines, draining) for engine in engines]
        jobs += [forward_to_decode_pool(self._router, engine) for engine in engines if engine.is_prefill]
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            for task in tasks:
                task.cancel()
            self._router.remove_engines(engines)

    async def _read_messages(
        self, engine: EngineClient, replica_engines: list[EngineClient], draining: asyncio.Event
    ) -> None:
        """Handles one engine's messages until its connection closes."""
        async for message in engine.connection:
            engine.silent_ticks = 0
            if isinstance(message, engine_messages.EngineOutputs):
                self._router.on_outputs(engine, message)
            elif isinstance(message, engine_messages.MigrationPrepared):
                engine.on_kv_prefetched(message.ticket, message)
            elif isinstance(message, engine_messages.KVFetched):
                self._router.meter.record_kv_transfer(message.size_bytes)
            else:  # the replica has begun to drain
                for sibling in replica_engines:
                    sibling.is_draining = True
                self._router.refresh_available_engines()
                draining.set()


async def _connect(heartbeat: Heartbeat, dp_rank: int, open_connections: contextlib.ExitStack) -> EngineClient:
    """Connects to one engine, and applies its first message, which lists every page that it has cached."""
    address = heartbeat.engines[dp_rank].address
    engine_connection = open_connections.enter_context(await connection.connect(address, engine_messages.ToGateway))
    engine = EngineClient(heartbeat, dp_rank, engine_connection)
    first_message = await engine.connection.receive(connection.REPLY_TIMEOUT_SECONDS)
    assert isinstance(first_message, engine_messages.EngineOutputs)
    engine.update_state(first_message)
    return engine
