"""The process of one rank in a check of two. It imports no transformers, so that it starts soon."""

import os
import threading
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from shoal.configs.engine import EngineConfig
from shoal.configs.layout import read_parallel_layout
from shoal.engine.distributed.parallel_state import Rendezvous
from shoal.engine.loop import EngineLoop


def run_rank(config: EngineConfig, rank: int, store: Path, secret: bytes, connection: Connection) -> None:
    """Runs the requests that arrive on the connection, and sends back each step's outputs.

    An error ends the process.
    """
    torch.set_num_threads(1)
    # NCCL refuses two ranks of one host on one GPU. Posing as separate hosts, they use loopback sockets.
    hosts = tuple(f"host-{index}" for index in range(read_parallel_layout(config).world_size))
    os.environ.update(NCCL_HOSTID=hosts[rank], NCCL_SOCKET_IFNAME="=lo", NCCL_IB_DISABLE="1", GLOO_SOCKET_IFNAME="lo")
    loop = EngineLoop(
        config, (rank, len(hosts)), connection.send, Rendezvous(rank, hosts, "127.0.0.1", str(store), secret)
    )

    def take_requests() -> None:
        while True:
            loop.add_requests(connection.recv())

    try:
        loop.started.result()
        threading.Thread(target=take_requests, daemon=True).start()
        loop.ended.result()
    except Exception:
        traceback.print_exc()
    os._exit(1)  # an orderly exit would wait for the other rank's part in a collective
