"""Trainers that know only torch and HTTP, and make the calls that slime and AReaL make, in their order.

Run as `trainers.py STYLE URL FILE [FATE]`. The file has the weights, from `torch.save`. With a FATE, the trainer "dies"
or "diverges" after its first bucket. It prints what it saw, as JSON.
"""

import json
import math
import os
import socket
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
from torch import distributed as dist
from torch.distributed import distributed_c10d

POOL = ThreadPoolExecutor()


def call(path, body=None):
    data = None if body is None else json.dumps(body).encode()
    try:
        with urllib.request.urlopen(urllib.request.Request(URL + path, data)) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        return {"status": error.code, "message": json.load(error)["error"]["message"]}


def must(path, body=None):
    reply = call(path, body)
    assert reply.get("success", "message" not in reply), (path, reply)
    return reply


def connect(name, receivers, port_as=int):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    group_fields = {
        "master_address": "127.0.0.1",
        "master_port": port_as(port),
        "rank_offset": 1,
        "world_size": 1 + receivers,
    }
    joining = POOL.submit(must, "/init_weights_update_group", group_fields | {"group_name": name, "backend": "gloo"})
    timeout = timedelta(seconds=100)
    store, *_ = next(dist.rendezvous(f"tcp://127.0.0.1:{port}", 0, 1 + receivers, timeout=timeout))
    prefixed = dist.PrefixStore(name, store)
    group, _ = distributed_c10d._new_process_group_helper(
        1 + receivers, 0, [], dist.Backend("gloo"), prefixed, group_name=name, timeout=timeout
    )
    distributed_c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(1 + receivers)}
    joining.result()
    return group


def send(group, name, weights, **fields):
    """Broadcasts buckets of seven tensors. Returns each one's success, and the version served after it."""
    items, seen = list(weights.items()), []
    for start in range(0, len(items), 7):
        names, tensors = zip(*items[start : start + 7], strict=True)
        if start and FATE == "dies":
            os._exit(0)
        if start == 7 and FATE == "diverges":
            tensors[0].detach().view(-1)[-1] = math.nan
        dtypes = [str(tensor.dtype).removeprefix("torch.") for tensor in tensors]
        listing = {"names": names, "dtypes": dtypes, "shapes": [t.shape for t in tensors], "group_name": name}
        posting = POOL.submit(call, "/update_weights_from_distributed", listing | fields)
        if fields.get("load_format"):
            tensors = [torch.cat([tensor.flatten().view(torch.uint8) for tensor in tensors])]
        for work in [dist.broadcast(tensor, 0, group=group, async_op=True) for tensor in tensors]:
            work.wait()
        seen.append([posting.result().get("success", False), must("/get_weight_version")["weight_version"]])
    return seen


def slime(weights):
    info = must("/server_info")
    must("/health_generate")
    must("/workers", {"url": URL, "worker_type": "regular"})
    group = connect("slime-pp_0", info.get("num_gpus") or info["tp_size"] * info["pp_size"])
    sampling = {
        "temperature": 0.8,
        "top_p": 0.9,
        "top_k": -1,
        "max_new_tokens": 6,
        "stop": None,
        "stop_token_ids": None,
    }
    sampling |= {"skip_special_tokens": False, "no_stop_trim": True, "spaces_between_special_tokens": False}
    sampling["custom_params"] = {"return_top_p_token_ids": True}
    rollout = must("/generate", {"input_ids": [1, 2, 3], "sampling_params": sampling, "return_logprob": True})
    for worker in must("/workers")["workers"]:
        assert worker["url"] == URL
        must("/abort_request", {"abort_all": True})
        assert not any(
            load["num_running_reqs"] + load["num_waiting_reqs"] for load in must("/v1/loads?include=core")["loads"]
        )
    must("/pause_generation", {})
    must("/flush_cache")
    seen = send(group, "slime-pp_0", weights, weight_version="slime-1", flush_cache=False)
    end = call("/continue_generation", {})
    must("/destroy_weights_update_group", {"group_name": "slime-pp_0"})
    return {"rollout": rollout, "buckets": seen, "end": end}


def areal(weights):
    must("/health")
    group = connect("update_weight_group", 1, port_as=str)
    sampling = {"top_p": 1.0, "top_k": int(1e8), "max_new_tokens": 6, "temperature": 1.0, "stop_token_ids": []}
    sampling |= {"ignore_eos": False, "skip_special_tokens": True, "frequency_penalty": 0.0}
    body = {
        "input_ids": [1, 2, 3],
        "image_data": [],
        "sampling_params": sampling,
        "return_logprob": True,
        "stream": False,
    }
    rollout = must("/generate", body)
    must("/pause_generation", {})
    must("/pause_generation", {})
    held = POOL.submit(must, "/generate", body)
    seen = send(group, "update_weight_group", weights, abort_all_requests=True)
    end = call("/continue_generation", {})
    return {"rollout": rollout, "buckets": seen, "end": end, "held": held.result()}


def flattened(weights):
    group = connect("weight_update_group", 1)
    must("/begin_weight_update", {})
    seen = send(group, "weight_update_group", weights, weight_version="flat-1", load_format="flattened_bucket")
    return {"buckets": seen, "end": call("/end_weight_update", {})}


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    STYLE, URL, FILE, FATE = [*sys.argv[1:], None][:4]
    print(json.dumps(globals()[STYLE](torch.load(FILE, weights_only=True))))
