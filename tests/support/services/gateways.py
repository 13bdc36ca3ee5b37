"""Finding a fleet's processes, and calling one of several gateways that share a port."""

import contextlib
import http.client
import json

import psutil

from tests.support.services.server import HttpTestReply, wait_for


def find_processes(root, *words):
    """Returns the living descendants of a process whose titles have all those words."""
    found = []
    for process in root.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            title = " ".join(process.cmdline())
            if all(word in title for word in words):
                found.append(process)
    return found


def gateway_processes(root):
    return find_processes(root, "ray::ServeReplica", ":Gateway")


def has_ended(process):
    """Returns whether all of a process's threads have ended, which closes its sockets. It may not have been reaped."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    except psutil.NoSuchProcess:
        return True


@contextlib.contextmanager
def frozen(*processes):
    """Suspends processes for the duration of the block."""
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()


class PinnedGatewayConnection:
    """A connection that is kept alive, and so stays with one gateway."""

    def __init__(self, server, gateway):
        self._key = server.key
        self._connection = wait_for(lambda: self._connect(server, gateway))

    def send(self, path, body=None):
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
        self._connection.request(method, path, data, headers)

    def reply(self):
        reply = self._connection.getresponse()
        return HttpTestReply(reply.status, reply.headers, reply.read())

    def call(self, path, body=None):
        self.send(path, body)
        return self.reply()

    def fileno(self):
        return self._connection.sock.fileno()

    def close(self):
        self._connection.close()

    @staticmethod
    def _connect(server, gateway):
        connection = http.client.HTTPConnection(server.host, server.port, timeout=200)
        connection.request("GET", "/health")
        connection.getresponse().read()
        client_port = connection.sock.getsockname()[1]
        if any(
            socket_info.raddr and socket_info.raddr.port == client_port for socket_info in gateway.net_connections()
        ):
            return connection
        connection.close()
        return None
