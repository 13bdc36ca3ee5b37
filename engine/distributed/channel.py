"""Carries the messages that keep a replica's ranks in step.

They go by sockets, so that an idle rank can sleep on one, and so that a rank's death ends the others' wait at once.
"""

import contextlib
import hmac
import selectors
import socket
import struct
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from shoal.kernels.distributed.peers import COLLECTIVE_TIMEOUT_SECONDS, RankPeers

_HEADER = struct.Struct("<qq")  # a message's length, and its offset in shared memory
_HANDSHAKE_SECONDS = 10


def listen(host: str) -> socket.socket:
    """Returns a socket on which other ranks can connect, on a free port of that address alone."""
    return socket.create_server((host, 0), family=socket.getaddrinfo(host, 0)[0][0], backlog=1024)


def network_interface_of(host: str) -> str | None:
    """Returns the name of the network interface that has this address, if there is one."""
    import psutil  # imported here, so that a single rank runs without it

    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address == host for entry in addresses):
            return name
    return None


def connect_ranks(peers: RankPeers, host: str, secret: bytes, mesh: bool) -> dict[int, socket.socket]:
    """Connects the group's first rank to every other, or with `mesh` each to each. Returns this rank's sockets.

    They are keyed by the peer's rank in the group. A caller that does not begin with `secret` is ignored.
    """
    connections = {}
    with listen(host) as listener:
        listener.settimeout(COLLECTIVE_TIMEOUT_SECONDS)
        addresses = peers.all_gather_json(listener.getsockname()[:2])
        for index in range(peers.rank_in_group if mesh else min(1, peers.rank_in_group)):
            connections[index] = socket.create_connection(tuple(addresses[index]), COLLECTIVE_TIMEOUT_SECONDS)
            connections[index].sendall(secret + peers.rank_in_group.to_bytes(2, "little"))
        while len(connections) < (peers.world_size - 1 if mesh or peers.rank_in_group == 0 else 1):
            caller, _ = listener.accept()
            caller.settimeout(_HANDSHAKE_SECONDS)
            with contextlib.suppress(OSError):
                if hmac.compare_digest(recv_exactly(caller, len(secret)), secret):
                    connections[int.from_bytes(recv_exactly(caller, 2), "little")] = caller
    for connection in connections.values():
        connection.settimeout(COLLECTIVE_TIMEOUT_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connections


def recv_exactly(connection: socket.socket, size: int) -> bytes:
    """Returns the next `size` bytes, or raises ConnectionError if the peer hangs up first."""
    data = bytearray()
    while len(data) < size:
        received = connection.recv(size - len(data))
        if not received:
            raise ConnectionError("the connection to another rank was lost")
        data += received
    return bytes(data)


def wait_readable(connections: Iterable[socket.socket], seconds: float | None = None) -> bool:
    """Waits up to `seconds`, or for ever with None, and returns whether a socket has something to read."""
    with selectors.PollSelector() as selector:
        for connection in connections:
            selector.register(connection, selectors.EVENT_READ)
        return bool(selector.select(seconds))


class BroadcastChannel:
    """Sends messages from an engine's leader to its other ranks.

    For ranks on the leader's host, a message is written once to shared memory, and the socket carries only its header.
    The sender does not wait for its last `depth` messages to be received: in a pipeline, a rank may be unable to
    receive one until the leader has run its own part of an earlier step.
    """

    def __init__(self, peers: RankPeers, host: str, secret: bytes, max_message_bytes: int, depth: int) -> None:
        self.sockets = connect_ranks(peers, host, secret, mesh=False)
        self._memory = peers.share_memory(depth * max_message_bytes)
        self._max_message_bytes = max_message_bytes
        self._depth = depth
        # A whole message may not fit a socket's buffer, so each remote rank has a thread that can wait for it.
        self._remote_senders = {
            index: ThreadPoolExecutor(1) for index in self.sockets if peers.hosts[index] != peers.hosts[0]
        }
        self._num_sent = 0

    def send(self, message: bytes) -> None:
        """Sends a message from the leader. It blocks while `depth` earlier ones are unacknowledged."""
        assert self._memory and len(message) <= self._max_message_bytes
        if self._num_sent >= self._depth:  # wait until all have read the message that this one overwrites
            for connection in self.sockets.values():
                recv_exactly(connection, 1)
        offset = self._num_sent % self._depth * self._max_message_bytes
        self._memory[offset : offset + len(message)] = message
        self._num_sent += 1
        header = _HEADER.pack(len(message), offset)
        for index, connection in self.sockets.items():
            if index in self._remote_senders:
                self._remote_senders[index].submit(connection.sendall, header + message)
            else:
                connection.sendall(header)

    def receive(self) -> bytes:
        """Waits for the leader's next message, and acknowledges it."""
        size, offset = _HEADER.unpack(recv_exactly(self.sockets[0], _HEADER.size))
        message = self._memory[offset : offset + size] if self._memory else recv_exactly(self.sockets[0], size)
        self.sockets[0].sendall(b"\0")
        return message
