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
_HEALTH_REQUEST_PREFIX = b"GET /health "
_RETRY_SECONDS = 0.1  # the pause in accepting when the process is out of file descriptors


class HttpServer(uvicorn.Server):
    """A uvicorn server that accepts connections itself, so that a burst of them does not delay `/health`.

    uvloop accepts one connection in each iteration of the event loop. On a busy gateway, a burst of thousands would
    keep every new connection waiting for many seconds. So this server accepts them in bulk, and opens a few in each
    iteration: the oldest, and those that ask for `/health`.
    """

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
        self._unpeeked = select.epoll()  # accepted sockets whose first bytes have not been peeked at
        self._opening = BackgroundTasks()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """Starts uvicorn without sockets of its own, and begins to accept from the listener."""
        await super().startup([])
        self._listener.setblocking(False)
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # its connections inherit this
        self._listen()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Stops accepting, closes the sockets that were never opened, and shuts uvicorn down."""
        asyncio.get_running_loop().remove_reader(self._listener.fileno())
        self._listener.close()
        while self._accepted:
            self._accepted.popitem()[1].close()
        await super().shutdown([])
        self._unpeeked.close()

    def _listen(self) -> None:
        if not self.should_exit:
            asyncio.get_running_loop().add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        """Accepts a batch of waiting connections, and schedules them to be opened."""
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
                loop.call_soon(self._open_batch)
            self._accepted[client.fileno()] = client
            self._unpeeked.register(client, select.EPOLLIN | select.EPOLLONESHOT)

    def _open_batch(self) -> None:
        """Opens the oldest accepted connections and any health checks, and reschedules itself if more remain."""
        chosen = dict.fromkeys(itertools.islice(self._accepted, _OPENED_AT_ONCE))
        if len(self._accepted) > _OPENED_AT_ONCE:
            for descriptor, _ in self._unpeeked.poll(0, _ACCEPTED_AT_ONCE):
                if _asks_for_health(self._accepted[descriptor]):
                    chosen[descriptor] = None
        for descriptor in chosen:
            self._unpeeked.unregister(descriptor)
            self._opening.start(self._open(self._accepted.pop(descriptor)))
        if self._accepted:
            asyncio.get_running_loop().call_soon(self._open_batch)

    async def _open(self, client: socket.socket) -> None:
        try:
            await asyncio.get_running_loop().connect_accepted_socket(self._new_connection, client)
        except OSError:  # the client has gone already
            client.close()

    def _new_connection(self) -> HttpConnection:
        return HttpConnection(self.config, self.server_state, {}, client_timeout=self._client_timeout)


def _asks_for_health(client: socket.socket) -> bool:
    with contextlib.suppress(OSError):
        return client.recv(len(_HEALTH_REQUEST_PREFIX), socket.MSG_PEEK | socket.MSG_DONTWAIT) == _HEALTH_REQUEST_PREFIX
    return False
