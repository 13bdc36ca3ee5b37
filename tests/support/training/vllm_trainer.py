"""The trainer's end of vLLM's stateless group, over gloo, with the broadcasts that each kind of trainer makes."""

import pickle
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
from torch import distributed as dist

from shoal.actors.weights.stateless.gloo import GlooCommunicator, StatelessGroup


def raw_bytes(tensor):
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def listing(tensors):
    """Returns the `update_info` that announces some tensors."""
    return {
        "names": list(tensors),
        "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in tensors.values()],
        "shapes": [list(tensor.shape) for tensor in tensors.values()],
    }


def one_by_one(tensors):
    return list(map(raw_bytes, tensors.values()))


def whole_tensors(tensors, buffer_bytes):
    """Returns the broadcasts of vLLM up to 0.34."""
    groups = [[]]
    for data in one_by_one(tensors):
        if sum(map(len, groups[-1])) > buffer_bytes:
            groups.append([])
        groups[-1].append(data)
    return [torch.cat(group) for group in groups]


def chunks(tensors, buffer_bytes):
    """Returns the broadcasts of vLLM from 0.35 on, for tensors that need no padding."""
    assert all(tensor.nbytes % 16 == 0 for tensor in tensors.values())
    return torch.cat(one_by_one(tensors)).split(buffer_bytes)


def prime_rl_layers(tensors):
    """Returns the broadcasts of prime-rl, with seven tensors to a layer."""
    items = list(tensors.items())
    layers = [items[start : start + 7] for start in range(0, len(items), 7)]
    broadcasts = [torch.tensor([len(layers)])]
    for layer in layers:
        by_dtype = {}
        for name, tensor in layer:
            by_dtype.setdefault(tensor.dtype, []).append((name, tensor.shape, tensor.numel()))
        pickled = pickle.dumps(by_dtype)
        broadcasts += [torch.tensor([len(pickled)]), torch.tensor(list(pickled), dtype=torch.uint8)]
        broadcasts += [torch.cat([tensors[name].flatten() for name, *_ in group]) for group in by_dtype.values()]
    return broadcasts


class StatelessTrainer:
    """Rank 0 of a group with a server. It posts each request on another thread while it does its own part."""

    def __init__(self, server):
        self._server = server
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._pool = ThreadPoolExecutor()
        self._communicator = None

    def open_store(self):
        timeout = timedelta(seconds=100)
        listener = self._listener.detach()
        return dist.TCPStore("127.0.0.1", self.port, 2, True, timeout, master_listen_fd=listener, use_libuv=False)

    def init_body(self, **fields):
        rendezvous = {"master_address": "127.0.0.1", "master_port": self.port, "rank_offset": 1, "world_size": 2}
        return {"init_info": rendezvous | fields}

    def post_in_background(self, path, body):
        return self._pool.submit(self._server.call, path, body)

    def join(self, path, body):
        reply = self.post_in_background(path, body)
        self._communicator = GlooCommunicator(StatelessGroup(0, 2, self.open_store()))
        assert reply.result().status == 200

    def broadcast(self, broadcasts):
        for data in broadcasts:
            self._communicator.broadcast(data, 0)

    def send(self, path, body, broadcasts):
        """Returns the reply to a request that announces these broadcasts."""
        reply = self.post_in_background(path, body)
        self.broadcast(broadcasts)
        return reply.result()

    def close(self):
        if self._communicator:
            self._communicator.destroy()
        self._communicator = None
        self._listener.close()
        self._pool.shutdown()
