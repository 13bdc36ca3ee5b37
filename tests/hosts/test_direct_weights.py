"""Weight updates on three hosts, with the bytes on each host's link counted. This process is the trainer."""

import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from subprocess import DEVNULL, PIPE
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import shoal
from shoal.cluster.embedded import private_environment
from shoal.ops.seeded.large import seeded_checkpoint
from tests.support.harness.engines import new_engine, run_requests
from tests.support.services.hosts import namespaced_hosts
from tests.support.services.server import HttpTestClient, wait_for
from tests.support.training.weight_versions import (
    generate_body,
    make_engine_request,
    output_token_logprobs,
    reply_token_logprobs,
)

SHAPE = {"vocab_size": 4096, "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 6}
SHAPE |= {"num_attention_heads": 16, "max_position_embeddings": 256}
BIN = Path(sys.executable).parent
OVERHEAD = 1.03  # for the packets' headers, and the replicas' own messages

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def site():
    folder = Path(tempfile.mkdtemp(dir="/tmp"))  # short, for Ray's sockets
    model = seeded_checkpoint(folder / "model", SHAPE, "cpu")
    size = sum(tensor.nbytes for tensor in model.parameters())
    (disk := folder / "disk").mkdir()
    environment = os.environ | private_environment(folder) | {"RAY_TMPDIR": str(disk)}
    del environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]
    with namespaced_hosts(folder, 0, 3) as (head, *workers, _):
        for host in (head, *workers):
            host.run("mount", "-t", "tmpfs", "none", disk)  # so that no host can see another's files
            role = ["--head", "--include-dashboard=false"] if host is head else [f"--address={head.address}:6379"]
            memory = 1 << 20 if host is head else (800 << 20) + size  # for one rank on each worker
            sizes = [f"--memory={memory}", f"--object-store-memory={80 << 20}", "--num-cpus=0", '--resources={"TPU":0}']
            host.run(BIN / "ray", "start", *role, *sizes, f"--node-ip-address={host.address}", env=environment)
        flags = ["--ray-address", f"{head.address}:6379", "--detach", "--host", "0.0.0.0", "--trust-network"]
        flags += ["--replicas", 2, "--routing", "round-robin", "--kv-cache-memory-bytes", "32MiB"]
        head.run(BIN / "shoal", "serve", folder / "model", *flags, env=environment, stdin=DEVNULL)
        server = HttpTestClient(8000, None, head.address)
        with shoal.Client(f"{head.address}:8000") as trainer:
            yield SimpleNamespace(**locals())
    shutil.rmtree(folder)


def traffic(site):
    """Returns the bytes that each host has received and sent, with the head first."""
    return np.array([host.traffic() for host in (site.head, *site.workers)])


def wait_until_nothing_is_copied(site):
    def is_quiet():
        before = traffic(site)
        time.sleep(5)
        return (traffic(site) - before).max() < site.size / 50

    wait_for(is_quiet)


def bytes_on_the_heads_disk(site):
    sizes = site.head.run("find", site.disk, "-path", "*/shoal/*", "-type", "f", "-printf", "%s\n", stdout=PIPE).stdout
    return sum(map(int, sizes.split()))


def update(site, **options):
    """Pushes new weights. Returns the transport, and each host's traffic as a share of the update's size."""
    with torch.no_grad():
        for tensor in site.model.parameters():
            tensor.mul_(1.05)
    before = traffic(site)
    transport = site.trainer.update_weights(site.model, **options).transport
    shares = (traffic(site) - before) / site.size
    print(transport, shares.round(4).tolist())
    return transport, shares


def served(site):
    return reply_token_logprobs(site.server.call("/generate", generate_body(tokens=3)).json)


def fresh(site):
    site.model.save_pretrained(site.folder / "saved")
    shutil.copy(site.folder / "model/tokenizer.json", site.folder / "saved")
    engine = new_engine(site.folder / "saved", kv_cache_memory_bytes=8 << 20, dtype="bfloat16")
    return output_token_logprobs(run_requests(engine, make_engine_request(tokens=3))["r"])


def reconfigure(site, **settings):
    assert site.server.call("/admin/configure", {"settings": settings}).status == 200
    wait_for(lambda: [(r["state"], r["outdated"]) for r in site.server.replicas()] == [("ready", False)], 200)
    wait_until_nothing_is_copied(site)


@pytest.mark.parametrize(("asked", "used"), [("auto", "direct"), ("gloo", "gloo")])
def test_an_update_reaches_two_workers_past_the_head(site, asked, used):
    transport, shares = update(site, transport=asked)
    assert transport == used
    assert shares[0].sum() < 0.02 and (shares[1:, 0] > 1).all() and (shares[1:, 0] < OVERHEAD).all()
    assert [served(site), served(site)] == [fresh(site)] * 2
    wait_until_nothing_is_copied(site)
    assert bytes_on_the_heads_disk(site) < 0.02 * site.size


def test_each_stage_of_a_pipeline_receives_its_own_layers(site):
    reconfigure(site, replicas=1, pipeline_parallel_size=2)
    _, shares = update(site)
    assert shares[0].sum() < 0.02 and (shares[1:, 0] < 0.5 * OVERHEAD).all()
    assert served(site) == fresh(site)


def test_each_tensor_parallel_rank_receives_what_it_stages_and_its_slices_of_the_rest(site):
    reconfigure(site, pipeline_parallel_size=1, tensor_parallel_size=2)
    _, shares = update(site)
    assert shares[0].sum() < 0.02 and (shares[1:, 0] < 0.75 * OVERHEAD).all()
    assert [logprob for _, logprob in served(site)] == pytest.approx([logprob for _, logprob in fresh(site)], abs=0.05)


def test_a_saved_version_outlives_every_holder(site):
    before = served(site)
    assert site.trainer.wait_until_durable() == site.trainer.weight_version()
    (old,) = site.server.replicas()
    for worker in site.workers:
        worker.run("find", site.disk, "-name", "*.safetensors", "-delete")
    site.workers[0].run("pkill", "-KILL", "-f", "^ray::.*(Replica|Worker|NodeStore)")
    wait_for(lambda: [r["state"] for r in site.server.replicas() if r["id"] != old["id"]] == ["ready"], 200)
    assert served(site) == before
