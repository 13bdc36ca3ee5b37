"""The gateway's HTTP server: uvicorn's, with a faster way of accepting connections."""

import asyncio
import math
import socket

import uvicorn
from starlette.types import ASGIApp

from shoal.actors.gateway.connection import Connection
from shoal.configs.settings import Settings
from shoal.engine.tasks import Tasks

_KEEP_ALIVE_SECONDS = 75  # longer than clients and load balancers keep an idle connection
_ACCEPTED_AT_ONCE = 128
_RETRY_SECONDS = 0.1  # when the process is out of file descriptors


class HttpServer(uvicorn.Server):
    """uvloop accepts one connection in each turn of the loop. On a busy gateway, a burst of thousands would then keep
    every new connection, /health's too, waiting for many seconds. So this accepts them itself."""

    def __init__(self, app: ASGIApp, listener: socket.socket, settings: Settings) -> None:
        config = uvicorn.Config(
            app,
            http="httptools",
            ws="none",
            lifespan="off",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=math.ceil(settings.shutdown_timeout) + 1,  # the gateway cuts its calls first
        )
        super().__init__(config)
        self._listener = listener
        self._client_timeout = settings.client_timeout
        self._opening = Tasks()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        self._listener.setblocking(False)
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # its connections inherit this
        self._listen()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().remove_reader(self._listener.fileno())
        self._listener.close()
        await super().shutdown([])

    def _listen(self) -> None:
        if not self.should_exit:
            asyncio.get_running_loop().add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        loop = asyncio.get_running_loop()
        for _ in range(_ACCEPTED_AT_ONCE):
            try:
                client, _address = self._listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError:
                loop.remove_reader(self._listener.fileno())
                loop.call_later(_RETRY_SECONDS, self._listen)
                return
            self._opening.start(self._open(client))

    async def _open(self, client: socket.socket) -> None:
        try:
            await asyncio.get_running_loop().connect_accepted_socket(self._new_connection, client)
        except OSError:  # the client has gone already
            client.close()

    def _new_connection(self) -> Connection:
        return Connection(self.config, self.server_state, {}, client_timeout=self._client_timeout)
