"""The messages that keep a replica's ranks in step. They go by sockets, so that an idle rank can sleep on one,
and so that a rank's death ends the others' wait at once."""

import contextlib
import hmac
import selectors
import socket
import struct
from collections.abc import Iterable

from shoal.kernels.peers import COLLECTIVE_SECONDS, Peers

_HEADER = struct.Struct("<qq")  # a message's length, and its place in shared memory
_SLOTS = 4
_GREETING_SECONDS = 10


def connect(peers: Peers, host: str, secret: bytes, mesh: bool) -> dict[int, socket.socket]:
    """Joins the first member to every other, or in a mesh, each to each. Gives our sockets, by member."""
    links = {}
    with socket.create_server((host, 0), family=socket.getaddrinfo(host, 0)[0][0], backlog=1024) as listener:
        listener.settimeout(COLLECTIVE_SECONDS)
        addresses = peers.gather(listener.getsockname()[:2])
        for index in range(peers.index if mesh else min(1, peers.index)):
            links[index] = socket.create_connection(tuple(addresses[index]), COLLECTIVE_SECONDS)
            links[index].sendall(secret + peers.index.to_bytes(2, "little"))
        while len(links) < (peers.size - 1 if mesh or peers.index == 0 else 1):
            caller, _ = listener.accept()
            caller.settimeout(_GREETING_SECONDS)
            with contextlib.suppress(OSError):
                if hmac.compare_digest(read(caller, len(secret)), secret):
                    links[int.from_bytes(read(caller, 2), "little")] = caller
    for link in links.values():
        link.settimeout(COLLECTIVE_SECONDS)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return links


def read(link: socket.socket, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        if not (piece := link.recv(size - len(data))):
            raise ConnectionError("the connection to another rank was lost")
        data += piece
    return bytes(data)


def wait_for_any(links: Iterable[socket.socket], seconds: float | None = None) -> bool:
    """Whether one has something to read."""
    with selectors.PollSelector() as selector:
        for link in links:
            selector.register(link, selectors.EVENT_READ)
        return bool(selector.select(seconds))


class Broadcast:
    """From a lane's leader to its other ranks. For those on its host a message is written once, to shared
    memory, and the socket carries only word of it."""

    def __init__(self, peers: Peers, host: str, secret: bytes, longest: int) -> None:
        self.links = connect(peers, host, secret, mesh=False)
        self._memory, self._longest = peers.share_memory(_SLOTS * longest), longest
        self._near = [other == peers.hosts[0] for other in peers.hosts]
        self._sent = 0

    def send(self, message: bytes) -> None:
        assert self._memory and len(message) <= self._longest
        if self._sent >= _SLOTS:  # all have taken the message whose place this one gets
            for link in self.links.values():
                read(link, 1)
        place = self._sent % _SLOTS * self._longest
        self._memory[place : place + len(message)] = message
        self._sent += 1
        for index, link in self.links.items():
            link.sendall(_HEADER.pack(len(message), place) + (b"" if self._near[index] else message))

    def receive(self) -> bytes:
        size, place = _HEADER.unpack(read(self.links[0], _HEADER.size))
        message = self._memory[place : place + size] if self._memory else read(self.links[0], size)
        self.links[0].sendall(b"\0")
        return message
