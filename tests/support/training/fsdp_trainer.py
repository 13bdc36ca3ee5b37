"""One process of a trainer under FSDP. Run as a module, with RANK URL FOLDER RENDEZVOUS; it prints its updates."""

import dataclasses
import json
import os
import sys

import torch
import transformers
from torch import distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import shoal
from tests.support.models.adapters import make_peft_model

if __name__ == "__main__":
    rank, url, folder, rendezvous = sys.argv[1:]
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=int(rank), world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    client = shoal.Client(url)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    by_columns = {
        name: distribute_tensor(-tensor, mesh, [Shard(tensor.dim() - 1) if tensor.dim() > 1 else Replicate()])
        for name, tensor in model.state_dict().items()
    }
    fully_shard(model, mesh=mesh)
    updates = [client.update_weights(by_columns, "negated"), client.update_weights(model, "sharded", delta=True)]
    updates.append(client.update_weights(model, "again", delta=True))

    lora = make_peft_model(transformers.AutoModelForCausalLM.from_pretrained(folder))
    whole = client.update_adapter("whole", lora, group=dist.group.WORLD)
    assert client.update_adapter("sharded", fully_shard(lora, mesh=mesh)) == whole

    spoilt = torch.ones(96)
    spoilt[-1] = torch.inf  # in the second process's shard
    try:
        client.update_weights({"model.norm.weight": distribute_tensor(spoilt, mesh, [Shard(0)])})
    except shoal.ClientError as error:
        print(json.dumps([*map(dataclasses.asdict, updates), str(error)]))
    dist.destroy_process_group()
