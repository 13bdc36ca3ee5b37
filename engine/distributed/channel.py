"""The messages that keep a replica's ranks in step. They go by sockets, so that an idle rank can sleep on one,
and so that a rank's death ends the others' wait at once."""

import contextlib
import hmac
import selectors
import socket
import struct
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from shoal.kernels.distributed.peers import COLLECTIVE_TIMEOUT_SECONDS, RankPeers

_HEADER = struct.Struct("<qq")  # a message's length, and its place in shared memory
_GREETING_SECONDS = 10


def listen(host: str) -> socket.socket:
    """For other ranks, on a free port of that address alone."""
    return socket.create_server((host, 0), family=socket.getaddrinfo(host, 0)[0][0], backlog=1024)


def network_interface_of(host: str) -> str | None:
    import psutil  # here, so that one rank runs without it

    return next((name for name, own in psutil.net_if_addrs().items() if any(a.address == host for a in own)), None)


def connect_ranks(peers: RankPeers, host: str, secret: bytes, mesh: bool) -> dict[int, socket.socket]:
    """Joins the first member to every other, or in a mesh, each to each. Gives our sockets, by member."""
    links = {}
    with listen(host) as listener:
        listener.settimeout(COLLECTIVE_TIMEOUT_SECONDS)
        addresses = peers.all_gather_json(listener.getsockname()[:2])
        for index in range(peers.rank_in_group if mesh else min(1, peers.rank_in_group)):
            links[index] = socket.create_connection(tuple(addresses[index]), COLLECTIVE_TIMEOUT_SECONDS)
            links[index].sendall(secret + peers.rank_in_group.to_bytes(2, "little"))
        while len(links) < (peers.world_size - 1 if mesh or peers.rank_in_group == 0 else 1):
            caller, _ = listener.accept()
            caller.settimeout(_GREETING_SECONDS)
            with contextlib.suppress(OSError):
                if hmac.compare_digest(recv_exactly(caller, len(secret)), secret):
                    links[int.from_bytes(recv_exactly(caller, 2), "little")] = caller
    for link in links.values():
        link.settimeout(COLLECTIVE_TIMEOUT_SECONDS)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return links


def recv_exactly(link: socket.socket, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        if not (piece := link.recv(size - len(data))):
            raise ConnectionError("the connection to another rank was lost")
        data += piece
    return bytes(data)


def wait_readable(links: Iterable[socket.socket], seconds: float | None = None) -> bool:
    """Whether one has something to read."""
    with selectors.PollSelector() as selector:
        for link in links:
            selector.register(link, selectors.EVENT_READ)
        return bool(selector.select(seconds))


class BroadcastChannel:
    """From a lane's leader to its other ranks. For those on its host a message is written once, to shared
    memory, and the socket carries only word of it.

    The sender does not wait for its last `depth` messages to be taken: in a pipeline, a rank may be unable
    to take one until the leader has run its own part of an earlier step.
    """

    def __init__(self, peers: RankPeers, host: str, secret: bytes, longest: int, depth: int) -> None:
        self.sockets = connect_ranks(peers, host, secret, mesh=False)
        self._memory, self._longest, self._depth = peers.share_memory(depth * longest), longest, depth
        # A whole message may not fit a socket's buffer, so each far rank has a thread that can wait for it.
        self._far = {index: ThreadPoolExecutor(1) for index in self.sockets if peers.hosts[index] != peers.hosts[0]}
        self._sent = 0

    def send(self, message: bytes) -> None:
        assert self._memory and len(message) <= self._longest
        if self._sent >= self._depth:  # all have taken the message whose place this one gets, or this raises
            for link in self.sockets.values():
                recv_exactly(link, 1)
        place = self._sent % self._depth * self._longest
        self._memory[place : place + len(message)] = message
        self._sent += 1
        header = _HEADER.pack(len(message), place)
        for index, link in self.sockets.items():
            if index in self._far:
                self._far[index].submit(link.sendall, header + message)
            else:
                link.sendall(header)

    def receive(self) -> bytes:
        size, place = _HEADER.unpack(recv_exactly(self.sockets[0], _HEADER.size))
        message = self._memory[place : place + size] if self._memory else recv_exactly(self.sockets[0], size)
        self.sockets[0].sendall(b"\0")
        return message
