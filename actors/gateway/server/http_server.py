"""The gateway's HTTP server: uvicorn's, with a faster way of accepting connections."""

import asyncio
import contextlib
import itertools
import math
import select
import socket

import uvicorn
from starlette.types import ASGIApp

from shoal.actors.gateway.server.http_connection import HttpConnection
from shoal.configs.settings import Settings
from shoal.engine.background_tasks import BackgroundTasks

_KEEP_ALIVE_SECONDS = 75  # longer than clients and load balancers keep an idle connection
_ACCEPTED_AT_ONCE = 1024
_OPENED_AT_ONCE = 32  # opening a connection costs ten times what accepting it does
_HEALTH = b"GET /health "
_RETRY_SECONDS = 0.1  # when the process is out of file descriptors


class HttpServer(uvicorn.Server):
    """uvloop accepts one connection in each turn of the loop. On a busy gateway, a burst of thousands would then keep
    every new connection, /health's too, waiting for many seconds. So this accepts them itself, and opens a few
    in each turn: those that ask for /health, and the oldest."""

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
        self._accepted: dict[int, socket.socket] = {}  # by descriptor, oldest first; they are not open yet
        self._unseen = select.epoll()  # those of them whose first bytes have not been looked at
        self._opening = BackgroundTasks()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        self._listener.setblocking(False)
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # its connections inherit this
        self._listen()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().remove_reader(self._listener.fileno())
        self._listener.close()
        while self._accepted:
            self._accepted.popitem()[1].close()
        await super().shutdown([])
        self._unseen.close()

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
            if not self._accepted:
                loop.call_soon(self._open_some)
            self._accepted[client.fileno()] = client
            self._unseen.register(client, select.EPOLLIN | select.EPOLLONESHOT)

    def _open_some(self) -> None:
        chosen = dict.fromkeys(itertools.islice(self._accepted, _OPENED_AT_ONCE))
        if len(self._accepted) > _OPENED_AT_ONCE:
            for descriptor, _ in self._unseen.poll(0, _ACCEPTED_AT_ONCE):
                if _asks_for_health(self._accepted[descriptor]):
                    chosen[descriptor] = None
        for descriptor in chosen:
            self._unseen.unregister(descriptor)
            self._opening.start(self._open(self._accepted.pop(descriptor)))
        if self._accepted:
            asyncio.get_running_loop().call_soon(self._open_some)

    async def _open(self, client: socket.socket) -> None:
        try:
            await asyncio.get_running_loop().connect_accepted_socket(self._new_connection, client)
        except OSError:  # the client has gone already
            client.close()

    def _new_connection(self) -> HttpConnection:
        return HttpConnection(self.config, self.server_state, {}, client_timeout=self._client_timeout)


def _asks_for_health(client: socket.socket) -> bool:
    with contextlib.suppress(OSError):
        return client.recv(len(_HEALTH), socket.MSG_PEEK | socket.MSG_DONTWAIT) == _HEALTH
    return False
