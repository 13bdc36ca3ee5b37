"""A trainer that uses `shoal.Client` over gloo, with broadcasts that block as NCCL's first one does.

Run as `python -m tests.support.training.blocking_trainer URL FOLDER`. It prints how each of its updates ended, as JSON.
"""

import json
import sys
import threading
from pathlib import Path

import safetensors.torch
import torch
from torch import distributed as dist

import shoal
from shoal.client.http_client import FleetHttpClient


class BlockingBroadcasts:
    """Makes a broadcast return only once the other side has made its own, and never if that side has gone."""

    def __init__(self):
        self.entered = 0
        self.returned = 0
        self.lose_other_side = None
        self.group_name = None
        original = dist.ProcessGroup.broadcast

        def broadcast(group, tensor, root):
            self.entered += 1
            self.group_name = group.group_name
            if self.lose_other_side:
                self.lose_other_side()
                threading.Event().wait()
            try:
                work = original(group, tensor, root)
                work.wait()
            except RuntimeError:
                threading.Event().wait()
            self.returned += 1
            return work

        dist.ProcessGroup.broadcast = broadcast


def main(url, folder):
    weights = {}
    for file in Path(folder).glob("*.safetensors"):
        weights |= safetensors.torch.load_file(file)
    broadcasts = BlockingBroadcasts()
    client = shoal.Client(url)
    seen = {}

    def update(name, tensors, **options):
        broadcasts.entered = 0
        broadcasts.returned = 0
        try:
            outcome = {"version": client.update_weights(tensors, name, transport="gloo", **options).version}
        except shoal.ClientError as error:
            outcome = {"error": str(error)}
        seen[name] = outcome | {"broadcasts": broadcasts.entered, "stuck": broadcasts.entered - broadcasts.returned}

    def destroy_group():
        FleetHttpClient(url, None, None, None).post("/destroy_weights_update_group", group_name=broadcasts.group_name)

    def after_the_group_is_destroyed():
        yield "model.norm.weight", weights["model.norm.weight"]
        destroy_group()

    update("too large", {"model.norm.weight": torch.zeros(16 << 20)})
    update("bad name", {"model.no_such.weight": torch.zeros(8)})
    update("first", weights)
    update("group gone", after_the_group_is_destroyed())
    broadcasts.lose_other_side = destroy_group
    update("member lost", weights)
    broadcasts.lose_other_side = None
    update("whole", weights, bucket_bytes=100_000)
    print(json.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
