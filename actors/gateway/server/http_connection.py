"""Closes the HTTP connections of clients that stall while sending a request or reading a reply."""

import asyncio
import contextlib
import fcntl
import struct
import termios
from typing import Any, Literal

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 1 << 20  # the request line and the headers together
MIN_BODY_BYTES_PER_SECOND = 8 << 10  # a body that arrives more slowly eventually times out

_CHECKS_PER_TIMEOUT = 8  # checks per `client_timeout`


class HttpConnection(HttpToolsProtocol):
    """A uvicorn connection that gives its client `client_timeout` seconds to make progress.

    Progress is sending a request's head, sending more of its body, or reading more of the reply. Time in which the
    gateway is not reading, or has nothing to send, does not count. Time is counted in periodic checks, so that a stall
    of the gateway blames no client. The public methods override uvicorn's callbacks.
    """

    def __init__(self, *arguments: Any, client_timeout: float, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._timeout = client_timeout
        self._awaited: Literal["head", "body", "nothing"] = "head"
        self._seconds_left = client_timeout  # time left to send what is awaited
        self._head_bytes = 0
        self._unsent_bytes = 0  # reply bytes that were unsent at the last check
        self._unread_seconds = 0.0  # time since the client last read any of the reply
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._check_later()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._timer:
            self._timer.cancel()
        self._unset_keepalive_if_required()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._awaited == "nothing":
            self._expect("head")
        if self._awaited == "head":
            self._head_bytes += len(data)
        super().data_received(data)
        if self._awaited == "head" and self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"the request's headers are larger than the limit of {MAX_HEAD_BYTES} bytes")

    def on_message_begin(self) -> None:
        if self._awaited == "nothing":
            self._expect("head")
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._expect("body")
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._seconds_left = min(self._timeout, self._seconds_left + len(body) / MIN_BODY_BYTES_PER_SECOND)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._expect("nothing")
        super().on_message_complete()
        if self.cycle.response_complete and not self.timeout_keep_alive_task:  # it was answered before its body's end
            self.timeout_keep_alive_task = self.loop.call_later(
                self.timeout_keep_alive, self.timeout_keep_alive_handler
            )

    def resume_writing(self) -> None:
        self._unread_seconds = 0.0
        super().resume_writing()

    def _expect(self, awaited: Literal["head", "body", "nothing"]) -> None:
        """Restarts the timeout for the next part of a request."""
        self._awaited = awaited
        self._seconds_left = self._timeout
        self._head_bytes = 0

    def _check_later(self) -> None:
        self._timer = self.loop.call_later(self._timeout / _CHECKS_PER_TIMEOUT, self._check)

    def _check(self) -> None:
        """Counts one interval against the client, and closes the connection if its time has run out."""
        elapsed = self._timeout / _CHECKS_PER_TIMEOUT
        if self._is_clients_turn():
            self._seconds_left -= elapsed
        unsent = self._count_unsent()
        self._unread_seconds = self._unread_seconds + elapsed if 0 < self._unsent_bytes <= unsent else 0.0
        self._unsent_bytes = unsent
        if self._seconds_left < 0 or self._unread_seconds >= self._timeout:
            self.transport.abort()
        else:
            self._check_later()

    def _is_clients_turn(self) -> bool:
        """Returns whether the gateway is waiting for the client to send something."""
        if self._awaited == "nothing" or self.flow.read_paused:
            return False
        answering = self.cycle is not None and not self.cycle.response_complete
        if self._awaited == "head":
            return not answering
        return not (answering and self.cycle.waiting_for_100_continue)

    def _count_unsent(self) -> int:
        """Returns the reply bytes that the client has not received, or 0 unless the socket is full.

        The kernel's buffer counts too, because the kernel accepts more only after much of it has drained.
        """
        unsent = self.transport.get_write_buffer_size()
        if unsent:
            with contextlib.suppress(OSError, ValueError):
                descriptor = self.transport.get_extra_info("socket").fileno()
                unsent += struct.unpack("i", fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)))[0]
        return unsent
